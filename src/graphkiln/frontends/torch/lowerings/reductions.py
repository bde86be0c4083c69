"""Reductions and scans."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, at_least_1d, axes_of, is_static, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic, indexing, statistics
from graphkiln.ir.symbolic import at_most

Dims = int | list[int] | None


def _converted(context: Context, x: Node) -> Node:
    return wide(ops.cast(x, context.dtype))


def _reduce(combiner: str, context: Context, x: Node, dims: Dims = None, *_: Any, **__: Any) -> Node:
    return ops.reshape(ops.reduce(combiner, _converted(context, x), axes_of(x, dims)), context.shape)


def _quantify(combiner: str, context: Context, x: Node, dims: Dims = None, *_: Any) -> Node:
    axes = () if dims == [] else axes_of(x, dims)
    return ops.reshape(ops.reduce(combiner, ops.cast(x, DType.BOOL), axes), context.shape)


def _require_elements(context: Context, x: Node, axes: Sequence[int], error: type[Exception]) -> None:
    """A size that data decides may be zero."""
    for size in (x.shape[axis] for axis in axes if not at_most(1, x.shape[axis])):
        context.effects.check(ops.size_value(size) > 0, error, "an empty axis has no largest or smallest element")


def _extreme(combiner: str, context: Context, x: Node, dims: Dims = None, *_: Any, **__: Any) -> Any:
    if any(x.shape[axis] == 0 for axis in axes_of(x, dims)):
        return NotImplemented  # Eager raises.
    _require_elements(context, x, axes_of(x, dims), RuntimeError if dims is None else IndexError)
    return _reduce(combiner, context, x, dims)


def _extreme_and_position(combiner: str, context: Context, x: Node, dim: int | None, *_: Any) -> Any:
    x = ops.reshape(x, [x.numel]) if dim is None else at_least_1d(x)
    axis = (dim or 0) % x.rank
    if x.shape[axis] == 0:
        return NotImplemented
    _require_elements(context, x, [axis], IndexError)
    results = statistics.arg_extreme(wide(x), combiner, axis)[-len(context.results) :]
    return [ops.reshape(result, context.shape) for result in results]


def _scan(combiner: str, context: Context, x: Node, dim: int) -> Node:
    return ops.scan(combiner, _converted(context, x), dim)


def _running_extreme(combiner: str, context: Context, x: Node, dim: int) -> list[Node]:
    """With the position of the latest element that reached it."""
    x = wide(at_least_1d(x))
    reaches = x.equals(ops.scan(combiner, x, dim)) | arithmetic.is_nan(x)
    positions = ops.scan("max", ops.select(reaches, ops.iota(x.shape, dim), 0), dim)
    picks: list[Node | int] = [positions if axis == dim % x.rank else axis for axis in range(x.rank)]
    return [ops.reshape(result, context.shape) for result in (ops.gather(x, picks, x.shape), positions)]


for _function, _combiner, _names in (
    (_reduce, "add", "sum prims.sum"),
    (_reduce, "mul", "prod prims.prod"),
    (_quantify, "max", "any"),
    (_quantify, "min", "all"),
    (_extreme, "max", "amax max.default prims.amax"),
    (_extreme, "min", "amin min.default prims.amin"),
    (_extreme_and_position, "max", "max.dim argmax"),
    (_extreme_and_position, "min", "min.dim argmin"),
    (_scan, "add", "cumsum"),
    (_scan, "mul", "cumprod"),
    (_running_extreme, "max", "cummax"),
    (_running_extreme, "min", "cummin"),
):
    lowers(_names)(functools.partial(_function, _combiner))


@lowers("logcumsumexp")
def _log_cumulative_sum_exp(context: Context, x: Node, dim: int) -> Any:
    """Each round doubles the stretch that an element has summed. No one shift would suit a whole row."""
    x = at_least_1d(x)
    axis, length = dim % x.rank, x.shape[dim]
    if not isinstance(length, int) or not x.dtype.is_float:
        return NotImplemented
    x = ops.cast(x, DType.F32 if x.dtype.is_half else DType.F64)
    for step in range(max(length - 1, 0).bit_length()):
        shift = [2**step if other == axis else 0 for other in range(x.rank)]
        earlier = ops.place(ops.constant(-math.inf, x.dtype, x.shape), x, shift)
        larger = ops.elementwise("max", x, earlier)
        gap = ops.select(x.equals(earlier), 0, ops.elementwise("min", x, earlier) - larger)
        x = larger + ops.elementwise("log1p", ops.elementwise("exp", gap))
    return ops.reshape(x, context.shape)


@lowers("mean")
def _mean(context: Context, x: Node, dims: Dims = None, *_: Any) -> Node:
    return ops.reshape(statistics.mean(ops.cast(x, context.dtype.widened), axes_of(x, dims)), context.shape)


def _spread(root: bool, context: Context, x: Node, dims: Dims, correction: Any = None, keepdim: bool = False) -> Any:
    if not is_static(correction):
        return NotImplemented
    mean, variance = statistics.moments(wide(x), axes_of(x, dims), 1 if correction is None else correction)
    if x.dtype is DType.F32:  # Eager's mean comes from a sum in float64, so cancellation costs it nothing.
        mean = ops.cast(statistics.mean(ops.cast(x, DType.F64), axes_of(x, dims)), x.dtype)
    spread = ops.elementwise("sqrt", variance) if root else variance
    return [ops.reshape(result, context.shape) for result in (spread, mean)]


lowers("var.correction var_mean.correction")(functools.partial(_spread, False))
lowers("std.correction std_mean.correction")(functools.partial(_spread, True))


@lowers("histc")
def _histogram(context: Context, x: Node, bins: int, low: float, high: float) -> Any:
    if not is_static(bins, low, high) or x.dtype.is_half or not (math.isfinite(high - low) and low <= high):
        return NotImplemented
    x = ops.reshape(x if x.dtype.is_float else ops.cast(x, DType.F64), [x.numel])
    first, last = (ops.constant(end, x.dtype) for end in (low, high))
    if low == high:
        if not at_most(1, x.numel):
            return NotImplemented
        first, last = (ops.reduce(combiner, x, [0]) for combiner in ("min", "max"))
        context.effects.check((last - first) < math.inf, RuntimeError, "histc: the range of values is not finite")
        margin = ops.cast(first.equals(last), x.dtype)
        first, last = first - margin, last + margin
    places = ops.elementwise("min", ops.cast((x - first) * bins / (last - first), DType.I64), bins - 1)
    return indexing.occurrences(ops.select((x >= first) & (x <= last), places, -1), bins)
