"""Scaled dot-product attention on (batch, heads, length, features), and its gradient.

Forward keeps two statistics for each row, and backward recomputes the probabilities from them. Their log-sum-exp
alone would not do: beside a mask of -3e38, the logarithm of the sum rounds away.
"""

import math
from typing import NamedTuple

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.activations import softmax_scale, softmax_shift
from graphkiln.ir.library.sampling import dropout
from graphkiln.ir.symbolic import Shape, Size, hint_of, minimum

_SCORES_IN_CACHE = 1 << 17
MOST_SCORES = 2 * _SCORES_IN_CACHE  # of one head, in one block
_MOST_BLOCKS = 16
_SHORTEST_BLOCK = 64
_MOST_WIDTHS = 4


class Options(NamedTuple):
    causal: bool = False
    dropout_rate: float = 0
    stream: int = 0
    mask_is_causal: bool = False  # The mask hides later keys, whatever else it hides.


class _Block(NamedTuple):
    """A block of queries, and the number of keys that they can attend to."""

    start: Size
    length: Size
    keys: Size

    def queries_of(self, x: Node) -> Node:
        return ops.narrow(x, 2, self.start, self.length)

    def keys_of(self, x: Node, heads: Size) -> Node:
        return for_each_head(ops.narrow(x, 2, 0, self.keys), heads)

    def scores_of(self, x: Node) -> Node:
        return ops.narrow(self.queries_of(x), 3, 0, self.keys)


def _blocks(queries: Size, keys: Size, options: Options) -> list[_Block]:
    """Blocks keep one head's scores in cache, and let causal attention skip keys.

    Where a few blocks are not enough, or the lengths vary, `passes/chunking/chunks.py` loops over the queries of each.
    """
    scores = queries * keys
    is_short = isinstance(scores, int) and scores <= _MOST_BLOCKS * MOST_SCORES
    count = min(hint_of(scores) // _SCORES_IN_CACHE, _MOST_BLOCKS) if is_short else 1
    # Each distinct width costs its own kernels, so causal blocks are no finer than this.
    widths = min(hint_of(queries) // _SHORTEST_BLOCK, _MOST_WIDTHS) if options.causal or options.mask_is_causal else 1
    widths = max(widths, 1) if isinstance(queries, int) else 1
    count = widths * max(count // widths, 1)
    edges = [queries * number // count for number in range(count + 1)]
    seen = [minimum(keys, queries * (number * widths // count + 1) // widths) for number in range(count)]
    return [_Block(edges[n], edges[n + 1] - edges[n], seen[n] if widths > 1 else keys) for n in range(count)]


def for_each_head(x: Node, heads: Size) -> Node:
    """Repeats keys or values for the query heads that share them."""
    if x.shape[1] == heads:
        return x
    group = heads // x.shape[1]
    return ops.remap(x, (x.shape[0], heads, *x.shape[2:]), lambda b, h, n, d: (b, h // group, n, d))


def _summed_over_groups(grad: Node, like: Node) -> Node:
    batch, heads, *rest = like.shape
    grad = ops.pad(grad, (0, 0, 0, 0), (0, 0, rest[0] - grad.shape[2], 0))  # Keys that no query sees.
    if grad.shape == like.shape:
        return grad
    return ops.reduce("add", ops.reshape(grad, (batch, heads, grad.shape[1] // heads, *rest)), [2])


def _score_shape(query: Node, key: Node) -> Shape:
    return *query.shape[:3], key.shape[2]


def _scores(query: Node, key: Node, mask: Node | None, scale: Node, causal: bool, block: _Block) -> Node:
    scores = ops.contract("bhqd,bhkd->bhqk", block.queries_of(query), block.keys_of(key, query.shape[1])) * scale
    if mask:
        mask = block.scores_of(mask)
        # Added rather than selected, so that a masked NaN shows as in PyTorch.
        scores += ops.select(mask, ops.constant(0, scores.dtype), -math.inf) if mask.dtype is DType.BOOL else mask
    if causal:
        queries, keys = (block.scores_of(ops.iota(_score_shape(query, key), axis)) for axis in (2, 3))
        scores = ops.select(keys <= queries, scores, -math.inf)
    return scores


def _dropout_factors(query: Node, key: Node, seed: Node | None, options: Options) -> Node:
    ones = ops.constant(1, query.dtype, _score_shape(query, key))
    return dropout(ones, seed, options.stream, options.dropout_rate) if seed else ones


def _accumulated(total: Node | None, part: Node) -> Node:
    return part + ops.pad(total, (0, 0, 0, 0), (0, 0, part.shape[2] - total.shape[2], 0)) if total else part


@ops.composite
def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: Node, seed: Node | None, options: Options
) -> tuple[Node, Node, Node]:
    """The output, then each row's `shift` and `factor`: a probability is `exp(score - shift) * factor`.

    A bool mask is true where attention is allowed. A row with nothing allowed gives zeros.
    """
    factors, results = _dropout_factors(query, key, seed, options), []
    for block in _blocks(query.shape[2], key.shape[2], options):
        scores = _scores(query, key, mask, scale, options.causal, block)
        shift = softmax_shift(scores, 3)
        weights = ops.elementwise("exp", scores - shift)
        factor = softmax_scale(weights, 3)
        kept = weights * factor * block.scores_of(factors)
        results.append((ops.contract("bhqk,bhkd->bhqd", kept, block.keys_of(value, query.shape[1])), shift, factor))
    output, shift, factor = (ops.concat(parts, 2) for parts in zip(*results, strict=True))
    return output, shift, factor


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
    heads, grad_queries, grad_key, grad_value = query.shape[1], [], None, None
    delta = ops.reduce("add", grad * output, [3], keep_axes=True)
    # Without the markers, CSE would keep forward's scores and random bits in memory until here.
    factors = _dropout_factors(query, key, seed and ops.recompute(seed, grad), options)
    for block in _blocks(query.shape[2], key.shape[2], options):
        scores = _scores(ops.recompute(query, grad), key, mask, scale, options.causal, block)
        probabilities = ops.elementwise("exp", scores - block.queries_of(shift))
        probabilities *= block.queries_of(factor) if factor.rank else factor
        kept, grads = block.scores_of(factors), block.queries_of(grad)
        grad_value = _accumulated(grad_value, ops.contract("bhqk,bhqd->bhkd", probabilities * kept, grads))
        grad_kept = ops.contract("bhqd,bhkd->bhqk", grads, block.keys_of(value, heads))
        grad_scores = probabilities * (grad_kept * kept - block.queries_of(delta)) * scale
        grad_queries.append(ops.contract("bhqk,bhkd->bhqd", grad_scores, block.keys_of(key, heads)))
        grad_key = _accumulated(grad_key, ops.contract("bhqk,bhqd->bhkd", grad_scores, block.queries_of(query)))
    assert grad_key and grad_value
    return ops.concat(grad_queries, 2), _summed_over_groups(grad_key, key), _summed_over_groups(grad_value, value)
