"""Interpolating ops, such as `Resize` and `GridSample`.

The specification does not say in which precision positions and sizes are computed, and a rounding can pick another
element. They are float32 here, with the operations in ONNX Runtime's order.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axes_in, chosen, clamp, lowers, padded, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing, statistics
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.spatial import resampling
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size, hint_of, maximum

Tap = tuple[Node, Node]  # a position along one axis, and its weight
_TIE = 1e-6  # A position that is this near to halfway between two elements counts as halfway.
_BY_SCALE = "by scale"  # Before opset 11, ONNX Runtime rounds positions up where an axis shrinks, and otherwise down.
_WHOLE = 1e-4  # An interpolated integer that is this near to a whole number has missed it only by rounding.


def _floor(x: Node) -> Node:
    return ops.elementwise("floor", x)


def _triangle(distance: Node) -> Node:
    return ops.elementwise("max", 1 - ops.elementwise("abs", distance), 0)


def neighbours(position: Node) -> list[Tap]:
    return [(tap.place, tap.weight) for tap in resampling.taps_around(position, 1)]


class _Axis(NamedTuple):
    """How one axis is resized. `scale` is a float32 scalar."""

    old: Size
    new: Size
    scale: Node

    def sources(self, mode: str, crop: Sequence[float], dtype: DType) -> Node:
        """The position in the old axis of each new element."""
        at, (old, new) = ops.cast(ops.iota([self.new]), dtype), (size_as(n, dtype) for n in self[:2])
        scale, (start, stop) = ops.cast(self.scale, dtype), (ops.constant(bound, dtype) for bound in crop)
        centred = (at + 0.5) / scale - 0.5
        cropped = start * (old - 1) + at * (stop - start) * (old - 1) / (new - 1)
        offset, wide_at, wide_scale = (ops.cast(x, DType.F64) for x in (old / 2 * (1 - new / (scale * old)), at, scale))
        forms = {
            "half_pixel": centred,
            "half_pixel_symmetric": ops.cast(offset + (wide_at + 0.5) / wide_scale - 0.5, dtype),
            "pytorch_half_pixel": ops.select(new > 1, centred, 0),
            "align_corners": ops.select(new > 1, at * (old - 1) / (new - 1), 0),
            "asymmetric": at / scale,
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "tf_crop_and_resize": ops.select(new > 1, cropped, 0.5 * (start + stop) * (old - 1)),
        }
        return chosen(mode, forms)


def _scaled_size(context: Context, size: Size, scale: float) -> Size:
    """`floor(size * scale)` in float32. Where a fraction gives the same, it stays a symbolic size."""
    require(0 < scale < math.inf, "a scale must be positive")
    ratio = Fraction(scale).limit_denominator(4096)
    scaled = size * ratio.numerator // ratio.denominator
    if ratio == scale:
        return scaled
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    # Whole products must round back up to themselves, and the others must stay too small to round to a whole number.
    if -(2**-24) <= 1 - Fraction(scale) / ratio <= 2**-25 and context.is_below(scaled * ratio.denominator, 2**22) == 1:
        return scaled
    return context.read_size(ops.cast(size_as(size, DType.F32) * scale, DType.I64), int(hint_of(size) * scale))


def _resized_axes(context: Context, old: list[Size], scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    require(bool(scales) != bool(sizes), "it takes either scales or sizes")
    if scales:
        pairs = zip(old, context.numbers(scales, "its scales"), strict=True)
        return [
            _Axis(size, _scaled_size(context, size, scale), ops.constant(scale, DType.F32)) for size, scale in pairs
        ]
    pairs = zip(old, context.sizes(sizes, "its sizes"), strict=True)
    axes = [_Axis(size, new, size_as(new, DType.F32) / size_as(size, DType.F32)) for size, new in pairs]
    if not (pick := chosen(policy, {"stretch": None, "not_larger": "min", "not_smaller": "max"})):
        return axes
    scale = functools.reduce(functools.partial(ops.elementwise, pick), (axis.scale for axis in axes))
    lengths = (ops.cast(ops.cast(scale * size_as(size, DType.F32), DType.F64) + 0.5, DType.I64) for size in old)
    return [_Axis(size, context.sizes(new, "its sizes")[0], scale) for size, new in zip(old, lengths, strict=True)]


_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda x: _floor(x) + ops.cast(x - _floor(x) - 0.5 > _TIE, x.dtype),
    "round_prefer_ceil": lambda x: _floor(x) + ops.cast(x - _floor(x) - 0.5 >= -_TIE, x.dtype),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
}


@lowers("Resize", since=10)
def _resize_any(context: Context, x: Node, *given: Any, **attributes: Any) -> Node:
    return (_upsample if context.version < 11 else _resize)(context, x, *given, **attributes)


def _resize(
    context: Context,
    x: Node,
    *given: Any,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = resampling.CUBIC,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    roi, scales, sizes = (None if isinstance(x, Node) and x.numel == 0 else x for x in padded(given, 3))
    listed, dtype = axes_in(context, x.rank, axes), x.dtype
    cubic = functools.partial(resampling.cubic, cubic_coeff_a)
    filters = {"nearest": None, "linear": (1, _triangle), "cubic": (2, cubic)}
    if smoothing := chosen(mode, filters):
        x = wide(x) if dtype.is_float else ops.cast(x, DType.F64)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    corners = context.numbers(roi, "its region") if crops and roi else [0] * len(listed) + [1] * len(listed)
    plans = _resized_axes(context, [x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    growth = sum(maximum(plan.new - plan.old, plan.old - plan.new) for plan in plans)
    working = DType.F64 if smoothing and dtype is DType.F64 else DType.F32
    truncates, deferred = mode == "linear" and not antialias and not dtype.is_float and not crops, {}
    for number, (axis, plan) in enumerate(zip(listed, plans, strict=True)):
        old, scale, crop = plan.old, plan.scale, corners[number :: len(listed)]
        is_stretched = sizes and keep_aspect_ratio_policy == "stretch"
        if plan.new == old and crop == [0, 1] and (is_stretched or growth == 0 or context.number(scale) == 1):
            continue
        context.require(old - 1, "an empty axis cannot be resized")
        sources = plan.sources(coordinate_transformation_mode, crop, working)
        if not crops:  # Nothing moves along an axis whose scale is one, or at any scale if no size changes.
            stays = scale.equals(1) | ops.size_value(growth).equals(0)
            sources = ops.select(stays, ops.cast(ops.iota([plan.new]), working), sources)
        if truncates and x.rank - 2 <= axis and x.rank in (2, 4) and dtype.bits <= 32:
            deferred[axis] = sources
        elif smoothing:
            stretch = min(context.numbers(scale, "its scales")[0], 1) if antialias else 1
            x = _interpolated(x, axis, sources, smoothing[0], smoothing[1], stretch, exclude_outside)
        else:
            rounding = ("ceil" if context.number(scale) < 1 else "floor") if nearest_mode == _BY_SCALE else nearest_mode
            x = indexing.take(x, ops.cast(chosen(rounding, _ROUNDINGS)(sources), DType.I64), axis)
        if crops:
            is_inside = (sources >= 0) & (sources <= size_as(old - 1, working))
            x = ops.select(indexing.along(is_inside, axis, x.rank), x, extrapolation_value)
    if deferred:
        return ops.cast(clamp(ops.cast(_bilinear(x, deferred), DType.F64), dtype.lowest, dtype.highest), dtype)
    if smoothing and not dtype.is_float:
        whole = ops.elementwise("round", x)
        if mode == "linear" and not antialias:  # The cast truncates, as ONNX Runtime's does.
            whole = ops.select(ops.elementwise("abs", x - whole) < _WHOLE, whole, x)
        x = clamp(whole, dtype.lowest, dtype.highest)
    return ops.cast(x, dtype)


def _bilinear(x: Node, sources: dict[int, Node]) -> Node:
    """Along the last two axes, with each of ONNX Runtime's roundings, since truncating an integer image shows them."""

    def taps(axis: int) -> list[Tap]:
        last = size_as(x.shape[axis] - 1, DType.F32)
        position = clamp(sources.get(axis) or ops.cast(ops.iota([x.shape[axis]]), DType.F32), 0, last)
        low, high = _floor(position), ops.elementwise("min", _floor(position) + 1, last)
        weights = (ops.select(low.equals(high), 0.5, distance) for distance in (high - position, position - low))
        return [
            (ops.cast(n, DType.I64), indexing.along(w, axis, x.rank)) for n, w in zip((low, high), weights, strict=True)
        ]

    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(taps(x.rank - 2), taps(x.rank - 1)):
        pixel = ops.cast(indexing.take(indexing.take(x, row, x.rank - 2), column, x.rank - 1), DType.F32)
        term = column_weight * row_weight * pixel
        terms.append(ops.select(term.equals(0), 0, term))  # The select keeps the product out of a fused multiply-add.
    return sum(terms[1:], terms[0])


