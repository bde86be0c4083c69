"""Activation functions and their gradients."""

import math

from graphkiln.ir import Node, ops

_GELU_CUBIC = 0.044715
_GELU_SLOPE = math.sqrt(2 / math.pi)


def _exp(x: Node) -> Node:
    return ops.elementwise("exp", x)


def relu(x: Node) -> Node:
    return ops.select(x < 0, 0, x)


def sigmoid(x: Node) -> Node:
    return 1 / (1 + _exp(-x))


def sigmoid_backward(grad: Node, result: Node) -> Node:
    return grad * (1 - result) * result


def log_sigmoid(x: Node) -> Node:
    return ops.elementwise("min", x, 0) - ops.elementwise("log1p", _exp(-ops.elementwise("abs", x)))


def tanh_backward(grad: Node, result: Node) -> Node:
    return grad * (1 - result * result)


@ops.composite
def silu(x: Node) -> Node:
    return x * sigmoid(x)


@ops.composite
def silu_backward(grad: Node, x: Node) -> Node:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Node, approximate: bool) -> Node:
    """Between -1 and 1."""
    if approximate:
        return ops.elementwise("tanh", _GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return ops.elementwise("erf", x * math.sqrt(0.5))


@ops.composite
def gelu(x: Node, approximate: bool) -> Node:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@ops.composite
def gelu_backward(grad: Node, x: Node, approximate: bool) -> Node:
    gate = _gelu_gate(x, approximate)
    if approximate:
        density = (1 - gate * gate) * (0.5 * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        density = _exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + gate) + x * density)


def _row_sum(x: Node, axis: int) -> Node:
    return ops.reduce("add", x, [axis], keep_axes=True)


def softmax_shift(x: Node, axis: int) -> Node:
    """Each row's maximum, or zero for a row that is all minus infinity."""
    largest = ops.reduce("max", x, [axis], keep_axes=True)
    return ops.select(largest.equals(-math.inf), 0, largest)


def softmax_scale(weights: Node, axis: int) -> Node:
    """The reciprocal of each row's sum, or zero for a row of zeros."""
    total = _row_sum(weights, axis)
    return ops.select(total.equals(0), 0, 1 / total)


@ops.composite
def softmax(x: Node, axis: int) -> Node:
    weights = _exp(x - ops.reduce("max", x, [axis], keep_axes=True))
    return weights * (1 / _row_sum(weights, axis))


@ops.composite
def safe_softmax(x: Node, axis: int) -> Node:
    """Gives zeros for a row that is all minus infinity."""
    weights = _exp(x - softmax_shift(x, axis))
    return weights * softmax_scale(weights, axis)


@ops.composite
def softmax_backward(grad: Node, result: Node, axis: int) -> Node:
    return result * (grad - _row_sum(grad * result, axis))


@ops.composite
def log_softmax(x: Node, axis: int) -> Node:
    shifted = x - ops.reduce("max", x, [axis], keep_axes=True)
    return shifted - ops.elementwise("log", _row_sum(_exp(shifted), axis))


@ops.composite
def log_softmax_backward(grad: Node, result: Node, axis: int) -> Node:
    return grad - _exp(result) * _row_sum(grad, axis)
