"""`If`, `Loop` and `Scan`."""

import functools
from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context, Value
from graphkiln.frontends.onnx.lowerings.reductions import flipped
from graphkiln.frontends.onnx.lowerings.registry import axis_in, lowers, moved, scalar
from graphkiln.frontends.onnx.lowerings.sequences import stacked
from graphkiln.frontends.onnx.source import Block
from graphkiln.ir import DType, GraphError, Node, ops
from graphkiln.ir.graph import require

_MOST_UNROLLED = 1024
_LARGE_BRANCHES = 32  # nodes
_MOST_FLAGS = 3  # Each one doubles the graphs that a model may need.


class _MayStop(Exception):
    """Raised when a loop's body computes its own exit condition."""


def _tensors(values: Sequence[Value]) -> list[Node]:
    tensors = [value for value in values if isinstance(value, Node)]
    require(len(tensors) == len(values), "a sequence or an optional passes through it")
    return tensors


def _region(context: Context, block: Block, *arguments: Node, trip: Node | None = None) -> list[Node]:
    with context.region(trip):
        return _tensors(context.run_block(block, arguments))


def _node_count(block: Block) -> int:
    inner = (x for operation in block.operations for x in operation.attributes.values() if isinstance(x, Block))
    return len(block.operations) + sum(map(_node_count, inner))


@lowers("If")
def _if(context: Context, condition: Node, then_branch: Block, else_branch: Block) -> Sequence[Value]:
    """The graph holds only one branch where a flag among the inputs picks between large ones, which then get packed
    weights and exact sizes. So it does where the results differ in rank, or one branch does not suit the sizes.
    """
    test, assumptions = patterns.flag_test(context, condition), context.assumptions
    flags = {premise.position for premise in (*assumptions.premises, test) if premise}
    is_large = _node_count(then_branch) + _node_count(else_branch) >= _LARGE_BRANCHES
    if test and is_large and len(flags) <= _MOST_FLAGS:
        is_true = assumptions.decide(test)
    elif (is_true := context.number(condition)) is None:
        try:
            with assumptions.trial(may_not_run=True):
                if_true, if_false = (functools.partial(_region, context, block) for block in (then_branch, else_branch))
                return context.builder.cond(scalar(condition), if_true, if_false)
        except (GraphError, ModelError) as error:
            is_true = assumptions.decide(test) if test else context.numbers(condition, f"its condition ({error})")[0]
    return context.run_block(then_branch if is_true else else_branch, [])


@lowers("Loop")
def _loop(context: Context, limit: Node | None = None, going: Node | None = None, *carries: Any, body: Block) -> Any:
    """As in ONNX Runtime, the body's condition ends the loop even if no first condition is given."""
    limit, going = limit and scalar(limit), scalar(going) if going else ops.constant(True, DType.BOOL)
    try:
        with context.assumptions.trial():
            return _compiled_loop(context, limit, going, _tensors(carries), body)
    except (GraphError, ModelError) as error:
        return _unrolled_loop(context, limit, going, carries, body, f"how often it runs ({error})")


def _compiled_loop(context: Context, limit: Any, going: Any, carries: list[Node], body: Block) -> list[Node]:
    count, always = len(carries), ops.constant(True, DType.BOOL)

    def trip(number: Node, *values: Node) -> tuple[list[Node], list[Node]]:
        goes_on, *results = _region(context, body, number, always, *values, trip=number)
        require(bool(limit) or not context.number(goes_on), "it never ends")
        return [scalar(goes_on), number + 1, *results[:count]], results[count:]

    def counted_trip(*values: Node) -> tuple[list[Node], list[Node]]:
        (goes_on, *following), rows = trip(*values)
        if not context.number(goes_on):
            raise _MayStop
        return following, rows

    def is_running(goes_on: Node, number: Node, *_: Node) -> Node:
        return goes_on & (number < limit) if limit else goes_on

    start = [ops.constant(0, DType.I64), *carries]
    if limit and context.number(going):
        try:
            (trips,) = context.sizes(ops.elementwise("max", limit, 0), "its trip count")
            (_, *last), stacks = context.builder.scan(counted_trip, start, trips=trips)
            return [*last, *stacks]
        except _MayStop:
            pass
    last, stacks = context.builder.stacking_while_loop(is_running, lambda _, *x: trip(*x), going, *start)
    return [*last[2:], *stacks]


def _unrolled_loop(context: Context, limit: Any, going: Any, carries: Sequence[Value], body: Block, why: str) -> Any:
    """For carries that change in rank or are sequences, and rows whose size depends on the trip."""
    rows: list[list[Node]] = []
    while (not limit or len(rows) < context.numbers(limit, why)[0]) and context.numbers(going, why)[0]:
        require(len(rows) < _MOST_UNROLLED, f"it must be unrolled, and the limit for that is {_MOST_UNROLLED} trips")
        number = ops.constant(len(rows), DType.I64)
        goes_on, *results = context.run_block(body, [number, ops.constant(True, DType.BOOL), *carries])
        going, carries = goes_on, results[: len(carries)]
        rows.append(_tensors(results[len(carries) :]))
    return [*carries, *(stacked(context, column, 0) for column in zip(*rows, strict=True))]


@lowers("Scan", since=9)
def _scan(
    context: Context,
    *inputs: Node,
    body: Block,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Node]:
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is out of range")
    count = len(inputs) - num_scan_inputs

    def trip(*values: Node) -> tuple[list[Node], list[Node]]:
        results = _region(context, body, *values[:-1], trip=values[-1])
        return results[:count], results[count:]

    def settings(tensors: Sequence[Node], *lists: Sequence[int]) -> list[tuple[Node, int, int]]:
        axes, directions = (given or [0] * len(tensors) for given in lists)
        return [(x, axis_in(x.rank, axis), back) for x, axis, back in zip(tensors, axes, directions, strict=True)]

    given = settings(inputs[count:], scan_input_axes, scan_input_directions)
    walked = [moved(flipped(x, axis) if is_backward else x, axis, 0) for x, axis, is_backward in given]
    sequences = [context.fit(sequence, (walked[0].shape[0], *sequence.shape[1:])) for sequence in walked]
    last, stacks = context.builder.scan(trip, inputs[:count], [*sequences, ops.iota(walked[0].shape[:1])])
    placed = settings(stacks, scan_output_axes, scan_output_directions)
    return [*last, *(moved(flipped(x, 0) if is_backward else x, 0, axis) for x, axis, is_backward in placed)]
