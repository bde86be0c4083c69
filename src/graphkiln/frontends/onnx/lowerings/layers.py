"""Softmax, normalisation layers and attention."""

import functools
from collections.abc import Callable
from typing import Any

from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.movement import concatenate, reshaped
from graphkiln.frontends.onnx.lowerings.registry import axis_in, lowers, wide
from graphkiln.frontends.onnx.reader import dtype_of
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import activations, arithmetic, attention, indexing, statistics
from graphkiln.ir.library.masks import hides_later_keys
from graphkiln.ir.library.normalization import affine, normalize, normalize_groups, standardize
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import Size, divides, product

_EPSILON = 1e-5


def _log_softmax(x: Node, axis: int) -> Node:
    shifted = x - ops.reduce("max", x, [axis], keep_axes=True)
    return shifted - patterns.log_of_exponentials(shifted, [axis])


def _hardmax(x: Node, axis: int) -> Node:
    return ops.cast(ops.iota(x.shape, axis).equals(statistics.arg_extreme(x, "max", axis)[1]), x.dtype)


def _along_axis(function: Callable[[Node, int], Node], context: Context, x: Node, axis: int | None = None) -> Any:
    """Before opset 13, the axis is the first of a run that reaches the last."""
    is_old = context.version < 13
    if x.dtype.is_half and function is activations.softmax and not is_old:
        return NotImplemented  # Its function says where to round.
    axis = axis_in(x.rank, (1 if is_old else -1) if axis is None else axis)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if is_old else x
    return ops.cast(ops.reshape(function(wide(rows), axis), x.shape), x.dtype)


for _name, _function in (
    ("Softmax", activations.softmax),
    ("LogSoftmax", _log_softmax),
    ("Hardmax", _hardmax),
):
    lowers(_name)(functools.partial(_along_axis, _function))


