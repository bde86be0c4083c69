"""Optimizer updates and gradient clipping.

An update takes the weight, its gradient, its state and the hyperparameters, and gives the new weight and then
the new state. Hyperparameters are float64 scalars, and arithmetic among them stays in float64. State or a
hyperparameter that is switched off is None, and has no result.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.ir import DType, Node, ops


def _wide(x: Node) -> Node:
    return ops.cast(x, x.dtype.widened)


def _times(scalar: Node, x: Node) -> Node:
    return ops.cast(scalar, x.dtype) * x


def _sqrt(x: Node) -> Node:
    return ops.elementwise("sqrt", x)


def _flushed(moment: Node) -> Node:
    """The moments of an idle weight decay into subnormals, on which a CPU is many times slower."""
    smallest_normal = float(np.finfo(moment.dtype.numpy).tiny)
    return ops.select(ops.elementwise("abs", moment) < smallest_normal, 0, moment)


def _moving_average(average: Node, sample: Node, decay: Node) -> Node:
    return _flushed(_times(decay, _wide(average)) + _times(1 - decay, sample))


def _descent_gradient(weight: Node, gradient: Node, maximize: bool, decay: Node | None) -> Node:
    gradient = -_wide(gradient) if maximize else _wide(gradient)
    return gradient + _times(decay, _wide(weight)) if decay else gradient


def _total(term: Callable[[Node], Node], tensors: Sequence[Node]) -> Node:
    sums = (ops.reduce("add", term(x), range(x.rank)) for x in map(_wide, tensors))
    return functools.reduce(operator.add, (ops.cast(total, DType.F64) for total in sums))


def squared_norm(tensors: Sequence[Node]) -> Node:
    """Of all their elements together, in float64."""
    return _total(lambda x: x * x, tensors)


def nonfinite_count(tensors: Sequence[Node]) -> Node:
    """In float64. The norm cannot stand in for it, since finite elements may overflow there."""
    return _total(lambda x: ops.cast(~(ops.elementwise("abs", x) < np.inf), x.dtype), tensors)


def _stored(*changes: tuple[Node | None, Node | None]) -> tuple[Node, ...]:
    """The new value of each (old, new) pair that is switched on, in the old one's dtype."""
    return tuple(ops.cast(new, old.dtype) for old, new in changes if old and new)


def _bias_correction(beta: Node, count: Node) -> Node:
    return 1 - ops.elementwise("pow", beta, ops.cast(count, DType.F64))


def _adam_direction(mean: Node, square: Node, count: Node, beta2: Node, eps: Node) -> Node:
    """Still lacks the mean's bias correction, which is cheaper as part of a scalar factor."""
    deviation = _times(1 / _sqrt(_bias_correction(beta2, count)), _sqrt(square))
    return mean / (deviation + ops.cast(eps, mean.dtype))


@ops.composite
def sgd(
    weight: Node,
    gradient: Node,
    velocity: Node | None,
    rate: Node,
    momentum: Node,
    dampening: Node,
    decay: Node | None,
    is_first: Node | None,
    *,
    nesterov: bool,
    maximize: bool,
) -> tuple[Node, ...]:
    """The velocity starts as zeros, and `is_first` is then 1: the first gradient is not dampened."""
    direction = gradient = _descent_gradient(weight, gradient, maximize, decay)
    new_velocity = None
    if velocity and is_first:
        share = ops.select(is_first > 0, 1, 1 - dampening)
        new_velocity = _flushed(_times(momentum, _wide(velocity)) + _times(share, gradient))
        direction = gradient + _times(momentum, new_velocity) if nesterov else new_velocity
    return _stored((weight, _wide(weight) - _times(rate, direction)), (velocity, new_velocity))


