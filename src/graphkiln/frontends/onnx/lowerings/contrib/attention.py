"""`Attention`, `MultiHeadAttention`, `GroupQueryAttention` and `RotaryEmbedding`."""

import math
from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.indexing import checked
from graphkiln.frontends.onnx.lowerings.layers import attend, merge_heads, split_heads
from graphkiln.frontends.onnx.lowerings.matmul import product_of
from graphkiln.frontends.onnx.lowerings.movement import concatenate, pieces
from graphkiln.frontends.onnx.lowerings.registry import extends, flat, padded, plus, scalar
from graphkiln.frontends.onnx.lowerings.sequences import stacked
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import activations, attention, indexing
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Shape, Size, hint_of, maximum

_MASKED = -10000.0


def _unpadded(context: Context, mask: Node, scores: Shape) -> Node:
    """A vector holds each row's end, and then perhaps each row's start. Any other mask has a flag for each key."""
    batch, _, queries, keys = scores
    require(mask.rank < 4, "a mask of four axes is not supported")
    if mask.rank > 1:
        flags = context.broadcast_to(mask, (batch, queries, keys) if mask.rank == 3 else (batch, keys)) > 0
        return ops.reshape(flags, (batch, 1, queries if mask.rank == 3 else 1, keys))
    problem = "its mask must hold one or two numbers for each row of the batch"
    context.require(mask.shape[0] - batch, problem)
    bounds = ops.pad(ops.cast(mask, DType.I64), [0], [context.at_least(0, 2 * batch - mask.shape[0], problem)])
    end, start = (indexing.along(ops.narrow(bounds, 0, first, batch), 0, 4) for first in (0, batch))
    key = ops.iota((batch, 1, 1, keys), 3)
    return (key < end) & (key >= start)


