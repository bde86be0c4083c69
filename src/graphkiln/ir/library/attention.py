"""Scaled dot-product attention on (batch, heads, length, features), and its gradient.

Forward keeps two statistics for each row, and backward recomputes the probabilities from them. Their log-sum-exp
alone would not do: beside a mask of -3e38, the logarithm of the sum rounds away.
"""

import math
from typing import NamedTuple

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.activations import softmax_scale, softmax_shift
from graphkiln.ir.library.sampling import dropout
from graphkiln.ir.symbolic import Size


class Options(NamedTuple):
    causal: bool = False
    dropout_rate: float = 0
    stream: int = 0


def _for_each_head(x: Node, heads: Size) -> Node:
    """Repeats keys or values for the query heads that share them."""
    if x.shape[1] == heads:
        return x
    group = heads // x.shape[1]
    return ops.remap(x, (x.shape[0], heads, *x.shape[2:]), lambda b, h, n, d: (b, h // group, n, d))


def _summed_over_groups(grad: Node, like: Node) -> Node:
    if grad.shape == like.shape:
        return grad
    batch, heads, *rest = like.shape
    return ops.reduce("add", ops.reshape(grad, (batch, heads, grad.shape[1] // heads, *rest)), [2])


def _scores(query: Node, key: Node, mask: Node | None, scale: Node, causal: bool) -> Node:
    scores = ops.contract("bhqd,bhkd->bhqk", query, _for_each_head(key, query.shape[1])) * scale
    if mask and mask.dtype is DType.BOOL:  # Added rather than selected, so that a masked NaN shows as in PyTorch.
        mask = ops.select(mask, ops.constant(0, scores.dtype), -math.inf)
    if mask:
        scores = scores + mask
    if causal:
        scores = ops.select(ops.iota(scores.shape, 3) <= ops.iota(scores.shape, 2), scores, -math.inf)
    return scores


def _dropped(x: Node, seed: Node | None, options: Options) -> Node:
    return dropout(x, seed, options.stream, options.dropout_rate) if seed else x


@ops.composite
def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: Node, seed: Node | None, options: Options
) -> tuple[Node, Node, Node]:
    """The output, then each row's `shift` and `factor`: a probability is `exp(score - shift) * factor`.

    A bool mask is true where attention is allowed. A row with nothing allowed gives zeros.
    """
    scores = _scores(query, key, mask, scale, options.causal)
    shift = softmax_shift(scores, 3)
    weights = ops.elementwise("exp", scores - shift)
    factor = softmax_scale(weights, 3)
    kept = _dropped(weights * factor, seed, options)
    return ops.contract("bhqk,bhkd->bhqd", kept, _for_each_head(value, query.shape[1])), shift, factor


@ops.composite
def attention_backward(
    grad: Node,
    query: Node,
    key: Node,
    value: Node,
    output: Node,
    shift: Node,
    factor: Node,
    mask: Node | None,
    scale: Node,
    seed: Node | None,
    options: Options,
) -> tuple[Node, Node, Node]:
    """The gradients of the query, key and value."""
    heads = query.shape[1]
    scores = _scores(ops.recompute(query, grad), key, mask, scale, options.causal)
    probabilities = ops.elementwise("exp", scores - shift) * factor
    # Without the marker, CSE would keep forward's random bits in memory until here.
    seed = seed and ops.recompute(seed, grad)
    grad_value = ops.contract("bhqk,bhqd->bhkd", _dropped(probabilities, seed, options), grad)
    grad_kept = ops.contract("bhqd,bhkd->bhqk", grad, _for_each_head(value, heads))
    delta = ops.reduce("add", grad * output, [3], keep_axes=True)
    grad_scores = probabilities * (_dropped(grad_kept, seed, options) - delta) * scale
    grad_query = ops.contract("bhqk,bhkd->bhqd", grad_scores, _for_each_head(key, heads))
    grad_key = ops.contract("bhqk,bhqd->bhkd", grad_scores, query)
    return grad_query, _summed_over_groups(grad_key, key), _summed_over_groups(grad_value, value)
