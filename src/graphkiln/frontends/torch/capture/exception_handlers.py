"""Finds ops inside a `try` block that may raise on their data. A graph has no exception handlers to catch that."""

import builtins
import contextlib
import dis
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx

from graphkiln.compat.operators import OpOverload, OpOverloadPacket
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, example_of, op_name
from graphkiln.frontends.torch.tracing.eager_checks import written_tensors

_RUN_TIME_ERRORS = RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError
_CHECKS_VALUES = re.compile(
    r"linalg|cholesky|inverse|solve|svd|eig|lobpcg|lowrank|^lu|matrix_power|multinomial|bernoulli|normal_?$|poisson"
    r"|binary_cross_entropy$|assert|check$|masked_scatter|quantile|ctc_loss|histc|histogram|^item$"
)
# Any other op may take integers as indices, counts or divisors.
_TAKES_ANY_INTEGERS = re.compile(
    r"i?(add|sub|mul|truediv|neg|abs|eq|ne|lt|le|gt|ge|and|or|invert|sum|cumsum|where|clamp|cat|stack|to|float|long|bool"
    r"|size|view|reshape|expand|flatten|squeeze|unsqueeze|transpose|contiguous|clone|detach)_?"
)


def _is_integer(node: fx.Node) -> bool:
    tensors = [value for value in tree_leaves(example_of(node)) if isinstance(value, torch.Tensor)]
    return any(not tensor.is_floating_point() and tensor.dtype is not torch.bool for tensor in tensors)


def _may_fail(node: fx.Node) -> bool:
    name, operands = op_name(node), node.all_input_nodes
    is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
    if is_op and not str(node.target).startswith("aten."):
        return True
    if name == "getitem":
        operands = [operand for operand in operands if operand is not node.args[0]]
    has_mask = name == "setitem" and len(operands) > 2  # The values may not match the number of places.
    has_integers = any(map(_is_integer, operands)) and not _TAKES_ANY_INTEGERS.fullmatch(name)
    has_list = name in ("getitem", "setitem") and "[" in str(node.args[1])  # of indices
    return has_mask or has_list or has_integers or bool(_CHECKS_VALUES.search(name))


def _may_match(name: str) -> bool:
    """Whether a class of this name could catch an op's error. Only the built-in ones are known by name."""
    kind = getattr(builtins, name, None)
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _RUN_TIME_ERRORS)


def _handler_catches(instructions: list[dis.Instruction], start: int, with_catches: bool) -> bool:
    """Reads the clauses of one handler: each loads classes and jumps to the next if they do not match."""
    while True:
        rest = (step for step in instructions if step.offset >= start)
        clause = itertools.dropwhile(lambda step: step.opname in ("PUSH_EXC_INFO", "NOP", "NOT_TAKEN"), rest)
        names: list[str] = []
        for instruction in clause:
            if instruction.opname == "CHECK_EXC_MATCH":
                break
            if not instruction.opname.startswith(("LOAD_", "BUILD_TUPLE")):
                is_bare = instruction.opname == "POP_TOP" and not names
                return is_bare or (instruction.opname == "WITH_EXCEPT_START" and with_catches)
            names += [str(instruction.argval)] * instruction.opname.startswith("LOAD_")
        if any(map(_may_match, names)):
            return True
        start = next(step for step in clause if "JUMP" in step.opname).argval


def _handled_lines(code: CodeType, with_catches: bool) -> Iterator[int]:
    if not code.co_exceptiontable:
        return
    bytecode: Any = dis.Bytecode(code)
    instructions, entries = list(bytecode), bytecode.exception_entries

    def is_caught(entry: Any) -> bool:
        while entry and not _handler_catches(instructions, entry.target, with_catches):
            entry = next((outer for outer in entries if outer.start <= entry.target < outer.end), None)
        return bool(entry)

    for entry in filter(is_caught, entries):
        covered = (step.positions for step in instructions if entry.start <= step.offset < entry.end)
        yield from (place.lineno for place in covered if place and place.lineno)


def _may_suppress(code: CodeType) -> bool:
    """Whether it is the code of a context manager that can swallow an exception."""
    if code.co_filename == contextlib.__file__:  # The others there only call code that is judged by itself.
        return code is contextlib.suppress.__exit__.__code__
    if code.co_flags & inspect.CO_GENERATOR:
        return any(_handled_lines(code, with_catches=False))
    return code.co_name == "__exit__" and any(
        (last.opname == "RETURN_VALUE" and (before.opname != "LOAD_CONST" or before.argval))
        or (last.opname == "RETURN_CONST" and last.argval)
        for before, last in itertools.pairwise(dis.get_instructions(code))
    )


def _lines_of(node: fx.Node) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in re.findall(r'File "([^"]+)", line (\d+)', node.stack_trace or "")]


def handled_calls(module: fx.GraphModule, translator: Any) -> dict[fx.Node, str]:
    codes = set(translator.output.tracing_context.traced_code)
    with_catches = any(map(_may_suppress, codes))
    lines = {(code.co_filename, line) for code in codes for line in _handled_lines(code, with_catches)}
    return {
        node: f"{op_name(node)} may fail on its data, and an exception handler lies around it"
        for node in (all_nodes(module) if lines else ())
        if node.op.startswith("call") and not lines.isdisjoint(_lines_of(node)) and _may_fail(node)
    }


def dead_calls(calls: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """Those that reach neither a result nor a write."""
    live: set[fx.Node] = set()
    for graph in {node.graph for node in calls}:
        for node in reversed(graph.nodes):
            if node.op == "output" or written_tensors(node) or not live.isdisjoint(node.users):
                live.add(node)
    return {node: why for node, why in calls.items() if node not in live}


def reporting_failures(
    run: Callable[..., Any], handler: Fallback, as_error: Callable[[Fallback], Exception]
) -> Callable[..., Any]:
    """For a graph that keeps such calls. It is right as long as none of them fails."""

    def run_reporting(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            if type(error).__module__.startswith("graphkiln"):
                raise
            raise as_error(handler) from error

    return run_reporting
