"""Views that unpack and dequantise block-quantised tensors, so that the wide values exist only in registers."""

from typing import Any

import numpy as np

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Op, require
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import divides
from graphkiln.ir.types import Tensor

LONGEST_BLOCK = 1024  # A block's sum of products then stays far within 32 bits.


def _infer_nibbles(x: Tensor, axis: int) -> Tensor:
    require(x.dtype is DType.U8, "takes bytes")
    return Tensor(x.dtype, with_axis(x.shape, axis, 2 * x.shape[axis]))


def _nibbles_reference(x: Any, axis: int) -> Any:
    shape = with_axis(x.shape, axis, 2 * x.shape[axis])
    return np.stack([x & 15, x >> 4], axis + 1).reshape(shape)


def _infer_dequantize(codes: Tensor, scales: Tensor, block: int, zero: int) -> Tensor:
    require(codes.dtype in (DType.I8, DType.U8) and scales.dtype.widened is DType.F32, "takes bytes and floats")
    require(0 < block <= LONGEST_BLOCK and 0 <= zero < 256, "the block or the zero is out of range")
    require(bool(codes.shape) and divides(block, codes.shape[-1]), "rows must be whole blocks")
    require(scales.shape == (*codes.shape[:-1], codes.shape[-1] // block), "each block needs one scale")
    return Tensor(DType.F32, codes.shape)


def _dequantize_reference(codes: Any, scales: Any, block: int, zero: int) -> Any:
    return (codes.astype(np.float32) - zero) * scales.astype(np.float32).repeat(block, -1)


def _infer_decode(codes: Tensor, scales: Tensor, *zeros: Tensor, bits: int, levels: tuple[float, ...]) -> Tensor:
    require(codes.dtype is DType.U8 and scales.dtype.widened is DType.F32, "takes bytes and floats")
    require(bits in (2, 4, 8) and len(levels) == (0 if zeros else 2**bits), "takes zeros, or a level for each code")
    require(len(zeros) < 2 and all(zero.shape in ((), scales.shape) for zero in zeros), "each block needs one zero")
    (rows, columns), blocks = codes.shape, scales.shape[0]
    is_whole = isinstance(blocks, int) and blocks > 0 and divides(blocks, rows)
    require(is_whole and scales.shape == (blocks, columns), "each block needs one scale")
    return Tensor(DType.F32, (rows * 8 // bits, columns))


def _decode_reference(codes: Any, scales: Any, *zeros: Any, bits: int, levels: tuple[float, ...]) -> Any:
    fields = np.stack([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 1)
    blocks = fields.reshape(len(scales), -1, codes.shape[1])
    if zeros:
        values = blocks.astype(np.float32) - np.broadcast_to(zeros[0], scales.shape)[:, None].astype(np.float32)
    else:
        values = np.array(levels, np.float32)[blocks]
    return (values * scales[:, None].astype(np.float32)).reshape(-1, codes.shape[1])


# Each byte as two numbers from 0 to 15, the low half first.
NIBBLES = Op("nibbles", Kind.VIEW, _infer_nibbles, _nibbles_reference, cost=2)
# `(code - zero) * scale`, with one scale for each block along the last axis.
DEQUANTIZE = Op("dequantize", Kind.VIEW, _infer_dequantize, _dequantize_reference, cost=3)
# A matrix whose codes are packed down its columns, the low bits first. A weight is `(code - zero) * scale` or
# `levels[code] * scale`, by blocks of rows. A product in float32 expands it a panel at a time.
DECODE = Op("decode", Kind.VIEW, _infer_decode, _decode_reference, cost=5)
EXPANDING = NIBBLES, DEQUANTIZE, DECODE
