"""Matrix products of 8-bit integers, block quantisation to 8 or 4 bits, and products with such weights."""

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.ops.quantized import DEQUANTIZE, NIBBLES
from graphkiln.ir.symbolic import hint_of

BYTES = {DType.U8, DType.I8}
_SMALLEST_PEAK = 1e-30  # Its reciprocal stays finite.
_NIBBLE_ZERO = 8
_BLOCKS = {8: (128, 96, 64, 32), 4: (32,)}  # by bits, the best first


def centred(x: Node, zero: Node | None) -> Node:
    wide = ops.cast(x, DType.I32)
    return wide - ops.cast(zero, DType.I32) if zero else wide


@ops.composite
def integer_matmul(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """`(a - a_zero) @ (b - b_zero)` in int32, exactly, for uint8 or int8 operands.

    `a` is `[*batch, m, k]`, and `b` is `[k, n]` or `[*batch, k, n]`. A zero point broadcasts to its operand, and is
    the same all along `k`: a scalar, `[..., m, 1]` for `a`, or `[n]` or `[..., 1, n]` for `b`.
    """
    require({a.dtype, b.dtype} <= BYTES, "takes uint8 or int8 operands")
    batch = "abcdefghij"[: a.rank - 2]
    return ops.contract(f"{batch}mk,{batch * (b.rank > 2)}kn->{batch}mn", centred(a, a_zero), centred(b, b_zero))


def rebased(x: Node, dtype: DType) -> Node:
    """Bytes moved into the range of the other 8-bit type, which keeps their differences."""
    return x if x.dtype is dtype else ops.bitcast(x, dtype) ^ dtype.scalar(128)


def dequantized(codes: Node, scales: Node, block: int) -> Node:
    """Rows of int8 codes, or of bytes that each hold two 4-bit codes, with one scale for each block."""
    if codes.dtype is DType.I8:
        return DEQUANTIZE(codes, scales, block=block, zero=0)
    return DEQUANTIZE(NIBBLES(codes, axis=codes.rank - 1), scales, block=block, zero=_NIBBLE_ZERO)


def _peaks(x: Node, first_axis: int) -> Node:
    largest = ops.reduce("max", ops.elementwise("abs", x), range(first_axis, x.rank), keep_axes=True)
    return ops.elementwise("max", largest, _SMALLEST_PEAK)


def _codes(x: Node, scales: Node, lowest: int, highest: int) -> Node:
    whole = ops.elementwise("round", x / ops.cast(scales, x.dtype))
    return ops.elementwise("min", ops.elementwise("max", whole, lowest), highest)


def quantized_slices(x: Node, axes: int) -> tuple[Node, Node]:
    """int8 codes, and a scale for each position of the leading axes."""
    scales = _peaks(x, axes) / 127
    return ops.cast(_codes(x, scales, -127, 127), DType.I8), ops.reshape(scales, x.shape[:axes])


def quantized_rows(rows: Node, bits: int, is_fine: bool = False) -> tuple[Node, Node, int]:
    """The codes, scales and block that `dequantized` takes. The scales are bfloat16, and zeros fill the last block."""
    count, depth = rows.shape
    block = min(_BLOCKS[bits][-1:] if is_fine else _BLOCKS[bits], key=lambda length: -hint_of(depth) % length)
    padded = ops.pad(rows, (0, 0), (0, -depth % block))
    blocks = ops.reshape(padded, (count, padded.shape[1] // block, block))
    if bits == 8:
        scales = ops.cast(_peaks(blocks, 2) / 127, DType.BF16)
        codes = ops.reshape(ops.cast(_codes(blocks, scales, -128, 127), DType.I8), padded.shape)
    else:
        scales = _nibble_scales(blocks)
        nibbles = ops.cast(_codes(blocks, scales, -_NIBBLE_ZERO, _NIBBLE_ZERO - 1) + _NIBBLE_ZERO, DType.U8)
        low, high = (
            ops.narrow(ops.reshape(nibbles, padded.shape), 1, first, padded.shape[1] // 2, 2) for first in (0, 1)
        )
        codes = low + high * 16
    return codes, ops.reshape(scales, blocks.shape[:2]), block


def _nibble_scales(blocks: Node) -> Node:
    """The largest weight takes the code -8, which has no opposite. Least squares then fit the scale to those codes."""
    peaks = _peaks(blocks, 2)
    scales = ops.select(ops.reduce("max", blocks, [2], keep_axes=True) >= peaks, -peaks, peaks) / _NIBBLE_ZERO
    codes = _codes(blocks, scales, -_NIBBLE_ZERO, _NIBBLE_ZERO - 1)
    overlap, squares = (ops.reduce("add", codes * x, [2], keep_axes=True) for x in (blocks, codes))
    return ops.cast(ops.select(squares > 0, overlap / squares, scales), DType.BF16)


def _rounded_to_bytes(x: Node, block: int) -> Node:
    """Each block of each row gets its own scale, so an outlier coarsens only its neighbours."""
    blocks = ops.reshape(x, (x.shape[0], x.shape[1] // block, block))
    peaks = _peaks(blocks, 2)
    codes = ops.cast(ops.elementwise("round", blocks * (127 / peaks)), DType.I8)
    return dequantized(ops.reshape(codes, x.shape), ops.reshape(peaks / 127, blocks.shape[:2]), block)


@ops.composite
def quantized_matmul(x: Node, codes: Node, scales: Node, block: int) -> Node:
    """`x @ dequantized(codes, scales).T`, with `x` rounded to 8 bits by blocks. Zeros may pad the weights."""
    weight = dequantized(codes, scales, block)
    require(x.rank == weight.rank == 2 and x.dtype is DType.F32, "takes float32 rows and a matrix")
    padded = ops.pad(x, (0, 0), (0, weight.shape[1] - x.shape[1]))
    return ops.contract("mk,nk->mn", _rounded_to_bytes(padded, block), weight)
