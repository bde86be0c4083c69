"""Activation functions, as ops and as the gates of recurrent layers."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.registry import chosen, clamp, lowers
from graphkiln.ir import Node, ops
from graphkiln.ir.library import activations


def _leaky_relu(x: Node, alpha: float = 0.01) -> Node:
    return ops.select(x < 0, alpha * x, x)


def _thresholded_relu(x: Node, alpha: float = 1) -> Node:
    return ops.select(x > alpha, x, 0)


def _hard_sigmoid(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clamp(alpha * x + beta, 0, 1)


def _gelu(x: Node, approximate: str = "none") -> Node:
    return activations.gelu(x, chosen(approximate, {"none": False, "tanh": True}))


def _elu(x: Node, alpha: float = 1) -> Node:
    return ops.select(x < 0, alpha * ops.elementwise("expm1", x), x)


def _selu(x: Node, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Node:
    return gamma * _elu(x, alpha)


def _celu(x: Node, alpha: float = 1) -> Node:
    return ops.select(x < 0, alpha * ops.elementwise("expm1", x / alpha), x)


def _shrink(x: Node, bias: float = 0, lambd: float = 0.5) -> Node:
    return ops.select(x < -lambd, x + bias, ops.select(x > lambd, x - bias, 0))


ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "Relu": activations.relu,
    "Tanh": lambda x: ops.elementwise("tanh", x),
    "Sigmoid": activations.sigmoid,
    "Softsign": lambda x: x / (1 + ops.elementwise("abs", x)),
    "Softplus": lambda x: -activations.log_sigmoid(-x),
    "LeakyRelu": _leaky_relu,
    "ThresholdedRelu": _thresholded_relu,
    "HardSigmoid": _hard_sigmoid,
    "Elu": _elu,
    "Selu": _selu,
    "Celu": _celu,
    "Shrink": _shrink,
    "Gelu": _gelu,
}
_GATES: dict[str, Callable[..., Node]] = {
    **{name.lower(): function for name, function in ACTIVATIONS.items()},
    "affine": lambda x, alpha=1, beta=0: alpha * x + beta,
    "scaledtanh": lambda x, alpha=1, beta=1: alpha * ops.elementwise("tanh", beta * x),
}


def gate_functions(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Callable[[Node], Node]]:
    """Each function that takes an alpha or a beta uses up the next one."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        taken = inspect.signature(function := chosen(name.lower(), _GATES)).parameters
        yield functools.partial(function, **{key: rest.pop(0) for key, rest in left.items() if key in taken and rest})


def _activated(function: Callable[..., Node], context: Context, x: Node, **attributes: float) -> Node:
    return function(x, **attributes)


for _name, _function in ACTIVATIONS.items():
    lowers(_name, widens=True)(functools.partial(_activated, _function))


@lowers("PRelu", since=7)
def _parametric_relu(context: Context, x: Node, slope: Node) -> Node:
    return ops.select(x < 0, x * context.broadcast_to(slope, x.shape), x)
