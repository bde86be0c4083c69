"""Upsampling, grid sampling, and padding by an edge's elements."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkiln.frontends.torch.aten import upsampling
from graphkiln.frontends.torch.lowerings.registry import Context, is_static, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import indexing, statistics
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.spatial import resampling
from graphkiln.ir.symbolic import Shape, Size, at_most, maximum, minimum

_REACH = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


class _Axis(NamedTuple):
    """How one axis is resized."""

    position: int
    old: Size
    new: Size
    scale: float | None

    def is_ambiguous(self) -> bool:
        scale = self.scale or 0
        return upsampling.can_be_ambiguous(scale) and not at_most(int(scale) * self.old + 1, self.new)

    def copies(self, mode: str) -> int | None:
        """How often each element is repeated, where no more than that happens and rounding cannot change it."""
        factors = (1,) if _REACH[mode] else (1, 2, 4, 8, 16)
        return next((k for k in factors if self.new == k * self.old and self.scale in (None, k)), None)

    def taps(self, mode: str, dtype: DType, aligned: bool) -> tuple[list[Node], list[Node]]:
        """The sources and their weights, with positions rounded as eager's are."""
        old, new, at = size_as(self.old, dtype), size_as(self.new, dtype), ops.cast(ops.iota([self.new]), dtype)
        step = ops.constant(1 / self.scale, dtype) if self.scale else old / new

        def index(place: Node) -> Node:
            return ops.cast(ops.elementwise("max", ops.elementwise("min", place, old - 1), 0), DType.I64)

        if not _REACH[mode]:
            return [index((at + 0.5 if mode == "nearest-exact" else at) * step)], []
        position = at * ops.select(new > 1, (old - 1) / (new - 1), 0) if aligned else (at + 0.5) * step - 0.5
        taps = resampling.taps_around(
            ops.elementwise("max", position, 0) if _REACH[mode] == 1 else position, _REACH[mode]
        )
        return [index(tap.place) for tap in taps], [tap.weight for tap in taps]


def _with_size(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@lowers("graphkiln.upsample")
def _upsample(
    context: Context,
    x: Node,
    _: Any,
    mode: str,
    aligned: bool,
    scales: Sequence[Any],
    backward: bool,
    is_unambiguous: bool = False,
) -> Any:
    if not is_static(*scales) or not (x.dtype.is_float or (x.dtype is DType.U8 and not _REACH[mode])):
        return NotImplemented
    old, new = (context.shape, x.shape) if backward else (x.shape, context.shape)
    axes = [_Axis(i, old[i], new[i], scale if scale and scale > 0 else None) for i, scale in enumerate(scales, 2)]
    # For the nearest float64, eager's kernels also differ in how they round positions.
    is_unsure = not _REACH[mode] and x.dtype is DType.F64 and not all(axis.copies(mode) for axis in axes)
    if is_unsure or (not is_unambiguous and any(axis.is_ambiguous() for axis in axes)):
        return NotImplemented
    x, dtype = wide(x), DType.F64 if x.dtype is DType.F64 else DType.F32
    for axis in axes if backward else reversed(axes):
        at, copies = axis.position, axis.copies(mode)
        if copies and backward:
            x = ops.reduce("add", ops.reshape(x, _with_size(x.shape, at, axis.old, copies)), [at + 1])
        elif copies:
            single = ops.reshape(x, _with_size(x.shape, at, axis.old, 1))
            repeated = ops.broadcast(single, _with_size(x.shape, at, axis.old, copies))
            x = ops.reshape(repeated, _with_size(x.shape, at, axis.new))
        elif backward:
            x = resampling.blend_gradient(x, at, axis.old, *axis.taps(mode, dtype, aligned))
        else:
            x = resampling.blend(x, at, *axis.taps(mode, dtype, aligned))
    return x


def _aten_upsample(mode: str, backward: bool, context: Context, x: Node, *options: Any) -> Any:
    aligned = any(option is True for option in options)
    return _upsample(context, x, None, mode, aligned, options[2 - x.rank :], backward)


for (_mode, _), _name in upsampling.ATEN_NAMES.items():
    lowers(f"{_name}.default")(functools.partial(_aten_upsample, _mode, False))
    lowers(f"{_name}_backward.default")(functools.partial(_aten_upsample, _mode, True))


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(context: Context, grad: Node, x: Node, amounts: list[Size]) -> Node:
    grad = wide(grad)
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        size, padded, at = x.shape[axis], grad.shape[axis], indexing.along(ops.iota([x.shape[axis]]), axis, x.rank)
        starts = [-before if other == axis else 0 for other in range(x.rank)]
        total = ops.place(ops.constant(0, grad.dtype, _with_size(grad.shape, axis, size)), grad, starts)
        first, last = (maximum(0, minimum(amount, padded)) for amount in (before, after))
        for edge, start, count in ((0, 0, first), (size - 1, padded - last, last)):
            copies = statistics.total(ops.narrow(grad, axis, start, count), [axis])
            total += ops.select(at.equals(ops.size_value(edge)), copies, 0)
        grad = total
    return grad


@lowers("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
def _reflection_pad_backward(context: Context, grad: Node, x: Node, amounts: list[Size]) -> Any:
    if not all(at_most(0, amount) for amount in amounts):
        return NotImplemented
    grad = wide(grad)
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        size, total = x.shape[axis], ops.narrow(grad, axis, before, x.shape[axis])
        for start, last, count in ((1, before - 1, before), (size - 1 - after, grad.shape[axis] - 1, after)):
            starts = [start if other == axis else 0 for other in range(x.rank)]
            total += ops.place(
                ops.constant(0, grad.dtype, total.shape), ops.narrow(grad, axis, last, count, -1), starts
            )
        grad = total
    return grad


def _grid_mode(x: Node, grid: Node, interpolation: int, padding: int, aligned: bool) -> resampling.GridMode | None:
    if x.dtype is not grid.dtype or not x.dtype.is_float or (interpolation == 2 and x.rank != 4):
        return None
    return resampling.GridMode((1, 0, 2)[interpolation], ("zeros", "border", "reflection")[padding], aligned)


def _with_batch_of(x: Node, other: Node) -> Node:
    return ops.reshape(wide(other), (x.shape[0], *other.shape[1:]))


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(context: Context, x: Node, grid: Node, *options: Any) -> Any:
    if not (mode := _grid_mode(x, grid, *options)):
        return NotImplemented
    return resampling.grid_sample(wide(x), _with_batch_of(x, grid), mode)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(context: Context, grad: Node, x: Node, grid: Node, *options: Any) -> Any:
    if not (mode := _grid_mode(x, grid, *options[:3])):
        return NotImplemented
    grad = ops.reshape(wide(grad), (*x.shape[:2], *grid.shape[1:-1]))
    return resampling.grid_sample_gradients(grad, wide(x), _with_batch_of(x, grid), mode)
