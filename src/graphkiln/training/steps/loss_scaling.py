"""Dynamic loss scaling, through the public methods of the user's `GradScaler`."""

import math

import torch


class LossScaling:
    """A scaler learns of an overflow only from an optimizer's gradients, so it is shown one that stands for all."""

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self._scaler = scaler
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._witness = torch.zeros_like(self._one)
        self._optimizer = _IdleOptimizer(self._witness)

    def scale(self) -> torch.Tensor:
        return self._scaler.scale(self._one)

    def inverse_scale(self) -> float:
        return 1 / scale if (scale := self._scaler.get_scale()) else math.inf

    def update(self, overflowed: bool) -> None:
        self._witness.grad = self._one * (math.inf if overflowed else 0)
        self.scale()  # A scaler that has only been restored has no state yet.
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()


class _IdleOptimizer(torch.optim.Optimizer):
    def __init__(self, parameter: torch.Tensor) -> None:
        super().__init__([parameter], {})
