"""Fourier transforms, as products with a float64 matrix. The last axis holds a real part, or both parts."""

import math

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axes_in, lowers, moved
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size, minimum, product


def _transform(context: Context, x: Node, period: Size, inverse: bool, onesided: bool) -> Node:
    """Along the last axis but one, which is cut to the period or padded with zeros."""
    require(x.shape[-1] in (1, 2), "its last axis must have size one or two")
    half, to_real = period // 2 + 1, inverse and onesided
    x = ops.narrow(x, -2, 0, minimum(x.shape[-2], half if to_real else period))
    shape = (*x.shape[-2:], half if onesided and not inverse else period, 1 if to_real else 2)
    time, part, frequency, wanted = (ops.iota(shape, axis) for axis in range(4))
    # Counted in quarters of a step, so that a quarter turn gives an exact zero.
    whole = ops.size_value(period)
    quarters = ops.elementwise("rem", time * frequency, whole) * (4 if inverse else -4) + (part - wanted) * whole
    is_zero = ops.elementwise("rem", quarters + whole, 2 * whole).equals(0)
    angles = ops.cast(quarters, DType.F64) * (math.pi / 2) / size_as(period, DType.F64)
    matrix = ops.select(is_zero, 0, ops.elementwise("cos", angles))
    if to_real:
        matrix *= ops.select(time.equals(0) | (2 * time).equals(whole), ops.constant(1, DType.F64), 2)
    if inverse:
        matrix /= size_as(period, DType.F64)
    rows = ops.reshape(ops.cast(x, DType.F64), (product(x.shape[:-2]), *x.shape[-2:]))
    context.spectra.add(spectrum := ops.cast(ops.contract("btp,tpfw->bfw", rows, matrix), x.dtype))
    return ops.reshape(spectrum, (*x.shape[:-2], *shape[2:]))


@lowers("DFT")
def _dft(
    context: Context,
    x: Node,
    length: Node | None = None,
    axis: Given | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    (along,) = axes_in(context, x.rank, (1 if context.version < 20 else -2) if axis is None else axis)
    require(along < x.rank - 1, "its last axis holds the parts of each number")
    size = x.shape[along]
    (period,) = context.sizes(length, "its length") if length else [2 * (size - 1) if inverse and onesided else size]
    context.require(period - 1, "its length must be positive")
    return moved(
        _transform(context, moved(x, along, x.rank - 2), period, bool(inverse), bool(onesided)), x.rank - 2, along
    )


@lowers("STFT")
def _short_time(
    context: Context, x: Node, step: Node, window: Node | None = None, length: Node | None = None, onesided: int = 1
) -> Node:
    x = ops.reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # PyTorch leaves the last axis out.
    (hop,) = context.numbers(step, "its step")
    (period,) = context.sizes(length, "its frame length") if length else window.shape if window else x.shape[1:2]
    require(hop > 0, "its step must be positive")
    context.require(minimum(period - 1, x.shape[1] - period), "its frames are empty or longer than the signal")
    shape = with_axis(x.shape, 1, (x.shape[1] - period) // hop + 1, period)
    frames = ops.remap(x, shape, lambda batch, frame, time, part: (batch, frame * hop + time, part))
    weighted = frames * indexing.along(context.fit(window, [period]), 2, 4) if window else frames
    return _transform(context, weighted, period, False, bool(onesided))
