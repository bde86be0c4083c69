"""The reference interpreter, in NumPy. It defines the IR's semantics, and passes and targets are tested against it."""

import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir.attributes import map_sizes
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops.chunks import CHUNKS, PREVIOUS, chunk_count, chunk_loops, loop_of
from graphkiln.ir.ops.collectives import COLLECTIVES, IN_PLACE, result_type, start_call, start_sizes, wait_call
from graphkiln.ir.ops.control import CONTROL, LOOP, READ_SIZE, RECURSE, SWITCH, defined_sizes, too_deep, types_of
from graphkiln.ir.ops.effects import ASSIGN, CHECK, CHECK_ERRORS, HOST, LOAD
from graphkiln.ir.ops.regions import COMPOSITE, bound_symbols
from graphkiln.ir.symbolic import Expr, Size, Symbol, evaluate, substitute
from graphkiln.ir.types import Tensor

Array = np.ndarray[Any, Any]
# Runs a host op: (call, operands, sizes, results to fill).
HostHandler = Callable[[str, Sequence[Array], Sequence[int], Sequence[Array]], None]
RunNode = Callable[[Node, list[Any], Mapping[str, int], HostHandler | None], Any]


def interpret(
    graph: Graph,
    arguments: Sequence[Any],
    sizes: Mapping[str, int] | None = None,
    host: HostHandler | None = None,
    run: RunNode | None = None,
) -> list[Any]:
    """An array given for a ref is changed in place. `sizes` holds the symbols' values by name.

    `run` takes the place of `run_node`.
    """
    if len(arguments) != len(graph.parameters):
        raise TypeError(f"the graph takes {len(graph.parameters)} inputs, not {len(arguments)}")
    # Each region is a generator on this list, so that deep recursion needs no Python stack.
    pending = [_run_region(graph, arguments, _Scope(dict(sizes or {}), host, {}, run or run_node))]
    results: Any = None
    with np.errstate(all="ignore"):
        while pending:
            try:
                pending.append(pending[-1].send(results))
                results = None
            except StopIteration as finished:
                pending.pop()
                results = finished.value
    return list(results)


class _StackFrame(NamedTuple):
    """An active call of a function, which a recursive call refers back to."""

    node: Node
    operands: list[Any]
    depth: int


class _Scope(NamedTuple):
    """The environment in which a region runs: the values of symbolic sizes, and the active calls."""

    sizes: dict[str, int]
    host: HostHandler | None
    calls: Mapping[str, _StackFrame]  # the latest of each enclosing function
    run: RunNode

    def define(self, node: Node, patterns: Sequence[Tensor], values: Sequence[Array]) -> None:
        found = defined_sizes(patterns, [value.shape for value in values], node.attrs["defines"])
        self.sizes.update({str(name): size for name, size in found.items()})


# Yields each region that it needs run, and is sent that region's results.
_Run = Generator[Any, list[Any], list[Any]]


def _run_region(graph: Graph, arguments: Sequence[Any], scope: _Scope) -> _Run:
    values, scope = dict(zip(graph.parameters, arguments, strict=True)), scope._replace(sizes=dict(scope.sizes))
    users, loops = graph.users, chunk_loops(graph)
    kept = {*graph.outputs, *(operand for node in loops for operand in node.inputs)}
    for node in graph.nodes:
        if node in loops:
            continue
        inputs = [None if operand in loops else values[operand] for operand in node.inputs]
        if node.op is CHUNKS and node not in values:
            values |= _run_chunks(graph, loops, loop_of(node), values, scope)
        elif node.op in CONTROL:
            values[node] = (None, *(yield from _run_control(node, inputs[1:], scope)))
        elif node not in values:
            values[node] = scope.run(node, inputs, scope.sizes, scope.host)
        for used in node.inputs:
            if users[used][-1] is node and used not in kept:
                values.pop(used, None)
    return [values[node] for node in graph.outputs]


def _run_chunks(
    graph: Graph, loops: Mapping[Node, Symbol], index: Symbol, outside: Mapping[Node, Any], scope: _Scope
) -> dict[Node, Array]:
    """Every result of one chunk loop."""
    ends = [node for node in graph.nodes if node.op is CHUNKS and loop_of(node) == index]
    buffers = {end.attrs["number"]: np.zeros(evaluate(end.numel, scope.sizes), end.dtype.numpy) for end in ends}
    for chunk in range(evaluate(chunk_count(index), scope.sizes)):
        values, sizes = dict(outside), {**scope.sizes, index.name: chunk}
        for node in (node for node, own in loops.items() if own == index):
            if node.op is PREVIOUS:
                values[node] = buffers[node.attrs["number"]].reshape([evaluate(n, sizes) for n in node.shape]).copy()
            else:
                values[node] = scope.run(node, [values[operand] for operand in node.inputs], sizes, scope.host)
        for end in ends:
            part, offset = np.ravel(values[end.inputs[0]]), evaluate(end.attrs["offset"], sizes)
            buffers[end.attrs["number"]][offset : offset + part.size] = part
    return {end: buffers[end.attrs["number"]] for end in ends}


