"""Ops that order or select elements."""

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axis_in, flat, lowers, moved
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import compaction, indexing
from graphkiln.ir.library.sorting import sorting_order
from graphkiln.ir.symbolic import product


@lowers("TopK")
def _top(context: Context, x: Node, k: Given, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    (count,), axis, last = context.sizes(k, "k"), axis_in(x.rank, axis), x.rank - 1
    context.require(x.shape[axis] - count, "k is larger than its axis")
    rows = moved(x, axis, last)
    positions = sorting_order(context.builder, rows, bool(largest), count)
    return [moved(result, last, axis) for result in (indexing.take_along_rows(rows, positions), positions)]


@lowers("NonZero")
def _nonzero(context: Context, x: Node) -> Node:
    rows = context.once(("NonZero", x), lambda: compaction.nonzero(context.builder, x))
    return ops.transpose(rows, (1, 0))


@lowers("Compress")
def _compress(context: Context, x: Node, condition: Node, axis: int | None = None) -> Node:
    x, axis = (flat(x), 0) if axis is None else (x, axis_in(x.rank, axis))
    positions = compaction.true_positions(context.builder, condition)
    context.check(positions < ops.size_value(x.shape[axis]), IndexError, "Compress selects past the end of its axis")
    return indexing.take(x, positions, axis)


def _ranks_of_rows(context: Context, rows: Node) -> Node:
    """Numbers that compare as the rows do, in dictionary order."""
    count, builder = rows.shape[0], context.builder

    def refined(ranks: Node, column: Node) -> tuple[list[Node], list[Node]]:
        pairs = ranks * ops.size_value(count) + compaction.unique(builder, column).numbers
        return [compaction.unique(builder, pairs).numbers], []

    columns = ops.transpose(ops.reshape(rows, (count, product(rows.shape[1:]))), (1, 0))
    return builder.scan(refined, [ops.constant(0, DType.I64, [count])], [columns])[0][0]


@lowers("Unique")
def _unique(context: Context, x: Node, axis: int | None = None, sorted: int = 1) -> list[Node]:
    x, along = (flat(x), 0) if axis is None else (x, axis_in(x.rank, axis))
    keys = x if x.rank == 1 else _ranks_of_rows(context, moved(x, along, 0))
    _, numbers, counts, firsts = compaction.unique(context.builder, keys)
    if not sorted:
        order = sorting_order(context.builder, firsts)
        places = indexing.put_rows(order, order, ops.iota(order.shape))
        firsts, counts, numbers = (
            indexing.take(*pair, 0) for pair in ((firsts, order), (counts, order), (places, numbers))
        )
    return [indexing.take(x, firsts, along), firsts, numbers, counts]