@lowers("LayerNormalization")
def layer_norm(
    context: Context,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> list[Node]:
    standardized, *moments, _ = normalize(wide(x), tuple(range(axis_in(x.rank, axis), x.rank)), epsilon)
    result = affine(standardized, *(vector and context.broadcast_to(wide(vector), x.shape) for vector in (scale, bias)))
    return [ops.cast(result, x.dtype), *(ops.cast(moment, dtype_of(stash_type)) for moment in moments)]


def per_channel(context: Context, x: Node, vector: Node) -> Node:
    return indexing.along(ops.cast(context.fit(vector, x.shape[1:2]), x.dtype), 1, x.rank)


@lowers("BatchNormalization", since=7, widens=True)
def _batch_norm(
    context: Context, x: Node, *vectors: Node, epsilon: float = _EPSILON, momentum: float = 0.9, **modes: int
) -> list[Node]:
    require(modes.pop("spatial", 1) == 1 and set(modes) <= {"training_mode"}, "only spatial normalisation is supported")
    shape, x = x.shape, x if x.rank > 1 else ops.reshape(x, (*x.shape, 1))
    scale, bias, mean, variance = (per_channel(context, x, vector) for vector in vectors)
    if not any(modes.values()):
        return [ops.reshape(affine(standardize(x, mean, arithmetic.rsqrt(variance + epsilon)), scale, bias), shape)]
    standardized, new_mean, _, new_variance = normalize(x, (0, *range(2, x.rank)), epsilon)
    running = (old * momentum + new * (1 - momentum) for old, new in ((mean, new_mean), (variance, new_variance)))
    return [ops.reshape(affine(standardized, scale, bias), shape), *(ops.reshape(n, x.shape[1:2]) for n in running)]


@lowers("InstanceNormalization", since=6, widens=True)
def _instance_norm(context: Context, x: Node, scale: Node, bias: Node, epsilon: float = _EPSILON) -> Node:
    """Before opset 21, exports write group norm as this op on a reshape, which would fix the layout."""
    whole, groups = without_reshapes(x), x.shape[1]
    is_regrouped = whole is not x and whole.rank > 2 and whole.shape[0] == x.shape[0]
    if not is_regrouped or not isinstance(groups, int) or not divides(groups, whole.shape[1]):
        standardized = normalize(x, tuple(range(2, x.rank)), epsilon)[0]
        return affine(standardized, per_channel(context, x, scale), per_channel(context, x, bias))
    size = whole.shape[1] // groups
    repeated = (ops.remap(context.fit(n, [groups]), whole.shape[1:2], lambda at: [at // size]) for n in (scale, bias))
    result = affine(normalize_groups(whole, groups, epsilon)[0], *(per_channel(context, whole, n) for n in repeated))
    return ops.reshape(result, x.shape)


@lowers("GroupNormalization", widens=True)
def _group_norm(
    context: Context, x: Node, scale: Node, bias: Node, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Any:
    if context.version < 21:
        return NotImplemented  # It scales each group, not each channel.
    context.require_equal(x.shape[1] % num_groups, 0, f"{x.shape[1]} channels do not form {num_groups} groups")
    standardized = normalize_groups(x, num_groups, epsilon)[0]
    return affine(standardized, per_channel(context, x, scale), per_channel(context, x, bias))


@lowers("LRN", widens=True)
def _local_response_norm(
    context: Context, x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Node:
    rest = [0] * (x.rank - 2)
    squares = ops.pad(x * x, (0, (size - 1) // 2, *rest), (0, size // 2, *rest))
    neighbours = ops.remap(squares, (size, *x.shape), lambda tap, n, channel, *at: (n, channel + tap, *at))
    return x / ops.elementwise("pow", bias + alpha / size * ops.reduce("add", neighbours, [0]), beta)


@lowers("Attention")
def _attention(
    context: Context,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    *past: Node | None,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    **others: Any,
) -> Any:
    """The common forms. ONNX's own function serves the rest."""
    plain = {"qk_matmul_output_mode": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1}
    is_plain = others.items() <= plain.items() and not any(past[2:]) and not any(context.outputs[3:])
    if not is_plain or query.dtype.is_half or value.dtype is not query.dtype or (is_causal and any(past)):
        return NotImplemented
    if is_packed := query.rank == 3:
        counts = q_num_heads, kv_num_heads, kv_num_heads
        query, key, value = map(functools.partial(split_heads, context), (query, key, value), counts)
    if past[:2] and past[0] and past[1]:
        key, value = concatenate(context, past[0], key, axis=2), concatenate(context, past[1], value, axis=2)
    if mask and context.version > 23:  # The keys past a short mask are hidden.
        missing = context.at_least(0, key.shape[2] - mask.shape[-1], "the mask is longer than the keys")
        mask = ops.pad(mask, [0] * mask.rank, [*[0] * (mask.rank - 1), missing], mask.dtype.lowest)
    output = attend(context, query, key, value, mask, scale, bool(is_causal))[0]
    return [merge_heads(output) if is_packed else output, key, value]


def attend(
    context: Context,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    scale: float | None,
    is_causal: bool = False,
) -> tuple[Node, Node, Node]:
    """The library's attention, with the shapes checked."""
    batch, heads, queries, features = query.shape
    key = context.fit(key, (batch, *key.shape[1:3], features))
    value = context.fit(value, (*key.shape[:3], value.shape[3]))
    context.require_equal(heads % key.shape[1], 0, "the query heads are no multiple of the key heads")
    if mask:
        mask = mask if mask.dtype is DType.BOOL else ops.cast(mask, query.dtype)
        mask = context.broadcast_to(mask, (batch, heads, queries, key.shape[2]))
    usual = arithmetic.rsqrt(arithmetic.size_as(features, query.dtype))
    factor = usual if scale is None else ops.constant(scale, query.dtype)
    options = attention.Options(is_causal, mask_is_causal=bool(mask and hides_later_keys(mask)))
    return attention.attention(query, key, value, mask, factor, None, options)


def split_heads(context: Context, x: Node, heads: Size) -> Node:
    return ops.transpose(reshaped(context, x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Node) -> Node:
    batch, heads, length, features = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * features))
