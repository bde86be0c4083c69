"""Connectionist temporal classification (CTC) loss and its gradient, by the forward-backward algorithm.

A target of `n` labels has `2n + 1` states: its labels, with a blank before, between and after them.
"""

import functools
import math

from graphkiln.ir import Builder, Node, ops
from graphkiln.ir.library.indexing import along

_exp, _log, _max = (functools.partial(ops.elementwise, name) for name in ("exp", "log", "max"))


def _or_zero(peak: Node) -> Node:
    return ops.select(peak.equals(-math.inf), 0, peak)


def _log_add_exp(first: Node, *others: Node) -> Node:
    peak = _or_zero(functools.reduce(_max, others, first))
    return _log(sum((_exp(term - peak) for term in others), _exp(first - peak))) + peak


def _shifted(x: Node, by: int, fill: float) -> Node:
    """Toward later states."""
    return ops.pad(x, [0, by], [0, -by], fill)


def loss_and_gradient(
    builder: Builder, log_probabilities: Node, targets: Node, frame_counts: Node, label_counts: Node, blank: int
) -> tuple[Node, Node]:
    """Takes `[time, batch, classes]`, padded targets `[batch, labels]` and two int64 vectors. Gives a loss for each.

    As in PyTorch, the gradient is that for the logits before a log-softmax, which that op's own gradient keeps.
    """
    (time, batch, classes), dtype = log_probabilities.shape, log_probabilities.dtype
    shape = batch, 2 * targets.shape[1] + 1
    state, last = ops.iota(shape, 1), 2 * along(label_counts, 0, 2)
    is_label = (state & 1).equals(1) & (state < last)
    labels = ops.select(is_label, ops.gather(targets, [0, state / 2], shape), blank)
    may_skip_to = labels.differs(_shifted(labels, 2, blank))
    scores = ops.gather(log_probabilities, [0, 1, along(labels, 1, 3)], (time, *shape))
    scores = ops.select(along(state <= last, 1, 3), scores, -math.inf)
    is_live = ops.iota((time, batch, 1)) < along(frame_counts, 1, 3)

    def certain(is_reached: Node) -> Node:
        return ops.select(is_reached, ops.constant(0, dtype), -math.inf)

    def forward(alpha: Node, score: Node, live: Node) -> tuple[list[Node], list[Node]]:
        skipped = ops.select(may_skip_to, _shifted(alpha, 2, -math.inf), -math.inf)
        alpha = ops.select(live, _log_add_exp(alpha, _shifted(alpha, 1, -math.inf), skipped) + score, alpha)
        return [alpha], [alpha]

    def backward(rest: Node, score: Node, live: Node) -> tuple[list[Node], list[Node]]:
        """`rest` is the likelihood of the later frames, from each state."""
        beta = rest + score
        skipped = _shifted(ops.select(may_skip_to, beta, -math.inf), -2, -math.inf)
        return [ops.select(live, _log_add_exp(beta, _shifted(beta, -1, -math.inf), skipped), rest)], [rest]

    (final,), (alphas,) = builder.scan(forward, [certain(state.equals(0))], [scores, is_live])
    ending = certain(state.equals(last) | state.equals(last - 1))
    _, (rests,) = builder.scan(backward, [ending], [scores, is_live], reverse=True)
    peak = _or_zero(ops.reduce("max", final + ending, [1], keep_axes=True))
    likelihood = _log(ops.reduce("add", _exp(final + ending - peak), [1], keep_axes=True)) + peak

    visits = ops.transpose(ops.reshape(_exp(alphas + rests - along(likelihood, 1, 3)), (time, labels.numel)), [1, 0])
    cells = ops.reshape(ops.iota(shape, 0) * ops.size_value(classes) + labels, [labels.numel])
    by_class = ops.transpose(ops.scatter_reduce("add", visits, cells, batch * classes), [1, 0])
    gradient = _exp(log_probabilities) - ops.reshape(by_class, log_probabilities.shape)
    is_undefined = along(likelihood, 1, 3).equals(-math.inf) | log_probabilities.equals(-math.inf)
    return -ops.reshape(likelihood, [batch]), ops.select(is_live, ops.select(is_undefined, math.nan, gradient), 0)
