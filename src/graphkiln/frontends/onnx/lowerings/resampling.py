"""Ops that read a tensor between its elements."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axes_in, chosen, clamp, lowers, replaced, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing, resampling, statistics
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.symbolic import Size

Tap = tuple[Node, Node]  # a position along one axis, and its weight


def _floor(x: Node) -> Node:
    return ops.elementwise("floor", x)


def _triangle(distance: Node) -> Node:
    return ops.elementwise("max", 1 - ops.elementwise("abs", distance), 0)


def neighbours(position: Node) -> list[Tap]:
    return [(each.place, each.weight) for each in resampling.taps_around(position, 1)]


class _Axis(NamedTuple):
    """How one axis is resized. `scale` is a float64 scalar, and `crop` holds two."""

    old: Size
    new: Size
    scale: Node
    crop: Sequence[Node]

    def sources(self, mode: str) -> Node:
        """The position in the old axis of each new element."""
        at, (old, new) = ops.cast(ops.iota([self.new]), DType.F64), (size_as(n, DType.F64) for n in self[:2])
        centred, start, stop = (at + 0.5) / self.scale - 0.5, *self.crop
        cropped = ops.select(new > 1, at * (stop - start) * (old - 1) / (new - 1), (stop - start) * (old - 1) / 2)
        forms = {
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / (self.scale * old)) + centred,
            "pytorch_half_pixel": ops.select(new > 1, centred, 0),
            "align_corners": ops.select(new > 1, at * (old - 1) / (new - 1), 0),
            "asymmetric": at / self.scale,
            "tf_half_pixel_for_nn": (at + 0.5) / self.scale,
            "tf_crop_and_resize": cropped + start * (old - 1),
        }
        return chosen(mode, forms)


def _ratio(scale: float) -> Fraction:
    """The fraction that was meant, so that ten times a float32 0.7 is seven."""
    require(0 < scale < math.inf, "a scale must be positive")
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(float(simple)) == scale else Fraction(scale)


def _new_sizes(context: Context, old: list[Size], scales: Any, sizes: Any, policy: str) -> list[tuple[Size, Node]]:
    require(bool(scales) != bool(sizes), "it takes either scales or sizes")
    if scales:
        factors = context.numbers(scales, "its scales")
        pairs = zip(old, map(_ratio, factors), factors, strict=True)
        return [(n * ratio.numerator // ratio.denominator, ops.constant(x, DType.F64)) for n, ratio, x in pairs]
    if not (pick := chosen(policy, {"stretch": None, "not_larger": min, "not_smaller": max})):
        new = context.sizes(sizes, "its sizes")
        return [(b, size_as(b, DType.F64) / size_as(a, DType.F64)) for a, b in zip(old, new, strict=True)]
    fixed = [context.numbers(ops.size_value(each), "its input's sizes")[0] for each in old]
    scale = pick(b / a for a, b in zip(fixed, context.numbers(sizes, "its sizes"), strict=True))
    return [(int(scale * each + 0.5), ops.constant(scale, DType.F64)) for each in fixed]


_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda x: -_floor(0.5 - x),
    "round_prefer_ceil": lambda x: _floor(x + 0.5),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
}


@lowers("Resize", since=11)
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
    roi, scales, sizes = (
        None if isinstance(each, Node) and each.numel == 0 else each for each in (*given, None, None, None)[:3]
    )
    listed, dtype = axes_in(context, x.rank, axes), x.dtype
    filters = {
        "nearest": None,
        "linear": (1, _triangle),
        "cubic": (2, functools.partial(resampling.cubic, cubic_coeff_a)),
    }
    if smoothing := chosen(mode, filters):
        x = wide(x) if dtype.is_float else ops.cast(x, DType.F64)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    corners = context.numbers(roi, "its region") if crops and roi else [0] * len(listed) + [1] * len(listed)
    resized = _new_sizes(context, [x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    for number, (axis, (size, scale)) in enumerate(zip(listed, resized, strict=True)):
        old, crop = x.shape[axis], corners[number :: len(listed)]
        if size == old and crop == [0, 1] and (sizes or context.number(scale) == 1):
            continue
        context.require(old - 1, "an empty axis cannot be resized")
        plan = _Axis(old, size, scale, [ops.constant(each, DType.F64) for each in crop])
        sources = plan.sources(coordinate_transformation_mode)
        if smoothing:
            stretch = min(context.numbers(scale, "its scales")[0], 1) if antialias else 1
            x = _interpolated(x, axis, sources, smoothing[0], smoothing[1], stretch, exclude_outside)
        else:
            x = indexing.take(x, ops.cast(chosen(nearest_mode, _ROUNDINGS)(sources), DType.I64), axis)
        if crops:
            is_inside = (sources >= 0) & (sources <= size_as(old - 1, DType.F64))
            x = ops.select(indexing.along(is_inside, axis, x.rank), x, extrapolation_value)
    if smoothing and not dtype.is_float:
        x = clamp(ops.elementwise("round", x), dtype.lowest, dtype.highest)
    return ops.cast(x, dtype)


def _interpolated(
    x: Node, axis: int, sources: Node, reach: int, kernel: Callable[[Node], Node], stretch: float, drops_outside: int
) -> Node:
    """A `stretch` below one widens the kernel, against aliasing."""
    reach = math.ceil(reach / stretch)
    shape = (2 * reach, sources.numel)
    places = _floor(sources) + ops.cast(ops.iota(shape, 0) + (1 - reach), DType.F64)
    weights, positions = kernel((places - sources) * stretch), ops.cast(places, DType.I64)
    if drops_outside:
        weights = ops.select(indexing.in_range(positions, x.shape[axis]), weights, 0)
    if drops_outside or stretch < 1:
        weights /= statistics.total(weights, [0])
    terms = indexing.take(x, positions, axis) * indexing.along(ops.cast(weights, x.dtype), axis, x.rank + 1)
    return ops.reshape(statistics.total(terms, [axis]), replaced(x.shape, axis, sources.numel))


@lowers("Upsample", since=7)
def _upsample(context: Context, x: Node, scales: Given, mode: str = "nearest") -> Node:
    return _resize(
        context, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def sampled(x: Node, leading: Sequence[Node | int], taps: Sequence[Sequence[Tap]], shape: Sequence[Size]) -> list[Node]:
    """One weighted element for each combination of the spatial axes' taps. It is zero where a weight is."""
    terms = []
    for corner in itertools.product(*taps):
        weight = functools.reduce(Node.__mul__, (each for _, each in corner))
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
    return resampling.grid_sample(x, grid, resampling.GridMode(reach, padding_mode, bool(align_corners)))
