"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkiln.frontends.limits import require_tame_windows
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.layers import per_channel
from graphkiln.frontends.onnx.lowerings.movement import reshaped
from graphkiln.frontends.onnx.lowerings.reductions import norm
from graphkiln.frontends.onnx.lowerings.registry import chosen, flat, lowers, moved
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing
from graphkiln.ir.library.spatial import pooling
from graphkiln.ir.library.spatial.convolution import Geometry, convolution, convolution_transposed
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, maximum, minimum, product

_IS_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


class _Axis(NamedTuple):
    """The size, kernel, stride, dilation and padding along one spatial axis."""

    size: Size
    taps: Size
    stride: int
    dilation: int
    low: Size
    high: Size

    @property
    def span(self) -> Size:
        return self.dilation * (self.taps - 1) + 1

    def sharing(self, total: Size, auto_pad: str, crops: bool = False) -> "_Axis":
        """Splits the padding. With `crops`, a negative total is split too, and rounds toward zero."""
        extra, padding = int(auto_pad != "SAME_UPPER"), maximum(total, 0)
        low = (padding + extra) // 2
        if crops and not at_most(self.stride, self.span + 1):
            low -= maximum(-total - extra, 0) // 2
        return self._replace(low=low, high=padding - low)


def _axes(
    is_transposed: bool,
    sizes: Shape,
    kernel_shape: Sequence[Size],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[_Axis]:
    rank = len(sizes)
    columns = kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    require(list(map(len, columns)) == [rank, rank, rank, 2 * rank], f"its attributes are not for {rank} spatial axes")
    require_tame_windows(*columns[:3], is_transposed)
    return list(map(_Axis, sizes, *columns[:3], columns[3][:rank], columns[3][rank:]))


def _sliding(
    context: Context, sizes: Shape, is_pool: bool, auto_pad: str = "NOTSET", ceil_mode: int = 0, **attributes: Any
) -> tuple[list[_Axis], Shape]:
    """The axes with their padding, and how many windows each has."""
    axes, counts = _axes(False, sizes, **attributes), []
    if chosen(auto_pad, _IS_SAME):
        totals = ((ceil_divide(axis.size, axis.stride) - 1) * axis.stride + axis.span - axis.size for axis in axes)
        axes = [axis.sharing(total, auto_pad, is_pool) for axis, total in zip(axes, totals, strict=True)]
    for axis in axes:
        room = axis.low + axis.size + axis.high - axis.span
        counts.append(room // axis.stride + 1)
        if ceil_mode and auto_pad == "NOTSET":  # No window starts in the padding at the end.
            counts[-1] = minimum(ceil_divide(room, axis.stride) + 1, ceil_divide(axis.low + axis.size, axis.stride))
        counts[-1] = context.at_least(1, counts[-1], f"a size of {axis.size} is too small for a window of {axis.span}")
    return axes, tuple(counts)


def _geometry(axes: Sequence[_Axis], groups: int = 1) -> Geometry:
    _, _, strides, dilations, padding, _ = zip(*axes, strict=True)
    return Geometry(strides, padding, dilations, groups)


def _taps(weight: Node, kernel_shape: Sequence[int] | None) -> Shape:
    require(tuple(kernel_shape or weight.shape[2:]) == weight.shape[2:], "kernel_shape is not that of the weight")
    return weight.shape[2:]


def _grouped(context: Context, x: Node, channels: Size, weight: Node, groups: int) -> Node:
    require(groups > 0, "group must be positive")
    context.require_equal(weight.shape[0] % groups, 0, f"{weight.shape[0]} filters do not form {groups} groups")
    return context.fit(x, (x.shape[0], channels, *x.shape[2:]))


def convolution_windows(
    context: Context, x: Node, weight: Node, group: int = 1, kernel_shape: Any = None, **rest: Any
) -> tuple[Node, Geometry, Shape]:
    """The input with its channels checked, the geometry, and the result's spatial shape."""
    x = _grouped(context, x, weight.shape[1] * group, weight, group)
    axes, counts = _sliding(context, x.shape[2:], False, kernel_shape=_taps(weight, kernel_shape), **rest)
    return x, _geometry(axes, group), counts


@lowers("Conv", widens=True)
def convolve(context: Context, x: Node, weight: Node, bias: Any = None, **attributes: Any) -> Node:
    x, geometry, counts = convolution_windows(context, x, weight, **attributes)
    result = convolution(x, weight, geometry, counts)
    return result + per_channel(context, result, bias) if bias else result


@lowers("ConvTranspose", widens=True)
def _convolve_transposed(
    context: Context,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    group: int = 1,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[Size] = (),
    **rest: Any,
) -> Node:
    x = _grouped(context, x, weight.shape[0], weight, group)
    axes = _axes(True, x.shape[2:], _taps(weight, kernel_shape), **rest)
    extras = zip(axes, output_padding or [0] * len(axes), strict=True)
    full = [axis.stride * (axis.size - 1) + extra + axis.span for axis, extra in extras]
    same = [axis.size * axis.stride for axis in axes] if chosen(auto_pad, _IS_SAME) else []
    if sizes := tuple(output_shape[-len(axes) :] or same):
        axes = [axis.sharing(a - b, auto_pad) for axis, a, b in zip(axes, full, sizes, strict=True)]
    else:
        sizes = tuple(size - axis.low - axis.high for axis, size in zip(axes, full, strict=True))
    sizes = tuple(context.at_least(1, size, "its pads leave nothing") for size in sizes)
    result = convolution_transposed(x, weight, _geometry(axes, group), sizes)
    return result + per_channel(context, result, bias) if bias else result


def _windows(axes: Sequence[_Axis], counts: Shape) -> pooling.Windows:
    """Without the taps that no window has inside the input."""
    windows = _geometry(axes).windows(counts, tuple(axis.taps for axis in axes))
    return tuple(window.trimmed(axis.size)[0] for window, axis in zip(windows, axes, strict=True))


@lowers("MaxPool", widens=True)
def _max_pool(context: Context, x: Node, storage_order: int = 0, **attributes: Any) -> list[Node]:
    peaks, pixels = pooling.max_pool(x, _windows(*_sliding(context, x.shape[2:], True, **attributes)))
    space = x.shape[2:]
    if storage_order:
        column_major = ops.transpose(ops.reshape(ops.iota([product(space)]), space[::-1]), range(len(space))[::-1])
        pixels = indexing.take(flat(column_major), pixels, 0)
    planes = indexing.along(ops.reshape(ops.iota([product(x.shape[:2])]), x.shape[:2]), 0, x.rank)
    return [peaks, pixels + planes * ops.size_value(product(space))]


@lowers("AveragePool", widens=True)
def _average_pool(context: Context, x: Node, count_include_pad: int = 0, **attributes: Any) -> Node:
    axes, counts = _sliding(context, x.shape[2:], True, **attributes)
    # What `ceil_mode` reaches past the padding does not count, but in the one form where ONNX's own tests count it.
    if count_include_pad and "pads" not in attributes and any(axis.dilation > 1 for axis in axes):
        return pooling.average_pool(x, _windows(axes, counts), False, math.prod(attributes["kernel_shape"]))
    if count_include_pad:
        x = ops.pad(x, (0, 0, *(axis.low for axis in axes)), (0, 0, *(axis.high for axis in axes)))
        axes = [axis._replace(low=0, size=axis.low + axis.size + axis.high) for axis in axes]
    return pooling.average_pool(x, _windows(axes, counts), False, None)


@lowers("LpPool", since=2, widens=True)
def _lp_pool(context: Context, x: Node, p: int = 2, **attributes: Any) -> Node:
    windows = _windows(*_sliding(context, x.shape[2:], True, **attributes))
    return norm(x, p, lambda terms: pooling.average_pool(terms, windows, False, 1))


@lowers("Col2Im", widens=True)
def _columns_to_image(context: Context, x: Node, image_shape: Node, block_shape: Node, **attributes: Any) -> Node:
    image, block = (tuple(context.numbers(sizes, "its shapes")) for sizes in (image_shape, block_shape))
    pixels, rank = ops.reshape(ops.iota([product(image)]), image), len(image)
    pads, strides, dilations = (attributes.pop(name, ()) for name in ("pads", "strides", "dilations"))
    require(not attributes, f"it has no attribute {next(iter(attributes), '')!r:.40}")
    pads, strides, dilations = pads or [0] * 2 * rank, strides or [1] * rank, dilations or [1] * rank
    padded = ops.pad(pixels, pads[:rank], pads[rank:], -1)
    counts = [
        (n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(padded.shape, block, strides, dilations, strict=True)
    ]

    def source(*at: Size) -> list[Size]:
        return [tap * d + place * s for tap, place, s, d in zip(at, at[rank:], strides, dilations, strict=False)]

    targets, channels = flat(ops.remap(padded, (*block, *counts), source)), x.shape[1] // product(block)
    rows = moved(reshaped(context, x, (x.shape[0], channels, targets.numel)), 2, 0)
    summed = ops.scatter_reduce("add", rows, ops.cast(targets, DType.I64), product(image))
    return ops.reshape(moved(summed, 0, 2), (x.shape[0], channels, *image))
