"""Predicts from the source which Python state the callers of a compiled function may change."""

import ast
import functools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator

from graphkiln.frontends.torch.aten.naming import is_library

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_CONSTRUCTORS = "__init__", "__post_init__"
_MUTATORS = "append", "extend", "insert", "update", "pop", "popleft", "remove", "clear", "add", "setdefault"
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def _is_users(file: str) -> bool:
    return not (is_library(file) or file.startswith(_INSTALLED))


@functools.lru_cache(maxsize=16)
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return ast.Module([], [])


def _name_of(node: ast.AST) -> str:
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _assigned(node: ast.AST) -> list[str]:
    """The attributes, containers and outer variables that a node changes."""
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return [_name_of(node)]
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return [_name_of(node.value)]
        case ast.Global() | ast.Nonlocal():
            return node.names
        case ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(value=str(name)), _]):
            return [f".{name}"]
        case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method in _MUTATORS:
            return [_name_of(owner)]
    return []


def _still_to_run(scope: ast.AST, lines: list[int]) -> Iterator[str]:
    """`lines` are those of the calls in progress. A scope that holds one has left its earlier statements behind."""
    statements: list[ast.stmt] = getattr(scope, "body", [])
    inner = [range(x.lineno, (x.end_lineno or 0) + 1) for x in statements if isinstance(x, (*_FUNCTIONS, ast.ClassDef))]
    span = range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1) if statements else range(0)
    here = min((line for line in lines if line in span and not any(line in body for body in inner)), default=0)
    for statement in statements:
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            yield from () if statement.name in _CONSTRUCTORS else _still_to_run(statement, lines)
        elif (statement.end_lineno or 0) >= here:
            for node in ast.walk(statement):
                yield from _assigned(node)
                if here and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id


def reassigned_names(traced_files: set[str]) -> set[str]:
    """What the user's files on the stack, and among these, assign outside constructors. Attributes start with "."."""
    lines: dict[str, list[int]] = {file: [] for file in traced_files}
    for frame, line in traceback.walk_stack(sys._getframe()):
        lines.setdefault(frame.f_code.co_filename, []).append(line)
    return {name for file in filter(_is_users, lines) for name in _still_to_run(_parsed(file), lines[file])}
