"""The settings and the state that a step shares between its compiled program and its fallback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphkiln.frontends.torch.aten.devices import Options
from graphkiln.training.loss.trained_parameters import Reach
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.steps.accumulation import Accumulation
from graphkiln.training.steps.loss_scaling import LossScaling
from graphkiln.training.steps.signals import SignalDeferral


class Settings(NamedTuple):
    """The checked arguments of `train_step`, under the names that a pickle has for them."""

    options: Options
    source: str  # the line that made the step
    clip_grad_norm: float | None = None
    memory_budget: int | None = None
    skip_nonfinite: bool = False
    grad_scaler: torch.amp.GradScaler | None = None
    dynamic: bool | None = None
    clip_grad_value: float | None = None  # as in `clip_grad_value_`, for trainers that offer it


@dataclass(slots=True)
class Outcome:
    """What the latest update found in its gradients."""

    norm: torch.Tensor | None = None  # A program may write to it again.
    was_skipped: bool = False


class StepContext(NamedTuple):
    loss_fn: Callable[..., Any]
    optimizers: OptimizerList
    accumulation: Accumulation
    deferral: SignalDeferral
    reach: Reach
    settings: Settings
    scaling: LossScaling | None
    outcome: Outcome

    @property
    def skips(self) -> bool:
        """Whether an update whose gradients are not all finite is dropped."""
        return self.settings.skip_nonfinite or self.scaling is not None

    def note_overflow(self, overflowed: bool) -> None:
        self.outcome.was_skipped = overflowed
        if self.scaling:
            self.scaling.update(overflowed)
