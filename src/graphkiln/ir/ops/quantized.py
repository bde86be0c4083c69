"""Views that unpack and dequantise block-quantised tensors, so that the wide values exist only in registers."""

from typing import Any

import numpy as np

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Op, require
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import divides
from graphkiln.ir.types import Tensor

_LONGEST_BLOCK = 1024  # A block's sum of products then stays far within 32 bits.


def _infer_nibbles(x: Tensor, axis: int) -> Tensor:
    require(x.dtype is DType.U8, "takes bytes")
    return Tensor(x.dtype, with_axis(x.shape, axis, 2 * x.shape[axis]))


def _nibbles_reference(x: Any, axis: int) -> Any:
    shape = with_axis(x.shape, axis, 2 * x.shape[axis])
    return np.stack([x & 15, x >> 4], axis + 1).reshape(shape)


def _infer_dequantize(codes: Tensor, scales: Tensor, block: int, zero: int) -> Tensor:
    require(codes.dtype in (DType.I8, DType.U8) and scales.dtype.widened is DType.F32, "takes bytes and floats")
    require(0 < block <= _LONGEST_BLOCK and 0 <= zero < 256, "the block or the zero is out of range")
    require(bool(codes.shape) and divides(block, codes.shape[-1]), "rows must be whole blocks")
    require(scales.shape == (*codes.shape[:-1], codes.shape[-1] // block), "each block needs one scale")
    return Tensor(DType.F32, codes.shape)


def _dequantize_reference(codes: Any, scales: Any, block: int, zero: int) -> Any:
    return (codes.astype(np.float32) - zero) * scales.astype(np.float32).repeat(block, -1)


# Each byte as two numbers from 0 to 15, the low half first.
NIBBLES = Op("nibbles", Kind.VIEW, _infer_nibbles, _nibbles_reference, cost=2)
# `(code - zero) * scale`, with one scale for each block along the last axis.
DEQUANTIZE = Op("dequantize", Kind.VIEW, _infer_dequantize, _dequantize_reference, cost=3)