def _run_control(node: Node, operands: list[Any], scope: _Scope) -> _Run:
    attrs = node.attrs
    if node.op is READ_SIZE:
        scope.sizes[str(attrs["defines"][0])] = int(operands[0])
        return []
    if node.op is LOOP:
        return (yield from _run_loop(node, operands, scope))
    if node.op is SWITCH:
        index, branches = int(operands[0]), attrs["regions"]
        results = yield _run_region(branches[index if 0 <= index < len(branches) else -1], operands[1:], scope)
        scope.define(node, attrs["results"], results)
        return results
    call = _StackFrame(node, operands, 1)
    if node.op is RECURSE:
        outer = scope.calls[attrs["name"]]
        call = _StackFrame(outer.node, operands + outer.operands[len(operands) :], outer.depth + 1)
        if call.depth > call.node.attrs["depth_limit"]:
            raise RecursionError(too_deep(call.node))
    inner = scope._replace(calls={**scope.calls, attrs["name"]: call})
    return (yield _run_region(call.node.attrs["regions"][0], call.operands, inner))


def _run_loop(node: Node, operands: list[Any], scope: _Scope) -> _Run:
    attrs, (body,) = node.attrs, node.attrs["regions"]
    count, walked = attrs["carries"], attrs["carries"] + attrs["sequences"]
    carries, patterns = operands[:count], types_of(body.parameters[:count])
    trips = None if attrs["trips"] is None else evaluate(attrs["trips"], scope.sizes)
    rows = types_of(body.outputs[count:])
    stacks = [np.zeros([evaluate(n, scope.sizes) for n in (trips or 0, *x.shape)], x.dtype.numpy) for x in rows]
    scope.define(node, patterns, carries)
    for trip in itertools.count() if trips is None else range(trips)[:: -1 if attrs["reverse"] else 1]:
        if attrs["conditional"] and not carries[0]:
            break
        given = [*carries, *(sequence[trip, ...] for sequence in operands[count:walked]), *operands[walked:]]
        results = yield _run_region(body, given, scope)
        carries = results[:count]
        scope.define(node, patterns, carries)
        for stack, row in zip(stacks, results[count:], strict=True):
            stack[trip] = row
    return [*carries, *stacks]


def run_node(
    node: Node,
    inputs: list[Any],
    sizes: Mapping[str, int],
    host: HostHandler | None = None,
    inside: RunNode | None = None,
) -> Any:
    """`inside` runs the nodes of its body."""

    def resolve(size: Expr) -> Size:
        return substitute(size, {symbol: sizes[symbol.name] for symbol in size.symbols if symbol.name in sizes})

    if body := node.attrs.get("body"):
        bound = bound_symbols(node.attrs.get("sizes", ()))
        inner = {symbol.name: evaluate(size, sizes) for symbol, size in bound.items()}
        return tuple(interpret(body, inputs if node.op is COMPOSITE else inputs[1:], {**sizes, **inner}, host, inside))
    attrs = {name: map_sizes(value, resolve) for name, value in node.attrs.items()}
    if node.op.reference:
        result = node.op.reference(*inputs, **attrs)
        return np.asarray(result) if isinstance(node.type, Tensor) else result
    if node.op is LOAD:
        return inputs[0].copy()
    if node.op is ASSIGN:
        inputs[0][...] = inputs[1]
    elif node.op is CHECK and not inputs[0].all():
        raise CHECK_ERRORS[attrs["error"]](attrs["message"])
    elif node.op is HOST:
        assert host, "the graph has host ops, but no handler was given"
        results = [np.empty(result.shape, result.dtype.numpy) for result in attrs["results"]]
        host(attrs["call"], [operand.copy() for operand in inputs[1:]], attrs["sizes"], results)
        return (None, *results)
    elif node.op in COLLECTIVES:
        assert host, "the graph has collectives, but no handler was given"
        return None, _run_collective(node, inputs[1:], sizes, host)
    return None


def _run_collective(node: Node, operands: list[Array], sizes: Mapping[str, int], host: HostHandler) -> Array:
    """As a bucket of its own, awaited at once."""
    flat = [operand.flatten() for operand in operands]
    shape = [evaluate(size, sizes) for size in result_type(node).shape]
    results = [] if node.op in IN_PLACE else [np.empty(math.prod(shape), flat[0].dtype)]
    host(start_call(node, 0), flat, [evaluate(size, sizes) for size in start_sizes([node])], results)
    host(wait_call(0), (), (), ())
    return (results or flat)[0].reshape(shape)
