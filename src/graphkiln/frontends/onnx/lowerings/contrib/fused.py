"""Fused norms, activation functions, products and convolutions."""

import functools
from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.activations import ACTIVATIONS, gate_functions
from graphkiln.frontends.onnx.lowerings.convolution import convolve
from graphkiln.frontends.onnx.lowerings.indexing import checked
from graphkiln.frontends.onnx.lowerings.layers import layer_norm
from graphkiln.frontends.onnx.lowerings.matmul import gemm, matmul
from graphkiln.frontends.onnx.lowerings.registry import axis_in, clamp, extends, moved, plus, standard, wide
from graphkiln.frontends.onnx.reader import dtype_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import activations, arithmetic, indexing, statistics

_EPSILON = 1e-12

for _name in ("QuantizeLinear", "DequantizeLinear", "GatherND", "GridSample", "Trilu"):
    extends(_name)(functools.partial(standard, _name))
extends("LayerNormalization", domain="")(layer_norm)  # before opset 17


@extends("SimplifiedLayerNormalization", domain="")
def _rms_norm(
    context: Context, x: Node, scale: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    values, axes = wide(x), range(axis_in(x.rank, axis), x.rank)
    factor = arithmetic.rsqrt(statistics.mean(values * values, axes) + epsilon)
    result = values * factor * ops.cast(context.broadcast_to(scale, x.shape), values.dtype)
    return [ops.cast(result, scale.dtype), ops.cast(factor, dtype_of(stash_type))]


@extends("SkipLayerNormalization", widens=True)
def _skip_layer_norm(
    context: Context, x: Node, skip: Node, scale: Node, shift: Any = None, bias: Any = None, epsilon: float = _EPSILON
) -> list[Node | None]:
    """Its two statistics are for training, and ONNX Runtime's kernel leaves them unwritten."""
    total = plus(context, x, bias, skip)
    return [layer_norm(context, total, scale, shift, epsilon=epsilon)[0], None, None, total]


@extends("SkipSimplifiedLayerNormalization", widens=True)
def _skip_rms_norm(
    context: Context, x: Node, skip: Node, scale: Node, bias: Node | None = None, epsilon: float = _EPSILON
) -> list[Node | None]:
    total = plus(context, x, bias, skip)
    return [_rms_norm(context, total, scale, epsilon=epsilon)[0], None, None, total]


@extends("EmbedLayerNormalization")
def embed_layer_norm(
    context: Context,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Node]:
    """Its second output counts the unmasked tokens of each row."""

    def rows(table: Node, index: Node) -> Node:
        return wide(indexing.take(table, checked(context, index, table.shape[0], wraps=False), 0))

    require(ids.rank == 2 and bool(segment_ids) == bool(segments), "it takes a matrix of ids, and a table for each")
    if not position_ids:
        context.require(positions.shape[0] - ids.shape[1], "there are more tokens than positions")
    by_position = rows(positions, position_ids) if position_ids else wide(ops.narrow(positions, 0, 0, ids.shape[1]))
    total = plus(context, rows(words, ids), by_position, segments and segment_ids and rows(segments, segment_ids))
    result = layer_norm(context, total, scale, shift, epsilon=epsilon)[0]
    unmasked = ops.cast(context.fit(mask, ids.shape).equals(1), DType.I32) if mask else ops.constant(0, DType.I32)
    counts = ops.reduce("add", ops.broadcast(unmasked, ids.shape), [1])
    return [ops.cast(result, words.dtype), counts, ops.cast(total, words.dtype)]


@extends("Gelu BiasGelu", widens=True)
def _gelu(context: Context, x: Node, bias: Node | None = None) -> Node:
    return activations.gelu(plus(context, x, bias), False)


@extends("FastGelu", widens=True)
def _fast_gelu(context: Context, x: Node, bias: Node | None = None) -> Node:
    return activations.gelu(plus(context, x, bias), True)


@extends("QuickGelu", widens=True)
def _quick_gelu(context: Context, x: Node, alpha: float = 1.702) -> Node:
    return x * activations.sigmoid(x * alpha)


@extends("FusedMatMul TransposeMatMul", widens=True)
def _fused_matmul(
    context: Context,
    a: Node,
    b: Node,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def turned(x: Node, swaps: int, moves_batch: int) -> Node:
        x = moved(x, 0, x.rank - 2) if moves_batch else x
        return patterns.swapped(x) if swaps and x.rank > 1 else x

    result = matmul(context, turned(a, transA, transBatchA), turned(b, transB, transBatchB))
    return result if alpha == 1 else result * alpha


def _activated(x: Node, name: str, parameters: Sequence[float]) -> Node:
    if name == "Clip":
        return clamp(x, *parameters)
    return next(gate_functions([name], parameters[:1], parameters[1:]))(x) if name else x


@extends("FusedGemm", widens=True)
def _fused_gemm(context: Context, *inputs: Any, activation: str = "", **attributes: Any) -> Node:
    names = [name for name in attributes if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
    result = gemm(context, *inputs, **attributes)
    return ACTIVATIONS[activation](result, **settings) if activation else result


@extends("FusedConv", widens=True)
def _fused_convolution(
    context: Context,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Node:
    result = plus(context, convolve(context, x, weight, bias, **attributes), residual)
    return _activated(result, activation, activation_params)
