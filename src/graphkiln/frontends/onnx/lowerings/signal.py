"""Fourier transforms, computed in float64. The last axis holds a real part, or both parts."""

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.frontends.onnx.lowerings.registry import axes_in, lowers, moved
from graphkiln.frontends.onnx.lowerings.sequences import stacked
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.linalg import fourier
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size, hint_of, minimum


def _transform(context: Context, x: Node, period: Size, inverse: bool, onesided: bool) -> Node:
    """Along the last axis but one, which is cut to the period or padded with zeros."""
    require(x.shape[-1] in (1, 2), "its last axis must have size one or two")
    axis, values = x.rank - 2, ops.cast(ops.narrow(x, -2, 0, minimum(x.shape[-2], period)), DType.F64)
    parts = [ops.reshape(ops.narrow(values, -1, part, 1), values.shape[:-1]) for part in range(hint_of(x.shape[-1]))]
    if inverse and onesided:
        signal = fourier.Complex(parts[0], parts[1] if parts[1:] else ops.constant(0, DType.F64, parts[0].shape))
        results = [fourier.inverse_to_real(signal, axis, period)]
    else:
        results = list(filter(None, fourier.transform(fourier.Complex(*parts), axis, inverse, onesided, period)))
    joined = stacked(context, results, -1)
    context.spectra.add(spectrum := ops.cast(joined / size_as(period, DType.F64) if inverse else joined, x.dtype))
    return spectrum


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
