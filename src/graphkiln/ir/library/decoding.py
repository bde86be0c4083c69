"""Chooses each sequence's next token from `[batch, vocabulary]` logits, with the meanings that transformers gives."""

import math

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.activations import softmax
from graphkiln.ir.library.sampling import exponential
from graphkiln.ir.library.statistics import arg_extreme, total


def penalized(logits: Node, seen: Node, penalty: Node) -> Node:
    return ops.select(seen, ops.select(logits < 0, logits * penalty, logits / penalty), logits)


def _largest_only(logits: Node, weights: Node, enough: Node) -> Node:
    """Keeps the fewest of the largest logits whose weights sum to `enough`, and any that tie with the least of those.

    It finds that threshold one bit at a time, which is quicker than a sort.
    """
    bits, sign = ops.bitcast(logits + 0, DType.U32), 1 << 31  # Adding zero makes -0.0 tie with it.
    ranks = ops.select(bits < sign, bits | sign, ~bits)
    threshold = ops.constant(0, DType.U32, (logits.shape[0], 1))
    for bit in reversed(range(32)):
        trial = threshold | 1 << bit
        threshold = ops.select(total(ops.select(ranks >= trial, weights, 0), [1]) >= enough, trial, threshold)
    largest = ops.reduce("max", ranks, [1], keep_axes=True)
    return ops.select(ranks >= ops.elementwise("min", threshold, largest), logits, -math.inf)


def top_k(logits: Node, count: Node) -> Node:
    return _largest_only(logits, ops.constant(1, logits.dtype, logits.shape), count)


def top_p(logits: Node, mass: Node) -> Node:
    return _largest_only(logits, softmax(logits, 1), mass)


def min_p(logits: Node, share: Node) -> Node:
    relative = ops.elementwise("exp", logits - ops.reduce("max", logits, [1], keep_axes=True))
    return ops.select(relative < share, -math.inf, logits)


def greedy(logits: Node) -> Node:
    return ops.reshape(arg_extreme(logits, "max", 1)[1], logits.shape[:1])


def sampled(logits: Node, seed: Node) -> Node:
    """By the Gumbel-max trick."""
    return greedy(logits - ops.elementwise("log", exponential(seed, logits.shape, 0, logits.dtype)))
