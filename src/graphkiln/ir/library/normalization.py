"""Normalisation without its affine part, which callers add. Statistics keep their reduced axes, with size one."""

from graphkiln.ir import Node, ops
from graphkiln.ir.library.arithmetic import rsqrt
from graphkiln.ir.library.statistics import mean, moments


def standardize(x: Node, centre: Node, inverse_deviation: Node) -> Node:
    """Forward and backward both go through here, so that CSE can share the result."""
    return (x - centre) * inverse_deviation


@ops.composite
def normalize(x: Node, axes: tuple[int, ...], epsilon: float) -> tuple[Node, Node, Node, Node]:
    """The standardised values, then the mean, the inverse standard deviation and the biased variance."""
    centre, variance = moments(x, axes)
    inverse_deviation = rsqrt(variance + epsilon)
    return standardize(x, centre, inverse_deviation), centre, inverse_deviation, variance


@ops.composite
def normalize_backward(grad: Node, standardized: Node, inverse_deviation: Node, axes: tuple[int, ...]) -> Node:
    return (grad - mean(grad, axes) - standardized * mean(grad * standardized, axes)) * inverse_deviation


def affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = x * weight if weight else x
    return scaled + bias if bias else scaled