@ops.composite
def adam(
    weight: Node,
    gradient: Node,
    count: Node,
    mean: Node,
    square: Node,
    largest_square: Node | None,
    rate: Node,
    beta1: Node,
    beta2: Node,
    eps: Node,
    decay: Node | None,
    *,
    decoupled: bool,
    maximize: bool,
) -> tuple[Node, ...]:
    """AdamW when `decoupled`, and AMSGrad when there is a `largest_square`."""
    gradient = _descent_gradient(weight, gradient, maximize, None if decoupled else decay)
    decayed = _times(1 - rate * decay, _wide(weight)) if decay and decoupled else _wide(weight)
    new_count = count + 1
    new_mean = _moving_average(mean, gradient, beta1)
    new_square = _moving_average(square, gradient * gradient, beta2)
    divisor = ops.elementwise("max", _wide(largest_square), new_square) if largest_square else new_square
    direction = _adam_direction(new_mean, divisor, new_count, beta2, eps)
    return _stored(
        (weight, decayed - _times(rate / _bias_correction(beta1, new_count), direction)),
        (count, new_count),
        (mean, new_mean),
        (square, new_square),
        (largest_square, divisor),
    )


def lamb(
    weight: Node,
    gradient: Node,
    count: Node,
    mean: Node,
    square: Node,
    rate: Node,
    beta1: Node,
    beta2: Node,
    eps: Node,
    decay: Node | None,
    *,
    maximize: bool,
    total: Callable[[Node], Node] = lambda squares: squares,
) -> tuple[Node, ...]:
    """AdamW's direction, rescaled to the weight's norm unless either norm is zero.

    Where this is only a part of a weight, `total` makes a sum over the part one over the whole.
    """
    gradient = _descent_gradient(weight, gradient, maximize, None)
    new_count = count + 1
    new_mean = _moving_average(mean, gradient, beta1)
    new_square = _moving_average(square, gradient * gradient, beta2)
    direction = _adam_direction(new_mean, new_square, new_count, beta2, eps)
    direction = _times(1 / _bias_correction(beta1, new_count), direction)
    if decay:
        direction += _times(decay, _wide(weight))
    weight_norm, direction_norm = (_sqrt(total(squared_norm([tensor]))) for tensor in (weight, direction))
    trust = ops.select((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1)
    return _stored(
        (weight, _wide(weight) - _times(rate * trust, direction)),
        (count, new_count),
        (mean, new_mean),
        (square, new_square),
    )


@ops.composite
def rmsprop(
    weight: Node,
    gradient: Node,
    count: Node,
    square: Node,
    velocity: Node | None,
    mean: Node | None,
    rate: Node,
    alpha: Node,
    eps: Node,
    momentum: Node,
    decay: Node | None,
    *,
    maximize: bool,
) -> tuple[Node, ...]:
    """Centred when there is a `mean`."""
    gradient = _descent_gradient(weight, gradient, maximize, decay)
    new_square = _moving_average(square, gradient * gradient, alpha)
    new_mean = _moving_average(mean, gradient, alpha) if mean else None
    variance = new_square - new_mean * new_mean if new_mean else new_square
    direction = gradient / (_sqrt(variance) + ops.cast(eps, gradient.dtype))
    if velocity:
        direction = _flushed(_times(momentum, _wide(velocity)) + direction)
    return _stored(
        (weight, _wide(weight) - _times(rate, direction)),
        (count, count + 1),
        (square, new_square),
        (velocity, direction),
        (mean, new_mean),
    )


@ops.composite
def adagrad(
    weight: Node,
    gradient: Node,
    count: Node,
    total: Node,
    rate: Node,
    rate_decay: Node,
    eps: Node,
    decay: Node | None,
    *,
    maximize: bool,
) -> tuple[Node, ...]:
    gradient = _descent_gradient(weight, gradient, maximize, decay)
    new_total = _wide(total) + gradient * gradient
    direction = gradient / (_sqrt(new_total) + ops.cast(eps, gradient.dtype))
    current_rate = rate / (1 + ops.cast(count, DType.F64) * rate_decay)
    return _stored((weight, _wide(weight) - _times(current_rate, direction)), (count, count + 1), (total, new_total))


def scaled(gradient: Node, factor: Node) -> Node:
    return _times(factor, _wide(gradient))


def clipping_factor(norm: Node, limit: Node) -> Node:
    """What brings gradients with this joint norm to at most `limit`."""
    return ops.elementwise("min", limit / (norm + 1e-6), 1)


def clipped_by_value(gradient: Node, limit: Node) -> Node:
    limit = ops.cast(limit, gradient.dtype)
    return ops.elementwise("min", ops.elementwise("max", gradient, -limit), limit)
