"""Means, variances and other reductions built from primitive ones. Each keeps its reduced axes, with size one."""

from collections.abc import Sequence

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.arithmetic import is_nan, size_as
from graphkiln.ir.symbolic import product


def count(x: Node, axes: Sequence[int]) -> Node:
    """The number of elements in each reduction, in `x`'s dtype."""
    return size_as(product(x.shape[axis] for axis in axes), x.dtype)


def total(x: Node, axes: Sequence[int]) -> Node:
    return ops.reduce("add", x, axes, keep_axes=True)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return total(x, axes) / count(x, axes)


def moments(x: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node]:
    """The mean and variance. Two passes, since the difference of two large sums cancels."""
    centre = mean(x, axes)
    deviation = x - centre
    freedom = ops.elementwise("max", count(x, axes) - correction, 0) if correction else count(x, axes)
    return centre, total(deviation * deviation, axes) / freedom


@ops.composite
def arg_extreme(x: Node, combiner: str, axis: int) -> tuple[Node, Node]:
    """The "max" or "min" along an axis, and its first position. NaN wins."""
    extreme = ops.reduce(combiner, x, [axis], keep_axes=True)
    hits = x.equals(extreme) | is_nan(x) if x.dtype.is_float else x.equals(extreme)
    positions = ops.select(hits, ops.iota(x.shape, axis), DType.I64.highest)
    return extreme, ops.reduce("min", positions, [axis], keep_axes=True)
