"""Normalisation without its affine part, which callers add. Statistics keep their reduced axes, with size one."""

from graphkiln.ir import Node, ops
from graphkiln.ir.library.arithmetic import rsqrt
from graphkiln.ir.library.statistics import count, mean, moments, total
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.symbolic import Size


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


def _over_groups(per_channel: Node, groups: Size) -> Node:
    """The mean over each group's channels, as `[batch, groups]`."""
    batch, channels = per_channel.shape[:2]
    return ops.reshape(mean(ops.reshape(per_channel, (batch, groups, channels // groups)), (2,)), (batch, groups))


def _for_each_channel(per_group: Node, x: Node) -> Node:
    (batch, groups), channels = per_group.shape, x.shape[1]
    repeated = ops.broadcast(ops.reshape(per_group, (batch, groups, 1)), (batch, groups, channels // groups))
    return COPY(ops.reshape(repeated, (batch, channels, *[1] * (x.rank - 2))))


@ops.composite
def normalize_groups(x: Node, groups: int, epsilon: float) -> tuple[Node, Node, Node]:
    """The standardised values, then each group's mean and inverse deviation.

    Only per-channel statistics are regrouped, so `x` can be in any layout.
    """
    space = tuple(range(2, x.rank))
    centre = _over_groups(mean(x, space), groups)
    centred = x - _for_each_channel(centre, x)
    inverse_deviation = rsqrt(_over_groups(mean(centred * centred, space), groups) + epsilon)
    return centred * _for_each_channel(inverse_deviation, x), centre, inverse_deviation


@ops.composite
def normalize_groups_backward(
    grad: Node, x: Node, centre: Node, inverse_deviation: Node, weight: Node | None
) -> tuple[Node, Node, Node]:
    """The gradients of the input, the weight and the bias."""
    space, scale = tuple(range(2, x.rank)), _for_each_channel(inverse_deviation, x)
    standardized = standardize(x, _for_each_channel(centre, x), scale)
    sums = [total(terms, space) for terms in (grad * standardized, grad)]
    slope, offset = (
        _for_each_channel(_over_groups(affine(partial_sum, weight, None), centre.shape[1]) / count(x, space), x)
        for partial_sum in sums
    )
    grad_x = (affine(grad, weight, None) - offset - standardized * slope) * scale
    return grad_x, total(sums[0], (0,)), total(sums[1], (0,))
