"""CTC loss."""

import math

from graphkiln.frontends.torch.aten import ctc_loss  # noqa: F401
from graphkiln.frontends.torch.lowerings.registry import Context, fit, lowers
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import ctc
from graphkiln.ir.library.indexing import along, in_range
from graphkiln.ir.symbolic import minimum


@lowers("graphkiln.ctc_loss")
def _ctc_loss(
    context: Context, x: Node, targets: Node, frame_counts: Node, label_counts: Node, blank: int, zero_infinity: bool
) -> tuple[Node, Node]:
    def check(condition: Node, message: str) -> None:
        context.effects.check(condition, RuntimeError, f"ctc_loss expects {message}")

    (time, batch, classes), targets = x.shape, ops.cast(targets, DType.I64)
    frame_counts, label_counts = (fit(ops.cast(counts, DType.I64), (batch,)) for counts in (frame_counts, label_counts))
    check(in_range(frame_counts, time + 1), "input_lengths from 0 to the length of log_probs")
    check(in_range(label_counts, targets.shape[-1] + 1), "target_lengths from 0 to the length of targets")
    # A target that is longer than the input cannot be aligned, so none of its later labels matter.
    shape = batch, minimum(targets.shape[-1], time)
    places = ops.iota(shape, 1)
    if targets.rank == 1:
        total = ops.reduce("add", label_counts, [0])
        check(total.equals(ops.size_value(targets.numel)), "target_lengths that add up to the length of targets")
        starts = ops.scan("add", label_counts, 0) - label_counts
        targets = ops.gather(targets, [along(starts, 0, 2) + places], shape)
    else:
        targets = ops.gather(targets, [0, places], shape)
    check(in_range(targets, classes) | (places >= along(label_counts, 0, 2)), "targets below the number of classes")
    losses, gradient = ctc.loss_and_gradient(context.effects, x, targets, frame_counts, label_counts, blank)
    if not zero_infinity:
        return losses, gradient
    is_kept = losses.differs(math.inf)
    return ops.select(is_kept, losses, 0), ops.select(along(is_kept, 1, 3), gradient, 0)
