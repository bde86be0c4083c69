"""Reductions and scans."""

import functools
import math
from collections.abc import Callable, Sequence

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axes_in, axis_in, lowers
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import statistics
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import maximum, product

Reduction = Callable[[Node, Sequence[int]], Node]


def _combining(combiner: str) -> Reduction:
    return lambda x, axes: ops.reduce(combiner, x, axes, keep_axes=True)


def _in_floats(function: Reduction) -> Reduction:
    return lambda x, axes: ops.cast(function(x if x.dtype.is_float else ops.cast(x, DType.F64), axes), x.dtype)


def _mean(x: Node, axes: Sequence[int]) -> Node:
    """The mean of nothing is not defined, and ONNX Runtime gives zero."""
    terms = ops.cast(x, DType.I64) if x.dtype.is_integer and x.dtype.bits < 64 else x  # Their sum must not wrap.
    count = size_as(maximum(product(x.shape[axis] for axis in axes), 1), terms.dtype)
    return ops.cast(statistics.total(terms, axes) / count, x.dtype)


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    largest = _combining("max")(x, axes)
    shift = ops.select(ops.elementwise("abs", largest) < math.inf, largest, 0)
    return ops.elementwise("log", statistics.total(ops.elementwise("exp", x - shift), axes)) + shift


def norm(x: Node, order: int, total: Callable[[Node], Node]) -> Node:
    """The Lp norm, where `total` sums over what it covers."""
    require(order > 0, "p must be positive")
    size = ops.elementwise("abs", x)
    if order <= 2:
        return total(size) if order == 1 else ops.elementwise("sqrt", total(x * x))
    return ops.elementwise("pow", total(ops.elementwise("pow", size, order)), 1 / order)


def _norm_over(order: int, x: Node, axes: Sequence[int]) -> Node:
    return norm(x, order, lambda terms: statistics.total(terms, axes))


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": statistics.total,
    "Mean": _mean,
    "Prod": _combining("mul"),
    "Max": _combining("max"),
    "Min": _combining("min"),
    "SumSquare": lambda x, axes: statistics.total(x * x, axes),
    "L1": functools.partial(_norm_over, 1),
    "L2": _in_floats(functools.partial(_norm_over, 2)),
    "LogSum": _in_floats(lambda x, axes: ops.elementwise("log", statistics.total(x, axes))),
    "LogSumExp": _in_floats(_log_sum_exp),
}


def _reduce(
    function: Reduction,
    context: Context,
    x: Node,
    axes: Given | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    listed = [] if axes is None else axes_in(context, x.rank, axes)
    listed = listed or ([] if noop_with_empty_axes else list(range(x.rank)))
    result = function(x, listed)
    return result if keepdims else ops.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in listed])


def _global_pool(function: Reduction, context: Context, x: Node) -> Node:
    return function(x, range(2, x.rank))


for _name, _function in _REDUCTIONS.items():
    lowers(f"Reduce{_name}", widens=True)(functools.partial(_reduce, _function))
lowers("GlobalAveragePool", widens=True)(functools.partial(_global_pool, statistics.mean))
lowers("GlobalMaxPool")(functools.partial(_global_pool, _combining("max")))


@lowers("GlobalLpPool", since=2, widens=True)
def _global_lp_pool(context: Context, x: Node, p: int = 2) -> Node:
    return _norm_over(p, x, range(2, x.rank))


@lowers("LpNormalization", widens=True)
def _lp_normalization(context: Context, x: Node, axis: int = -1, p: int = 2) -> Node:
    length = _norm_over(p, x, [axis_in(x.rank, axis)])
    return ops.select(length.equals(0), 0, x / length)


def flipped(x: Node, axis: int) -> Node:
    return ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _extreme_position(
    combiner: str, context: Context, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    size = x.shape[axis := axis_in(x.rank, axis)]
    context.require(size - 1, "its axis is empty")
    _, first = statistics.arg_extreme(flipped(x, axis) if select_last_index else x, combiner, axis)
    position = ops.size_value(size - 1) - first if select_last_index else first
    return position if keepdims else ops.reshape(position, with_axis(x.shape, axis))


def _accumulate(combiner: str, context: Context, x: Node, along: Node, exclusive: int = 0, reverse: int = 0) -> Node:
    (axis,) = axes_in(context, x.rank, along)
    totals = ops.scan(combiner, flipped(x, axis) if reverse else x, axis)
    if exclusive:
        starts = with_axis([0] * x.rank, axis, 1)
        totals = ops.place(ops.constant(identity_of(combiner, x.dtype), x.dtype, x.shape), totals, starts)
    return flipped(totals, axis) if reverse else totals


lowers("ArgMax", widens=True)(functools.partial(_extreme_position, "max"))
lowers("ArgMin", widens=True)(functools.partial(_extreme_position, "min"))
lowers("CumSum", widens=True)(functools.partial(_accumulate, "add"))
lowers("CumProd", widens=True)(functools.partial(_accumulate, "mul"))
