"""Products and convolutions of 8-bit integers, and products with block-quantised weights."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library.convolution import Geometry, convolution
from graphkiln.ir.library.indexing import along
from graphkiln.ir.ops.quantized import DEQUANTIZE, NIBBLES
from graphkiln.ir.symbolic import Shape

_BYTES = {DType.U8, DType.I8}
_SMALLEST_PEAK = 1e-30  # Its reciprocal stays finite.
NIBBLE_ZERO = 8


def _centred(x: Node, zero: Node | None) -> Node:
    wide = ops.cast(x, DType.I32)
    return wide - ops.cast(zero, DType.I32) if zero else wide


@ops.composite
def integer_matmul(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """`(a - a_zero) @ (b - b_zero)` in int32, exactly, for uint8 or int8 operands.

    `a` is `[*batch, m, k]`, and `b` is `[k, n]` or `[*batch, k, n]`. A zero point broadcasts to its operand, and is
    the same all along `k`: a scalar, `[..., m, 1]` for `a`, or `[n]` or `[..., 1, n]` for `b`.
    """
    require({a.dtype, b.dtype} <= _BYTES, "takes uint8 or int8 operands")
    batch = "abcdefghij"[: a.rank - 2]
    return ops.contract(f"{batch}mk,{batch * (b.rank > 2)}kn->{batch}mn", _centred(a, a_zero), _centred(b, b_zero))


def rebased(x: Node, dtype: DType) -> Node:
    """Bytes moved into the range of the other 8-bit type, which keeps their differences."""
    return x if x.dtype is dtype else ops.bitcast(x, dtype) ^ dtype.scalar(128)


@ops.composite
def integer_convolution(
    x: Node, weight: Node, x_zero: Node, weight_zero: Node | None, geometry: Geometry, counts: Shape
) -> Node:
    """`convolution(x - x_zero, weight - weight_zero)` in int32, exactly. The weights may have a zero for each output.

    The bytes are multiplied as they are, with `x_zero` for padding, and the zeros are corrected for afterwards.
    """
    require({x.dtype, weight.dtype} <= _BYTES and not x_zero.rank, "takes uint8 or int8 operands, and one zero for x")
    require(x_zero.dtype is x.dtype and (weight_zero or weight).dtype is weight.dtype, "a zero differs in dtype")
    if weight.dtype is DType.U8:
        weight_zero = rebased(weight_zero or ops.constant(0, DType.U8), DType.I8)
    x, x_zero, weight = rebased(x, DType.U8), rebased(x_zero, DType.U8), rebased(weight, DType.I8)
    axes = geometry.windows(counts, weight.shape[2:])
    before, after = zip(*(axis.overhang(size) for axis, size in zip(axes, x.shape[2:], strict=True)), strict=True)
    shape = *x.shape[:2], *map(sum, zip(before, x.shape[2:], after, strict=True))
    padded = ops.cast(ops.place(ops.broadcast(x_zero, shape), x, (0, 0, *before)), DType.I32)
    inside = geometry._replace(padding=tuple(low - added for low, added in zip(geometry.padding, before, strict=True)))
    totals = convolution(padded, ops.cast(weight, DType.I32), inside, counts)
    if weight_zero:
        weight_zero = ops.broadcast(weight_zero, weight.shape[:1])
        ones = ops.constant(1, DType.I32, (geometry.groups, *weight.shape[1:]))
        outputs = weight.shape[0] // geometry.groups
        sums = ops.remap(
            convolution(padded, ones, inside, counts), totals.shape, lambda n, o, *at: (n, o // outputs, *at)
        )
        totals -= sums * along(ops.cast(weight_zero, DType.I32), 1, x.rank)
    weight_sums = ops.reduce("add", _centred(weight, weight_zero and along(weight_zero, 0, x.rank)), range(1, x.rank))
    return totals - along(weight_sums * ops.cast(x_zero, DType.I32), 1, x.rank)


def dequantized(codes: Node, scales: Node, block: int) -> Node:
    """Rows of int8 codes, or of bytes that each hold two 4-bit codes, with one scale for each block."""
    if codes.dtype is DType.I8:
        return DEQUANTIZE(codes, scales, block=block, zero=0)
    return DEQUANTIZE(NIBBLES(codes, axis=codes.rank - 1), scales, block=block, zero=NIBBLE_ZERO)


def _rounded_to_bytes(x: Node, block: int) -> Node:
    """Each block of each row gets its own scale, so an outlier coarsens only its neighbours."""
    blocks = ops.reshape(x, (x.shape[0], x.shape[1] // block, block))
    peaks = ops.elementwise(
        "max", ops.reduce("max", ops.elementwise("abs", blocks), [2], keep_axes=True), _SMALLEST_PEAK
    )
    codes = ops.cast(ops.elementwise("round", blocks * (DType.I8.highest / peaks)), DType.I8)
    return dequantized(ops.reshape(codes, x.shape), ops.reshape(peaks / DType.I8.highest, blocks.shape[:2]), block)


@ops.composite
def quantized_matmul(x: Node, codes: Node, scales: Node, block: int) -> Node:
    """`x @ dequantized(codes, scales).T`, with `x` rounded to 8 bits by blocks. Zeros may pad the weights."""
    weight = dequantized(codes, scales, block)
    require(x.rank == weight.rank == 2 and x.dtype is DType.F32, "takes float32 rows and a matrix")
    padded = ops.pad(x, (0, 0), (0, weight.shape[1] - x.shape[1]))
    return ops.contract("mk,nk->mn", _rounded_to_bytes(padded, block), weight)
