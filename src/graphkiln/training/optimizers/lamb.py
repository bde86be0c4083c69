"""The LAMB optimizer, which PyTorch lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from graphkiln.compat.old_pickles import allow_weights_only
from graphkiln.compat.pickling import public, with_version, without_version
from graphkiln.training.optimizers.sharding import split_tables


@public
class Lamb(torch.optim.Optimizer):
    """Layer-wise adaptive moments, for training with large batches.

    Each parameter moves along AdamW's direction, weight decay included, by `lr` times its own norm. Where either
    norm is zero, it takes AdamW's step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 up to but not including 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return with_version(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_version(state))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [(p, p.grad, group) for group in self.param_groups for p in group["params"]]
        if any(grad is not None and (grad.is_sparse or grad.is_complex()) for _, grad, _ in work):
            raise RuntimeError("Lamb takes neither sparse nor complex gradients")
        with torch.no_grad():
            for parameter, gradient, group in work:
                if gradient is not None:
                    self._update(parameter, -gradient if group["maximize"] else gradient, group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=step_count_dtype(group), device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        beta1, beta2 = map(float, group["betas"])
        count = float(state["step"].add_(1))
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1**count)
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**count)
        direction = mean / (square.sqrt() + group["eps"])
        if group["weight_decay"]:
            direction += group["weight_decay"] * parameter
        norms = torch.stack([parameter.norm(), direction.norm()])
        if table := split_tables().get(id(parameter)):
            norms = table.total(norms.double().square()).sqrt().to(norms.dtype)
        weight_norm, direction_norm = norms
        trust = torch.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1)
        parameter.sub_(direction * trust, alpha=float(group["lr"]))


allow_weights_only(Lamb)


def step_count_dtype(group: dict[str, Any]) -> torch.dtype:
    """What PyTorch's own optimizers count steps in."""
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    return torch.float64 if is_double else torch.float32
