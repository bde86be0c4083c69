"""Softmax, normalisation layers and losses."""

import functools
from collections.abc import Callable
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import (
    Context,
    at_least_1d,
    fit,
    is_static,
    lowers,
    wide,
)
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import activations, arithmetic, indexing, losses, statistics
from graphkiln.ir.library.normalization import (
    affine,
    normalize,
    normalize_backward,
    normalize_groups,
    normalize_groups_backward,
    standardize,
)
from graphkiln.ir.symbolic import Shape

_NO_REDUCTION, _MEAN = 0, 1


def _along_dim(function: Callable[..., Node], context: Context, *args: Any) -> Any:
    if not context.dtype.is_float:  # Eager refuses it, unless it is empty.
        return NotImplemented
    tensors = [at_least_1d(context.operand(arg, context.dtype.widened)) for arg in args if isinstance(arg, Node)]
    return ops.reshape(function(*tensors, args[len(tensors)] % tensors[0].rank), context.shape)


for _name, _function in (
    ("_softmax", activations.softmax),
    ("_safe_softmax", activations.safe_softmax),
    ("_log_softmax", activations.log_softmax),
    ("_softmax_backward_data", activations.softmax_backward),
    ("_log_softmax_backward_data", activations.log_softmax_backward),
):
    lowers(_name)(functools.partial(_along_dim, _function))


def _shaped(shape: Shape, *tensors: Node | None) -> list[Any]:
    return [tensor and ops.reshape(wide(tensor), shape) for tensor in tensors]


def _as_results(context: Context, *values: Node | None) -> list[Node | None]:
    return [
        ops.reshape(value, result.shape) if value and result and 0 not in result.shape else None
        for value, result in zip(values, context.results, strict=False)
    ]


def _affine_gradients(grad: Node, standardized: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    return statistics.total(grad * standardized, axes), statistics.total(grad, axes)


@lowers("native_layer_norm")
def _layer_norm(context: Context, x: Node, shape: Shape, weight: Any, bias: Any, epsilon: float) -> Any:
    first = x.rank - len(shape)
    standardized, mean, inverse_deviation, _ = normalize(wide(x), tuple(range(first, x.rank)), epsilon)
    result = affine(standardized, *_shaped(x.shape[first:], weight, bias))
    if weight and not bias:
        result += 0  # Eager adds a bias of +0.0, which decides the sign where a weight is zero.
    return _as_results(context, result, mean, inverse_deviation)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    context: Context, grad: Node, x: Node, shape: Shape, mean: Node, inverse: Node, weight: Any, *_: Any
) -> Any:
    first, axes = x.rank - len(shape), tuple(range(x.rank))
    (grad, x), (weight,) = _shaped(x.shape, grad, x), _shaped(x.shape[first:], weight)
    mean, inverse = _shaped((*x.shape[:first], *[1] * len(shape)), mean, inverse)
    standardized = standardize(x, mean, inverse)
    grad_x = normalize_backward(affine(grad, weight, None), standardized, inverse, axes[first:])
    return _as_results(context, grad_x, *_affine_gradients(grad, standardized, axes[:first]))