def _padded_attention(
    context: Context,
    heads: Sequence[Node],
    past: Sequence[Node],
    mask: Node | None,
    bias: Node | None,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> list[Node]:
    """The output, and the keys and values with their past."""
    query, key, value = heads
    if past:
        key, value = (concatenate(context, old, new, axis=2) for old, new in zip(past, (key, value), strict=True))
    scores = (*query.shape[:3], key.shape[2])
    terms = [context.broadcast_to(bias, scores)] if bias else []
    if mask:
        terms.append(ops.select(_unpadded(context, mask, scores), ops.constant(0, query.dtype), mask_filter_value))
    if unidirectional:
        latest = ops.iota(scores[2:], 0) + ops.size_value(past[0].shape[2] if past else 0)
        is_seen = (ops.iota(scores[2:], 1) <= latest) | ops.size_value(scores[2]).equals(1)
        terms.append(ops.select(is_seen, ops.constant(0, query.dtype), -math.inf))
    total = sum(terms[1:], terms[0]) if terms else None
    return [merge_heads(attend(context, query, key, value, total, scale or None)[0]), key, value]


def projected_attention(
    context: Context,
    projected: Node,
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **settings: Any,
) -> list[Node]:
    """`projected` holds the queries, keys and values side by side, and `past` stacks the keys and values."""
    require(not past_present_share_buffer and not do_rotary, "a shared buffer and do_rotary are not supported")
    parts = pieces(context, projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    earlier = [ops.reshape(half, half.shape[1:]) for half in pieces(context, past, 0, [1, 1])] if past else []
    heads = [split_heads(context, part, num_heads) for part in parts]
    output, *present = _padded_attention(context, heads, earlier, mask, bias, **settings)
    return [output, *([stacked(context, present, 0)] if any(context.outputs[1:]) else [])]


@extends("Attention", widens=True)
def _attention(
    context: Context,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
    **attributes: Any,
) -> list[Node]:
    projected = plus(context, product_of(context, x, weights), bias)
    return projected_attention(context, projected, mask, past, attention_bias, **attributes)


@extends("MultiHeadAttention", widens=True)
def _multi_head_attention(context: Context, *inputs: Any, num_heads: int, **settings: Any) -> list[Node]:
    """Keys and values of four axes are already split into heads, and have their bias."""
    query, key, value, bias, mask, attention_bias, *past = padded(inputs, 8)
    require(bool(key and value) and not any(inputs[8:]), "packed inputs and a shared buffer are not supported")
    widths = [query.shape[2], query.shape[2], value.shape[2] if value.rank == 3 else value.shape[1] * value.shape[3]]
    biases = pieces(context, bias, 0, widths) if bias else [None] * 3
    heads = [
        x if x.rank == 4 else split_heads(context, plus(context, x, own), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    ]
    return _padded_attention(context, heads, past if any(past) else [], mask, attention_bias, **settings)


def _rotated(context: Context, x: Node, positions: Node, tables: Sequence[Node], interleaved: int) -> Node:
    """Rotates pairs among each head's first features, by the cosines and sines of `[batch, length]` positions."""
    pairs, positions = tables[0].shape[1], checked(context, positions, tables[0].shape[0], wraps=False)
    rest = context.at_least(0, x.shape[3] - 2 * pairs, "its tables are wider than a head")
    shape, axis = with_axis(x.shape, 3, *((pairs, 2) if interleaved else (2, pairs))), 4 if interleaved else 3
    cos, sin = (
        ops.reshape(indexing.take(table, positions, 0), with_axis(with_axis(shape, 1, 1), axis, 1)) for table in tables
    )
    paired = ops.reshape(ops.narrow(x, 3, 0, 2 * pairs), shape)
    signed = ops.select(ops.iota(with_axis([1] * 5, axis, 2), axis).equals(0), -sin, sin)
    turned = ops.reshape(paired * cos + ops.narrow(paired, axis, 1, 2, -1) * signed, with_axis(x.shape, 3, 2 * pairs))
    return turned if rest == 0 else ops.concat([turned, ops.narrow(x, 3, 2 * pairs, rest)], 3)


@extends("RotaryEmbedding", widens=True)
def _rotary_embedding(
    context: Context,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Node:
    """A lone position is that of the first token."""
    require(scale == 1 and not is_packed_batching, "a scale and packed batches are not supported")
    tables = [ops.narrow(table, 1, 0, rotary_embedding_dim // 2 or table.shape[1]) for table in (cos, sin)]
    heads = x if x.rank == 4 else split_heads(context, x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    tokens = heads.shape[0], heads.shape[2]
    positions = context.fit(positions, tokens) if positions.rank == 2 else scalar(positions) + ops.iota(tokens, 1)
    result = _rotated(context, heads, positions, tables, interleaved)
    return result if x.rank == 4 else merge_heads(result)


def _appended(context: Context, past: Node | None, new: Node, starts: Node, length: Size) -> Node:
    """A cache of this length: each row of the batch has its past up to its start, then the new tokens, then zeros."""
    shape = with_axis(new.shape, 2, length)
    offsets = ops.iota((shape[0], 1, length, 1), 2) - starts
    latest = ops.select(offsets < ops.size_value(new.shape[2]), ops.gather(new, [0, 1, offsets, 3], shape), 0)
    if not past:
        return latest
    past = context.fit(past, with_axis(shape, 2, past.shape[2]))
    return ops.select(offsets < 0, ops.place(ops.constant(0, new.dtype, shape), past, [0] * 4), latest)


def _capped_attention(query: Node, key: Node, value: Node, mask: Node, scale: float, cap: float) -> tuple[Node, ...]:
    """As the library's attention, with `cap * tanh(scores / cap)` for scores."""
    key, value = (attention.for_each_head(x, query.shape[1]) for x in (key, value))
    scores = cap * ops.elementwise("tanh", ops.contract("bhqd,bhkd->bhqk", query, key) * (scale / cap))
    scores = scores + mask if mask.dtype.is_float else ops.select(mask, scores, -math.inf)
    shift = activations.softmax_shift(scores, 3)
    factor = activations.softmax_scale(weights := ops.elementwise("exp", scores - shift), 3)
    return ops.contract("bhqk,bhkd->bhqd", weights * factor, value), shift, factor


@extends("GroupQueryAttention", widens=True)
def _group_query_attention(
    context: Context,
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    **others: Any,
) -> list[Node]:
    """Each row of the batch has its own length. A first prompt is padded on the right."""
    query, key, value, *past, last, total, cos, sin, position_ids, bias, sink = padded(inputs, 12)
    changed = [name for name, setting in others.items() if setting not in (0, "NONE") and "epsilon" not in name]
    require(not changed and not any(inputs[12:]), f"{next(iter(changed), 'an input after head_sink')} is not supported")
    counts = num_heads, kv_num_heads, kv_num_heads
    if key:
        query, key, value = (split_heads(context, x, n) for x, n in zip((query, key, value), counts, strict=True))
    else:
        query, key, value = pieces(context, split_heads(context, query, sum(counts)), 1, counts)
    batch, _, length, features = query.shape
    key, value = (context.fit(x, with_axis(query.shape, 1, kv_num_heads)) for x in (key, value))
    (longest,), earlier = context.sizes(total, "its total length"), past[0].shape[2] if past[0] else 0
    room = maximum(longest, earlier)
    ends = indexing.along(ops.cast(context.fit(flat(last), [batch]), DType.I64), 0, 4) + 1
    starts = ops.elementwise("max", ends - ops.size_value(length), 0)
    context.require(room - length, "its total length is below that of the queries")
    fits = (ends > 0) & (ends <= ops.size_value(room)) & (starts <= ops.size_value(earlier))
    context.check(fits, ValueError, "seqlens_k does not fit the past and the total length")
    places = starts + ops.iota((batch, 1, length, 1), 2)
    if do_rotary:
        positions = ops.reshape(places, (batch, length))
        if position_ids:  # A first prompt counts on from the first one.
            counted = scalar(ops.narrow(flat(position_ids), 0, 0, 1)) + ops.iota(positions.shape, 1)
            is_first = ops.size_value(longest - length).equals(0)
            positions = ops.select(is_first, counted, context.broadcast_to(position_ids, positions.shape))
        query, key = (_rotated(context, x, positions, (cos, sin), rotary_interleaved) for x in (query, key))
    key, value = (_appended(context, old, new, starts, room) for old, new in zip(past, (key, value), strict=True))
    seen = ops.iota((batch, 1, length, room), 3)
    mask = (seen < ends) & (seen <= places) if causal else seen < ends
    if local_window_size > 0:
        mask &= seen > places - local_window_size
    if bias:
        bias = context.broadcast_to(bias, (batch, num_heads, length, bias.shape[3]))
        mask = ops.select(mask, ops.pad(bias, [0] * 4, [0, 0, 0, room - bias.shape[3]]), -math.inf)
    if softcap:
        require(bool(scale) or isinstance(features, int), "softcap needs a fixed head size")
        output, shift, factor = _capped_attention(query, key, value, mask, scale or hint_of(features) ** -0.5, softcap)
    else:
        output, shift, factor = attend(context, query, key, value, mask, scale or None)
    if sink or smooth_softmax == 1:  # One more term in the softmax's denominator.
        logit = indexing.along(context.fit(sink, [num_heads]), 1, 4) if sink else 0
        output /= 1 + ops.elementwise("exp", logit - shift) * factor
    return [merge_heads(output), key, value]
