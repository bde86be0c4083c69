"""The `QLinear` family, and layers on 8-bit weights whose inputs are quantised statically or at each call."""

import functools
from collections.abc import Callable
from typing import Any

from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings import recurrent
from graphkiln.frontends.onnx.lowerings.contrib.attention import projected_attention
from graphkiln.frontends.onnx.lowerings.contrib.fused import embed_layer_norm
from graphkiln.frontends.onnx.lowerings.movement import concatenate
from graphkiln.frontends.onnx.lowerings.quantization import (
    dequantize,
    quantize,
    quantize_dynamically,
    scaled_product,
    summed_product,
)
from graphkiln.frontends.onnx.lowerings.registry import extends, flat, moved, padded, plus, scalar, standard
from graphkiln.ir import DType, Node, ops


def _requantized(context: Context, x: Node, scale: Node, zero: Node | None, dtype: DType) -> Node:
    return quantize(context, x, scale, zero or ops.constant(0, dtype))


def _in_floats(kind: str, operands: int, context: Context, *inputs: Any, **attributes: Any) -> Node:
    """Each operand is followed by its scale and zero point, and the result's come last."""
    values = [dequantize(context, *inputs[first : first + 3]) for first in range(0, 3 * operands, 3)]
    scale, zero = padded(inputs[3 * operands :], 2)
    context.version = attributes.pop("opset", context.version)
    return _requantized(context, standard(kind, context, *values, **attributes), scale, zero, inputs[0].dtype)


def _in_either_layout(
    function: Callable[..., Any], context: Context, x: Node, *inputs: Any, channels_last: int = 0, **attributes: Any
) -> Node:
    result: Node = function(context, moved(x, x.rank - 1, 1) if channels_last else x, *inputs, **attributes)
    return moved(result, 1, x.rank - 1) if channels_last else result


for _kind, _operands in {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1, "ReduceMean": 1}.items():
    extends(f"QLinear{_kind}")(functools.partial(_in_floats, _kind, _operands))
extends("QLinearSoftmax")(functools.partial(_in_floats, "Softmax", 1, axis=-1))
for _kind in ("AveragePool", "GlobalAveragePool"):
    extends(f"QLinear{_kind}")(functools.partial(_in_either_layout, functools.partial(_in_floats, _kind, 1)))
extends("QLinearConv")(functools.partial(_in_either_layout, functools.partial(standard, "QLinearConv")))


@extends("NhwcMaxPool")
def _max_pool(context: Context, x: Node, **attributes: Any) -> Node:
    return moved(standard("MaxPool", context, moved(x, x.rank - 1, 1), **attributes)[0], 1, x.rank - 1)


@extends("QLinearConcat")
def _concatenate(context: Context, scale: Node, zero: Node, *inputs: Any, axis: int) -> Node:
    parts = (dequantize(context, *inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    return concatenate(context, *(quantize(context, part, scale, zero) for part in parts), axis=axis)


@extends("QLinearWhere")
def _where(context: Context, condition: Node, *inputs: Any) -> Node:
    choices = (dequantize(context, *inputs[first : first + 3]) for first in (0, 3))
    return quantize(context, ops.select(*context.broadcast(condition, *choices)), *inputs[6:])


@extends("QGemm")
def _gemm(context: Context, *inputs: Any, alpha: float = 1, transA: int = 0, transB: int = 0) -> Node:
    """The bias is added to the integer sums. With no scale for it, the result is in floats."""
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = padded(inputs, 9)
    a, b = (patterns.swapped(x) if turns else x for x, turns in ((a, transA), (b, transB)))
    totals = plus(context, summed_product(context, a, b, a_zero, b_zero), bias)
    result = ops.cast(totals, DType.F32) * context.broadcast_to(alpha * scalar(a_scale) * flat(b_scale), totals.shape)
    return _requantized(context, result, scale, zero, a.dtype) if scale else result


@extends("MatMulIntegerToFloat")
def _matmul_to_float(context: Context, *inputs: Any) -> Node:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded(inputs, 7)
    result = scaled_product(context, a, a_scale, a_zero, b, b_scale, b_zero)
    return plus(context, ops.cast(result, a_scale.dtype), bias)


@extends("DynamicQuantizeMatMul")
def _dynamic_matmul(context: Context, a: Node, b: Node, scale: Node, zero: Any = None, bias: Any = None) -> Node:
    codes, own_scale, own_zero = quantize_dynamically(context, a)
    return _matmul_to_float(context, codes, b, own_scale, scale, own_zero, zero, bias)


@extends("QAttention")
def _attention(context: Context, *inputs: Any, **attributes: Any) -> list[Node]:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = padded(inputs, 9)
    projected = _matmul_to_float(context, x, weights, x_scale, scale, x_zero, zero, bias)
    return projected_attention(context, projected, mask, past, None, **attributes)


@extends("QEmbedLayerNormalization")
def _embed_layer_norm(context: Context, ids: Node, segment_ids: Any, *inputs: Any, **attributes: Any) -> list[Node]:
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:16]
    tables: Any = (
        x and dequantize(context, x, scale, zero) for x, scale, zero in zip(codes, scales, zeros, strict=True)
    )
    return embed_layer_norm(context, ids, segment_ids, *(*tables, mask), **attributes)[:2]


@extends("DynamicQuantizeLSTM")
def _lstm(context: Context, x: Node, *inputs: Any, **attributes: Any) -> list[Node]:
    """Its weights are `[directions, features, gates]`. The whole input is quantised at once, and so is each state."""

    def layer(codes: Node, scales: Node, zeros: Node) -> recurrent.Layer:
        def project(side: int, values: Node, first: int, count: int) -> Node:
            own = (ops.reshape(ops.narrow(n, 0, side, 1), n.shape[1:]) for n in (codes, scales, zeros))
            gates = _dynamic_matmul(context, values, *own)
            return ops.reshape(gates, (*values.shape[:-1], count, gates.shape[-1] // count))

        return recurrent.Layer(codes.shape[1], project)

    layers = layer(inputs[0], *inputs[7:9]), layer(inputs[1], *inputs[9:11])
    return recurrent.recurrent(recurrent.KINDS["LSTM"], context, x, *layers, *inputs[2:7], **attributes)