@lowers("native_group_norm")
def _group_norm(context: Context, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    standardized, mean, inverse_deviation = normalize_groups(wide(x), *rest[3:5])
    return _as_results(context, affine(standardized, *_per_channel(x, weight, bias)), mean, inverse_deviation)


@lowers("native_group_norm_backward")
def _group_norm_backward(context: Context, grad: Node, x: Node, mean: Node, inverse: Node, weight: Any, *_: Any) -> Any:
    (grad, x), (weight,) = _shaped(x.shape, grad, x), _per_channel(x, weight)
    return _as_results(context, *normalize_groups_backward(grad, x, wide(mean), wide(inverse), weight))


def _per_channel(x: Node, *vectors: Node | None) -> list[Any]:
    """Empty ones, which stand for statistics that were not taken, become None."""
    shape = (1, x.shape[1], *[1] * (x.rank - 2))
    return _shaped(shape, *(None if vector and vector.shape == (0,) else vector for vector in vectors))


def _batch_axes(x: Node) -> tuple[int, ...]:
    return (0, *range(2, x.rank))


def _batch_norm(x: Node, vectors: list[Any], training: bool, momentum: float, epsilon: float) -> list[Any]:
    """The output, the batch's mean and inverse deviation, and the new running mean and variance."""
    x, axes = wide(x), _batch_axes(x)
    weight, bias, running_mean, running_variance = _per_channel(x, *vectors)
    if not training:
        mean, inverse_deviation = running_mean, arithmetic.rsqrt(running_variance + epsilon)
        standardized = standardize(x, mean, inverse_deviation)
    else:
        standardized, mean, inverse_deviation, variance = normalize(x, axes, epsilon)
        count = statistics.count(x, axes)
        running_mean, running_variance = (
            old and momentum * new + (1 - momentum) * old
            for old, new in ((running_mean, mean), (running_variance, variance * (count / (count - 1))))
        )
    return [affine(standardized, weight, bias), mean, inverse_deviation, running_mean, running_variance]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm_functional(context: Context, x: Node, *rest: Any) -> Any:
    return _as_results(context, *_batch_norm(x, list(rest[:4]), *rest[4:]))


@lowers("native_batch_norm _native_batch_norm_legit.default")
def _batch_norm_in_place(context: Context, x: Node, *rest: Any) -> Any:
    values = _batch_norm(x, list(rest[:4]), *rest[4:])
    for position in (3, 4) if rest[4] else ():
        if values[position]:
            context.writes[position] = ops.reshape(values[position], [x.shape[1]])
    return _as_results(context, *values)


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(context: Context, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    return _batch_norm_functional(context, x, weight, bias, None, None, *rest)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_frozen(context: Context, x: Node, *rest: Any) -> Any:
    return _batch_norm_functional(context, x, *rest[:4], False, *rest[4:])


@lowers("native_batch_norm_backward")
def _batch_norm_backward(context: Context, grad: Node, x: Node, *rest: Any) -> Any:
    (grad, x), axes, training, epsilon = _shaped(x.shape, grad, x), _batch_axes(x), rest[5], rest[6]
    weight, running_mean, running_variance, mean, inverse_deviation = _per_channel(x, *rest[:5])
    if not training:
        mean, inverse_deviation = running_mean, arithmetic.rsqrt(running_variance + epsilon)
    standardized, scale = standardize(x, mean, inverse_deviation), affine(inverse_deviation, weight, None)
    # The weight is constant along the reduced axes, so both uses of the sums are the same two reductions.
    grad_x = normalize_backward(grad, standardized, scale, axes) if training else grad * scale
    return _as_results(context, grad_x, *_affine_gradients(grad, standardized, axes))


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(context: Context, grad: Node, v: Node, g: Node, norms: Node, dim: int) -> Any:
    axes = [axis for axis in range(v.rank) if axis != dim % v.rank]
    grad, v = _shaped(v.shape, grad, v)
    along = statistics.total(grad * v, axes)
    g, norms = _shaped(along.shape, g, norms)
    return _as_results(context, g / norms * (grad - v * (along / norms / norms)), along / norms)


@lowers("binary_cross_entropy.default")
def _binary_cross_entropy(context: Context, x: Node, target: Node, weight: Node | None, reduction: int) -> Any:
    if x.dtype is not target.dtype or x.numel != target.numel or not x.dtype.is_float:
        return NotImplemented
    x, target = _shaped(x.shape, x, target)
    for name, operand in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        context.effects.check((operand >= 0) & (operand <= 1), RuntimeError, message)
    hit, miss = (ops.elementwise("max", log, -100) for log in (ops.elementwise("log", x), ops.elementwise("log1p", -x)))
    loss = (target - 1) * miss - target * hit
    loss = loss * fit(ops.cast(weight, x.dtype), x.shape) if weight else loss
    if reduction != _NO_REDUCTION:
        loss = (statistics.mean if reduction == _MEAN else statistics.total)(loss, range(x.rank))
    return ops.reshape(loss, context.shape)


@lowers("smooth_l1_loss_backward.default")
def _smooth_l1_backward(context: Context, grad: Node, x: Node, target: Node, reduction: int, beta: Any) -> Node:
    """PyTorch's decomposition would hide a NaN."""
    error, beta = context.operand(x) - context.operand(target), context.coefficient(beta)
    slope = ops.select(ops.elementwise("abs", error) >= beta, arithmetic.sign(error), error / beta)
    count = arithmetic.size_as(x.numel if reduction == _MEAN else 1, slope.dtype)
    return slope * context.operand(grad) / count


@lowers("soft_margin_loss_backward.default")
def _soft_margin_backward(context: Context, grad: Node, x: Node, target: Node, reduction: int) -> Node:
    """PyTorch's decomposition takes 1 from a sigmoid, which cancels."""
    x, target = context.operand(x), context.operand(target)
    count = arithmetic.size_as(x.numel if reduction == _MEAN else 1, x.dtype)
    return -target * activations.sigmoid(-target * x) * context.operand(grad) / count


def _labels_and_weights(x: Node, labels: Node, weight: Node | None, ignored: int) -> tuple[Shape, Node, Node]:
    """The scores' shape with a batch axis, and each label with its weight."""
    shape = x.shape if x.rank > 1 else (1, *x.shape)
    labels = ops.reshape(ops.cast(labels, DType.I64), (shape[0], *shape[2:]))
    class_weights = wide(weight) if weight else ops.constant(1, x.dtype.widened)
    return shape, labels, losses.label_weights(labels, class_weights, ignored)


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(context: Context, x: Node, labels: Node, weight: Any, reduction: int, ignored: int) -> Any:
    if not is_static(ignored):
        return NotImplemented
    shape, labels, weights = _labels_and_weights(x, labels, weight, ignored)
    valid = indexing.in_range(labels, shape[1]) | labels.equals(ignored)
    context.effects.check(valid, IndexError, "Target is out of bounds.")
    loss = losses.negative_log_likelihood(ops.reshape(wide(x), shape), labels, weights, ignored)
    total, total_weight = (ops.reduce("add", value, range(value.rank)) for value in (loss, weights))
    if reduction == _NO_REDUCTION:
        return ops.reshape(loss, context.shape), None if x.rank > 1 else total_weight
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    context: Context, grad: Node, x: Node, labels: Node, weight: Any, reduction: int, ignored: int, total: Node
) -> Any:
    if not is_static(ignored):
        return NotImplemented
    shape, labels, weights = _labels_and_weights(x, labels, weight, ignored)
    grad = fit(wide(grad) / wide(total) if reduction == _MEAN else wide(grad), labels.shape)
    return ops.reshape(losses.negative_log_likelihood_backward(grad, labels, weights, shape, ignored), x.shape)
