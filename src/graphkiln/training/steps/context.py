"""The settings and the state that a step shares between its compiled program and its fallback."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphkiln.frontends.torch.aten.devices import Options
from graphkiln.training.loss.trained_parameters import Reach
from graphkiln.training.steps.accumulation import Accumulation
from graphkiln.training.steps.signals import SignalDeferral


class StepContext(NamedTuple):
    loss_fn: Callable[..., Any]
    optimizer: torch.optim.Optimizer
    accumulation: Accumulation
    deferral: SignalDeferral
    reach: Reach
    limit: float | None  # of the gradients' joint norm
    memory_budget: int | None
    options: Options