def _interpolated(
    x: Node, axis: int, sources: Node, reach: int, kernel: Callable[[Node], Node], stretch: float, drops_outside: int
) -> Node:
    """A `stretch` below one widens the kernel, against aliasing."""
    reach, sources = math.ceil(reach / stretch), ops.cast(sources, DType.F64)
    shape = (2 * reach, sources.numel)
    places = _floor(sources) + ops.cast(ops.iota(shape, 0) + (1 - reach), DType.F64)
    weights, positions = kernel((places - sources) * stretch), ops.cast(places, DType.I64)
    if drops_outside:
        weights = ops.select(indexing.in_range(positions, x.shape[axis]), weights, 0)
    if drops_outside or stretch < 1:
        weights /= statistics.total(weights, [0])
    terms = indexing.take(x, positions, axis) * indexing.along(ops.cast(weights, x.dtype), axis, x.rank + 1)
    return ops.reshape(statistics.total(terms, [axis]), with_axis(x.shape, axis, sources.numel))


@lowers("Upsample", since=7)
def _upsample(context: Context, x: Node, scales: Given, mode: str = "nearest") -> Node:
    """Also `Resize` in opset 10."""
    return _resize(
        context, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=_BY_SCALE
    )


def sampled(x: Node, leading: Sequence[Node | int], taps: Sequence[Sequence[Tap]], shape: Sequence[Size]) -> list[Node]:
    """One weighted element for each combination of the spatial axes' taps. It is zero where a weight is."""
    terms = []
    for corner in itertools.product(*taps):
        weight = functools.reduce(Node.__mul__, (weight for _, weight in corner))
        element = ops.gather(x, [*leading, *(ops.cast(place, DType.I64) for place, _ in corner)], shape)
        terms.append(ops.select(weight.equals(0), 0, element * weight))
    return terms


@lowers("GridSample", widens=True)
def _grid_sample(
    context: Context, x: Node, grid: Node, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Node:
    require(grid.rank == x.rank and 3 <= x.rank <= 5, "it takes one to three spatial axes")
    grid = ops.cast(context.fit(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2)), x.dtype)
    reach = chosen(mode.removeprefix("bi"), {"nearest": 0, "linear": 1, "cubic": 2})
    chosen(padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    return resampling.grid_sample(
        x, grid, resampling.GridMode(reach, padding_mode, bool(align_corners), rounds_first=True)
    )
