"""Stream compaction, as in `nonzero` and `unique`: ops whose output shapes depend on the data."""

from typing import NamedTuple

from graphkiln.ir import Builder, DType, Node, ops
from graphkiln.ir.library.indexing import put_rows, take
from graphkiln.ir.library.sorting import sorting_order
from graphkiln.ir.symbolic import Size, hint_of, product


def true_positions(builder: Builder, mask: Node, count: Size | None = None) -> Node:
    """The row-major positions of a mask's true elements. `count` is their number, where that is already known."""
    buckets = ops.bucket(ops.cast(~ops.reshape(mask, [mask.numel]), DType.I64), 1)
    if count is None:
        count = builder.read_size(ops.narrow(buckets, 0, 1, 1), hint=hint_of(mask.numel) // 2)
    return ops.narrow(buckets, 0, 2, count)


def coordinates(positions: Node, shape: tuple[Size, ...]) -> list[Node]:
    """For each axis of `shape`, the index of each row-major position."""
    outer = [positions / ops.size_value(product(shape[axis + 1 :])) for axis in range(len(shape) - 1)] + [positions]
    inner = (ops.elementwise("rem", index, ops.size_value(n)) for index, n in zip(outer[1:], shape[1:], strict=False))
    return [outer[0], *inner][: len(shape)]


def nonzero(builder: Builder, x: Node, count: Size | None = None) -> Node:
    """One row for each element that is not zero, which holds its index along each axis."""
    positions = true_positions(builder, ops.cast(x, DType.BOOL), count)
    columns = [ops.reshape(coordinate, (positions.numel, 1)) for coordinate in coordinates(positions, x.shape)]
    return ops.concat(columns, 1) if columns else ops.constant(0, DType.I64, (positions.numel, 0))


class Runs(NamedTuple):
    """A run-length encoding."""

    values: Node  # one for each run
    numbers: Node  # for each element, its run
    counts: Node
    firsts: Node  # for each run, the position of its first element


def runs_of_equals(builder: Builder, x: Node) -> Runs:
    """The runs of equal neighbours in a vector. Each NaN is a run of its own."""
    at = ops.iota(x.shape)
    is_first = at.equals(0) | x.differs(take(x, at - 1, 0))
    firsts = true_positions(builder, is_first)
    following = ops.iota(firsts.shape) + 1
    ends = ops.select(following < ops.size_value(firsts.numel), take(firsts, following, 0), ops.size_value(x.numel))
    return Runs(take(x, firsts, 0), ops.scan("add", ops.cast(is_first, DType.I64), 0) - 1, ends - firsts, firsts)


def unique(builder: Builder, x: Node) -> Runs:
    """The distinct elements in rising order. `numbers` has the shape of `x`, and `firsts` counts in row-major order."""
    flat = ops.reshape(x, [x.numel])
    order = sorting_order(builder, flat)
    runs = runs_of_equals(builder, take(flat, order, 0))
    numbers = put_rows(ops.constant(0, DType.I64, flat.shape), order, runs.numbers)
    return Runs(runs.values, ops.reshape(numbers, x.shape), runs.counts, take(order, runs.firsts, 0))
