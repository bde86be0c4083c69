"""Weights of a few bits with a scale for each block: `MatMulNBits`, `MatMulBnb4` and `GatherBlockQuantized`."""

from typing import Any

import numpy as np

from graphkiln.frontends.onnx.context import Context, FourBitTensor
from graphkiln.frontends.onnx.lowerings.indexing import checked
from graphkiln.frontends.onnx.lowerings.matmul import product_of
from graphkiln.frontends.onnx.lowerings.movement import reshaped
from graphkiln.frontends.onnx.lowerings.quantization import unpacked
from graphkiln.frontends.onnx.lowerings.registry import axis_in, extends, flat, plus, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import indexing, quantized
from graphkiln.ir.ops.quantized import DECODE, LONGEST_BLOCK
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size, ceil_divide, product

_ROUNDS_TO_BYTES = 4  # the accuracy_level that allows int8 activations
_FLOAT4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
# What each code stands for, in bitsandbytes' FP4 and NF4.
_LEVELS = {
    0: (*map(float, _FLOAT4), *(-float(level) for level in _FLOAT4)),
    1: (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}  # fmt: skip


def _fields(packed: Node, bits: int) -> Node:
    """The numbers that the bytes of the last axis hold, the low bits first."""
    require(bits in (2, 4, 8) and packed.dtype is DType.U8, "it takes bytes of 2-bit, 4-bit or 8-bit numbers")
    if bits == 8:
        return packed
    shape = (*packed.shape, 8 // bits)
    shifts = ops.cast(ops.iota(shape, packed.rank) * bits, DType.U8)
    fields = ops.elementwise("shr", ops.reshape(packed, (*packed.shape, 1)), shifts) & (2**bits - 1)
    return ops.reshape(fields, (*packed.shape[:-1], product(shape[-2:])))


def _rows(context: Context, x: Node, depth: int) -> Node:
    return ops.reshape(context.fit(x, (*x.shape[:-1], depth)), (product(x.shape[:-1]), depth))


def _float_product(rows: Node, *stored: Node, bits: int, levels: tuple[float, ...] = ()) -> Node:
    """`stored` are the codes, scales and any zeros, with one row for each column of the result. They stay narrow."""
    weight = DECODE(*(ops.transpose(x, [1, 0]) if x.rank else x for x in stored), bits=bits, levels=levels)
    return ops.contract("mk,kn->mn", ops.pad(rows, (0, 0), (0, weight.shape[0] - rows.shape[1])), weight)


@extends("MatMulNBits", widens=True)
def _matmul_n_bits(
    context: Context,
    x: Node,
    codes: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """`groups` gives the block of each row, where GPTQ has reordered them."""
    require(block_size >= 16 and block_size % 16 == 0 and not weight_prepacked, "its weights' layout is not supported")
    blocks, middle, rows = ceil_divide(K, block_size), 2 ** (bits - 1), _rows(context, x, K)
    codes, scales = (
        reshaped(context, codes, (N, blocks * block_size * bits // 8)),
        reshaped(context, scales, (N, blocks)),
    )
    if zeros and not zeros.dtype.is_float:
        zeros = ops.narrow(_fields(reshaped(context, zeros, (N, ceil_divide(blocks * bits, 8))), bits), 1, 0, blocks)
    zeros = zeros and reshaped(context, zeros, scales.shape)
    if groups:
        order = checked(context, ops.narrow(groups, 0, 0, K), blocks, wraps=False)
        zero = ops.cast(indexing.take(zeros, order, 1), x.dtype) if zeros else middle
        centred = ops.cast(ops.narrow(_fields(codes, bits), 1, 0, K), x.dtype) - zero
        total = ops.contract("mk,nk->mn", rows, centred * indexing.take(scales, order, 1))
    elif accuracy_level == _ROUNDS_TO_BYTES and bits in (4, 8) and block_size <= LONGEST_BLOCK:
        signed = codes if bits == 4 else quantized.rebased(codes, DType.I8)
        total = quantized.quantized_matmul(rows, signed, scales, block_size)
        if zeros:  # What they differ by from the middle code is the same for a whole block.
            padded = ops.pad(rows, (0, 0), (0, -K % block_size))
            sums = ops.reduce("add", ops.reshape(padded, (rows.shape[0], blocks, block_size)), [2])
            total += ops.contract("mk,nk->mn", sums, (middle - ops.cast(zeros, x.dtype)) * scales)
    else:
        total = _float_product(rows, codes, scales, zeros or ops.constant(middle, DType.U8), bits=bits)
    return plus(context, ops.reshape(total, (*x.shape[:-1], N)), bias)


@extends("MatMulBnb4", widens=True)
def _matmul_bnb4(
    context: Context,
    x: Node,
    codes: Node,
    scales: Node,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Node:
    """The blocks run on from one row to the next, and the first code is in a byte's high half."""
    require(quant_type in _LEVELS and block_size > 0 and block_size % 2 == 0, "quant_type or block_size is not valid")
    codes = reshaped(context, codes, [ceil_divide(N * K, 2)])
    codes, scales = ops.elementwise("shr", codes, 4) | ops.elementwise("shl", codes, 4), flat(scales)
    context.require(scales.numel * block_size - N * K, "it has too few scales")
    if transB and K % block_size == 0:
        matrices = ops.reshape(codes, (N, K // 2)), reshaped(context, scales, (N, K // block_size))
        total = _float_product(_rows(context, x, K), *matrices, bits=4, levels=_LEVELS[quant_type])
        return ops.reshape(total, (*x.shape[:-1], N))
    numbers = ops.cast(ops.narrow(_fields(codes, 4), 0, 0, N * K), DType.I64)
    levels = indexing.take(ops.literal(np.array(_LEVELS[quant_type], np.float32)), numbers, 0)
    weight = ops.reshape(levels * ops.remap(scales, [N * K], lambda at: [at // block_size]), (N, K))
    return product_of(context, x, ops.transpose(weight, [1, 0]) if transB else weight)


@extends("GatherBlockQuantized")
def _gather_block_quantized(
    context: Context,
    table: Node | FourBitTensor,
    indices: Node,
    scales: Node,
    zeros: Any = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Node:
    """Rows are expanded after they are picked. An index that is out of range gives zeros."""
    axis, blocked = (axis_in(scales.rank, number) for number in (gather_axis, quantize_axis))
    require(block_size > 0, "block_size must be positive")
    index = indexing.from_the_end(ops.cast(indices, DType.I64), table.shape[axis])

    def picked(x: Node, places: Node = index) -> Node:
        return indexing.take(x, places, axis)

    def for_each_code(x: Node) -> Node:
        if blocked == axis:
            return picked(x, index / block_size)
        at = blocked + (index.rank - 1) * (blocked > axis)

        def source(*place: Size) -> tuple[Size, ...]:
            return with_axis(place, at, place[at] // block_size)

        return ops.remap(picked(x), codes.shape, source)

    if isinstance(table, Node):
        require(axis < table.rank - 1 or bits == 8, "it cannot gather along the packed axis")
        codes, zeros, middle = _fields(picked(table), bits), zeros and _fields(zeros, bits), 2 ** (bits - 1)
    else:
        codes = unpacked(table, picked) if axis < scales.rank - 1 else picked(unpacked(table))
        zeros, middle = zeros and unpacked(zeros), 0
    centred = ops.cast(codes, DType.F32) - (ops.cast(for_each_code(zeros), DType.F32) if zeros else middle)
    is_inside = indexing.along(indexing.in_range(index, table.shape[axis]), axis, codes.rank)
    return ops.cast(ops.select(is_inside, centred * wide(for_each_code(scales)), 0), scales.dtype)
