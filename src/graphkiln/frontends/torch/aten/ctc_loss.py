"""CTC loss as an op whose shapes do not depend on the lengths, as those of PyTorch's own do."""

from typing import Any

import torch

from graphkiln.frontends.torch.aten import custom_ops


def _fake(x: torch.Tensor, *_: Any) -> Any:
    return x.new_empty(x.shape[1]), x.new_empty(x.shape)


# It gives the losses, and their gradient.
_CTC_LOSS = custom_ops.define(
    "ctc_loss(Tensor x, Tensor targets, Tensor frame_counts, Tensor label_counts, int blank, bool zero_infinity)"
    " -> (Tensor, Tensor)",
    _fake,
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad: torch.Tensor | None, second: torch.Tensor | None) -> Any:
    if second is not None:
        raise RuntimeError("ctc_loss has no second derivative")
    return None if grad is None else ctx.saved_tensors[0] * grad.unsqueeze(1), *(None,) * 5


torch.library.register_autograd(_CTC_LOSS, _gradient, setup_context=_save)


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """Takes the place of `torch.nn.functional.ctc_loss`. An error here leaves the call to eager."""
    x = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    x = x.float() if torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64 else x
    lengths = [torch.as_tensor(given).reshape(-1).to(x.device) for given in (input_lengths, target_lengths)]
    is_valid = x.ndim == 3 and x.dtype in (torch.float32, torch.float64) and 0 <= blank < x.shape[2] and x.numel() > 0
    is_valid = is_valid and all(not counts.is_floating_point() and counts.shape[0] == x.shape[1] for counts in lengths)
    is_valid = is_valid and (targets.ndim == 1 or (targets.ndim == 2 and targets.shape[0] == x.shape[1]))
    if not is_valid or reduction not in ("none", "mean", "sum"):
        raise RuntimeError("ctc_loss is given arguments that it does not take")
    losses: torch.Tensor = _CTC_LOSS(x, targets.to(x.device), *lengths, blank, zero_infinity)[0]
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses.squeeze(0)
    return losses.sum() if reduction == "sum" else (losses / lengths[1].to(losses.dtype).clamp(min=1)).mean()
