"""Ops on 8-bit and 16-bit integers with scales and zero points."""

from collections.abc import Callable
from typing import Any

from graphkiln.frontends.onnx.context import Context, FourBitTensor
from graphkiln.frontends.onnx.lowerings.convolution import convolution_windows
from graphkiln.frontends.onnx.lowerings.matmul import as_matrices
from graphkiln.frontends.onnx.lowerings.registry import axis_in, extends, lowers, scalar, wide
from graphkiln.frontends.onnx.reader import FOUR_BITS, dtype_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing
from graphkiln.ir.library.quantized import centred, integer_matmul
from graphkiln.ir.library.spatial.integer_convolution import integer_convolution
from graphkiln.ir.ops.quantized import NIBBLES
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import ceil_divide, divides, product


def _spread(context: Context, parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point for the whole of `x`, for each position of an axis, or for each block of one."""
    if parameter.numel == 1 and not block_size:
        return scalar(parameter)
    size = x.shape[axis := axis_in(x.rank, axis)]
    if not block_size:
        return indexing.along(context.fit(parameter, [size]), axis, x.rank)
    require(block_size > 0, "block_size cannot be negative")
    blocks = context.fit(parameter, with_axis(x.shape, axis, ceil_divide(size, block_size)))
    return ops.remap(blocks, x.shape, lambda *at: with_axis(at, axis, at[axis] // block_size))


def _clamped(x: Node, dtype: DType) -> Node:
    """NaN becomes the lowest value."""
    above = ops.select(x > dtype.lowest, x, dtype.lowest)
    return ops.select(above < dtype.highest, above, dtype.highest)


def _quantized(scaled: Node, zero: Node | None, dtype: DType) -> Node:
    require(dtype.is_integer and dtype.bits <= 16, f"it cannot give {dtype.value}")
    whole = ops.elementwise("round", wide(scaled))
    return ops.cast(_clamped(whole + ops.cast(zero, whole.dtype) if zero else whole, dtype), dtype)


def _unless_all_zero(context: Context, zero: Node | None) -> Node | None:
    """Symmetric weights still come with zero points, and correcting for those costs a sum over the other operand."""
    known = context.weights.get(zero, context.known(zero)) if zero else None
    return zero if known is None or known.any() else None


@lowers("QuantizeLinear")
def quantize(
    context: Context,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype.is_float else DType.F32
    scaled = ops.cast(x, working) / ops.cast(_spread(context, scale, x, axis, block_size), working)
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else DType.U8
    return _quantized(scaled, zero and _spread(context, zero, x, axis, block_size), dtype)


@extends(FOUR_BITS[1], FOUR_BITS[0])
def _four_bits(context: Context, packed: Node, shape: list[int], is_signed: int) -> FourBitTensor:
    context.require_equal(packed.numel, ceil_divide(product(shape), 2), "its bytes do not fit its shape")
    return FourBitTensor(packed, tuple(shape), bool(is_signed))


def unpacked(x: Node | FourBitTensor, pick: Callable[[Node], Node] | None = None) -> Node:
    """One byte for each number. `pick` chooses among the leading axes, and comes first if it can."""
    if isinstance(x, Node):
        return x
    if pick and divides(2, x.shape[-1]):
        rows = pick(ops.reshape(x.packed, (*x.shape[:-1], x.shape[-1] // 2)))
        codes = NIBBLES(rows, axis=rows.rank - 1)
    else:
        codes = ops.reshape(ops.narrow(NIBBLES(x.packed, axis=0), 0, 0, product(x.shape)), x.shape)
        codes = pick(codes) if pick else codes
    return ops.bitcast(codes ^ 8, DType.I8) - 8 if x.is_signed else codes


@lowers("DequantizeLinear")
def dequantize(
    context: Context, x: Node, scale: Node, zero: Any = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    x, zero = unpacked(x), _unless_all_zero(context, zero and unpacked(zero))
    scale, zero = (parameter and _spread(context, parameter, x, axis, block_size) for parameter in (scale, zero))
    require(x.dtype.is_integer, "it takes integers")
    return ops.cast(ops.cast(centred(x, zero), dtype.widened) * ops.cast(scale, dtype.widened), dtype)


@lowers("DynamicQuantizeLinear")
def quantize_dynamically(context: Context, x: Node) -> list[Node]:
    low, high = (ops.elementwise(name, ops.reduce(name, x, range(x.rank)), 0) for name in ("min", "max"))
    scale = ops.select(high.equals(low), 1, (high - low) / DType.U8.highest)
    zero = _quantized(-low / scale, None, DType.U8)
    return [_quantized(x / scale, zero, DType.U8), scale, zero]


def _per_line(context: Context, parameter: Node, matrices: Node, axis: int) -> Node:
    """A scale or zero point for each row (axis -2) or column (axis -1) of a product's operand."""
    if parameter.rank < 2 or parameter.numel == 1:
        return _spread(context, parameter, matrices, axis)
    shape = with_axis(matrices.shape, matrices.rank - 3 - axis, 1)
    return context.broadcast_to(ops.reshape(parameter, parameter.shape[-matrices.rank :]), shape)


@lowers("MatMulInteger")
def summed_product(context: Context, a: Node, b: Node, a_zero: Any = None, b_zero: Any = None) -> Node:
    a, b, shape = as_matrices(context, a, b)
    zeros = a_zero and _per_line(context, a_zero, a, -2), b_zero and _per_line(context, b_zero, b, -1)
    return ops.reshape(integer_matmul(a, b, *zeros), shape)


def scaled_product(
    context: Context, a: Node, a_scale: Node, a_zero: Any, b: Node, b_scale: Node, b_zero: Any, divisor: Any = 1
) -> Node:
    """In float32."""
    a, b, shape = as_matrices(context, a, b)
    totals = ops.cast(summed_product(context, a, b, a_zero, b_zero), DType.F32)
    factor = _per_line(context, wide(a_scale), a, -2) * _per_line(context, wide(b_scale), b, -1) / divisor
    return ops.reshape(totals * factor, shape)


@lowers("QLinearMatMul")
def _quantized_matmul(context: Context, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    scaled = scaled_product(context, a, a_scale, a_zero, b, b_scale, b_zero, scalar(wide(scale)))
    return _quantized(scaled, scalar(zero), zero.dtype)


@lowers("ConvInteger")
def _integer_convolution(
    context: Context, x: Node, weight: Node, x_zero: Any = None, weight_zero: Any = None, **attributes: Any
) -> Node:
    x, geometry, counts = convolution_windows(context, x, weight, **attributes)
    if weight_zero := _unless_all_zero(context, weight_zero):
        weight_zero = scalar(weight_zero) if weight_zero.numel == 1 else context.fit(weight_zero, weight.shape[:1])
    return integer_convolution(
        x, weight, scalar(x_zero) if x_zero else ops.constant(0, x.dtype), weight_zero, geometry, counts
    )


@lowers("QLinearConv")
def _quantized_convolution(context: Context, *inputs: Any, **attributes: Any) -> Node:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    totals = _integer_convolution(context, x, weight, x_zero, weight_zero, **attributes)
    totals = totals + _spread(context, bias[0], totals, 1) if any(bias) else totals
    factor = scalar(x_scale) * _spread(context, weight_scale, totals, 1) / scalar(scale)
    return _quantized(ops.cast(totals, DType.F32) * factor, scalar(zero), zero.dtype)
