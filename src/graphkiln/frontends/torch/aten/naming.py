"""Names the ops and inputs of a captured graph as the user knows them, such as "encoder.fc1/linear"."""

import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from graphkiln.frontends.torch.aten.fx_graphs import all_nodes
from graphkiln.ir.locations import BACKWARD, captured, name_of, source_at

_KEY = "graphkiln.source"  # in a node's "custom" metadata, which AOTAutograd copies to its forward and backward ops
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(package.__file__ or "") + os.sep for package in (torch, sys.modules["graphkiln"])
)
# How Dynamo reaches an object from a frame: through a variable, and perhaps a closure, a partial or a method.
_VARIABLE = re.compile(r"^(?:G\['__import_\w+'\]\.|L\['kwargs'\]\['|[LG]\[')(\w+)(?:'\])?")
_ROOT = re.compile(_VARIABLE.pattern + r"(?:\.(?:__closure__|cell_contents|__self__|args|func|keywords)\b|\[[^]]*\])*")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS)


@functools.lru_cache(maxsize=4096)
def innermost_user_line(stack_trace: str) -> str | None:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not is_library(frame[0])] or frames
    return captured(":".join(frames[-1])) if frames else None


def source_of(node: fx.Node) -> str | None:
    source: str | None = (node.meta.get("custom") or {}).get(_KEY)
    if source and "fwd_source_fn_stack" in node.meta:
        return source + BACKWARD
    return source or innermost_user_line(node.meta.get("stack_trace") or "")


def _path_of(node: fx.Node) -> str:
    if node.op == "placeholder":
        return str(getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.target))
    return next((path for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values())), "")


def _short_path(path: str, roots: Sequence[str]) -> str:
    """As `named_modules` and `named_parameters` give it. Several models are told apart by their variables."""
    if not (root := _ROOT.match(path)):
        return path
    if root[0] not in roots:
        return _VARIABLE.sub(r"\1", path)
    variable = root[1] if _VARIABLE.fullmatch(root[0]) else f"model{roots.index(root[0])}"
    return (variable * (len(roots) > 1) + _MEMBER.sub(r".\1", path[root.end() :])).removeprefix(".")


def _op_of(node: fx.Node) -> str:
    target: Any = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target)).lstrip("_")


def name_nodes(module: fx.GraphModule) -> None:
    """Later uses of an op in one module are numbered, as in "fc1/linear#2"."""
    paths = {node: _path_of(node) for node in all_nodes(module) if node.op not in ("output", "get_attr")}
    of_modules = (path for node, path in paths.items() if node.op != "placeholder" or _MEMBER.search(path))
    roots = list(dict.fromkeys(found[0] for path in of_modules if (found := _ROOT.match(path))))
    short, uses = functools.cache(functools.partial(_short_path, roots=roots)), Counter[str]()
    for node, path in paths.items():
        source = short(path)
        if node.op != "placeholder":
            uses[name := f"{source}/{_op_of(node)}".removeprefix("/")] += 1
            line = innermost_user_line(node.meta.get("stack_trace") or "")
            source = source_at(line, f"{name}#{uses[name]}" if uses[name] > 1 else name)
        node.meta["custom"] = {**(node.meta.get("custom") or {}), _KEY: source}


def input_names(module: fx.GraphModule, originals: Sequence[str] = ()) -> list[str]:
    """`originals` are those of the graph that AOTAutograd made this one from."""

    def name(node: fx.Node) -> str:
        position = getattr(node.meta.get("desc"), "idx", len(originals))
        return originals[position] if position < len(originals) else name_of(source_of(node)) or str(node.target)

    return list(map(name, module.graph.find_nodes(op="placeholder")))
