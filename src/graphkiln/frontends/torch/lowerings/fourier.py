"""Fourier transforms. A complex tensor arrives with a last axis for its real and imaginary parts."""

from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, lowers
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.linalg import fourier
from graphkiln.ir.library.linalg.fourier import Complex
from graphkiln.ir.library.linalg.padding import unpadded_shape
from graphkiln.ir.symbolic import Shape, Size, hint_of, maximum, product


def _split(pairs: Node, axes: list[int]) -> Complex:
    """Without the zeros that pad these axes."""
    filled = unpadded_shape(pairs)
    shape = [maximum(filled[axis], 1) if axis in axes else size for axis, size in enumerate(pairs.shape[:-1])]
    real, imaginary = (ops.remap(pairs, shape, lambda *at, part=part: (*at, part)) for part in (0, 1))
    return Complex(real, imaginary)


def _paired(x: Complex) -> Node:
    parts = x.real, x.imaginary or ops.constant(0, x.real.dtype, x.real.shape)
    return ops.concat([ops.reshape(part, (*part.shape, 1)) for part in parts], -1)


def _scaled(x: Node, lengths: list[Size], normalization: int) -> Node:
    """`normalization` is 0 for none, 1 to divide by the root of the number of points, and 2 by that number."""
    points = size_as(product(lengths), DType.F64)
    divisor = ops.elementwise("sqrt", points) if normalization == 1 else points
    return x / ops.cast(divisor, x.dtype) if normalization else x


def _along_each(x: Complex, axes: list[int], shape: Shape, inverse: bool) -> Complex:
    """An axis that is mostly padding comes last, so that the others have less to transform."""
    for axis in sorted(axes, key=lambda axis: hint_of(shape[axis]) / hint_of(x.real.shape[axis])):
        x = fourier.transform(x, axis, inverse, length=shape[axis])
    return x


@lowers("_fft_c2c")
def _complex_to_complex(context: Context, pairs: Node, axes: list[int], normalization: int, forward: bool) -> Any:
    lengths = [pairs.shape[axis] for axis in axes]
    spectrum = _along_each(_split(pairs, axes), axes, pairs.shape, not forward)
    return _paired(spectrum.mapped(lambda part: _scaled(part, lengths, normalization)))


@lowers("_fft_r2c")
def _real_to_complex(context: Context, x: Node, axes: list[int], normalization: int, onesided: bool) -> Any:
    if x.dtype.is_half:
        return NotImplemented
    lengths = [x.shape[axis] for axis in axes]
    spectrum = _along_each(fourier.transform(Complex(x), axes[-1], onesided=onesided), axes[:-1], x.shape, False)
    return _paired(spectrum.mapped(lambda part: _scaled(part, lengths, normalization)))


@lowers("_fft_c2r")
def _complex_to_real(context: Context, pairs: Node, axes: list[int], normalization: int, length: Size) -> Any:
    signal = fourier.inverse_to_real(_along_each(_split(pairs, axes), axes[:-1], pairs.shape, True), axes[-1], length)
    return _scaled(signal, [context.shape[axis] for axis in axes], normalization)
