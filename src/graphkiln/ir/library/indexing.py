"""Gathers and scatters with index tensors. Nothing here checks bounds: see `in_range`."""

from collections.abc import Sequence

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import strides_of, view_chain, with_axis
from graphkiln.ir.symbolic import Shape, Size


def along(x: Node, axis: int, rank: int) -> Node:
    """Adds axes of size one, so that `x` starts at `axis` among `rank` axes."""
    return ops.reshape(x, (1,) * axis + x.shape + (1,) * (rank - axis - x.rank))


def in_range(index: Node, size: Size) -> Node:
    return (index >= 0) & (index < ops.size_value(size))


def from_the_end(index: Node, size: Size) -> Node:
    """Resolves negative indices."""
    return ops.select(index < 0, index + ops.size_value(size), index)


def take(x: Node, index: Node, axis: int) -> Node:
    """Replaces one axis by those of `index`."""
    shape = with_axis(x.shape, axis, *index.shape)
    picks = [*range(axis), along(index, axis, len(shape)), *range(axis + index.rank, len(shape))]
    return ops.gather(x, picks, shape)


def take_along_rows(x: Node, positions: Node) -> Node:
    """Each row of `positions` picks from its own row of `x`."""
    return ops.gather(x, [*range(x.rank - 1), positions], positions.shape)


def flat_positions(indices: Sequence[Node], shape: Shape) -> Node:
    """The row-major positions in `shape` that one index for each axis gives."""
    terms = [x if n == 1 else x * ops.size_value(n) for x, n in zip(indices, strides_of(shape), strict=True)]
    return sum(terms[1:], terms[0]) if terms else ops.constant(0, DType.I64)


def put_rows(base: Node, targets: Node, rows: Node) -> Node:
    """`base` with `rows[i]` at `targets[i]`. The last of several for one target wins."""
    winners = ops.scatter_reduce("max", ops.iota(targets.shape), targets, base.shape[0])
    return ops.select(along(winners >= 0, 0, base.rank), take(rows, winners, 0), base)


def combine_rows(combiner: str, base: Node, targets: Node, rows: Node) -> Node:
    """`base` with `rows[i]` combined into row `targets[i]`."""
    combined, source = ops.scatter_reduce(combiner, rows, targets, base.shape[0]), view_chain(base)[-1]
    if combiner == "add" and source.op is CONSTANT and source.attrs["value"] == 0 and combined.type == base.type:
        return combined  # It starts from +0.0 itself.
    return ops.elementwise(combiner, base, combined)


def occurrences(targets: Node, count: Size) -> Node:
    """How often each number in `range(count)` stands in a vector."""
    return ops.scatter_reduce("add", ops.constant(1, DType.I64, targets.shape), targets, count)


def marks_passed(marks: Node, count: Size) -> Node:
    """For each number in `range(count)`, how many of a vector's marks lie from zero up to it."""
    return ops.scan("add", occurrences(ops.cast(marks, DType.I64), count), 0)
