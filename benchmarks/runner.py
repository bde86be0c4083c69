"""The interface through which a benchmark drives any engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.agreement import Array


@dataclass
class Runner:
    step: Callable[[], Any]  # gives the loss, or the output when inferring
    weights: Callable[[], list[Array]]
    state: Callable[[], list[Any]]  # the optimizer's arrays


def weights_of(model: torch.nn.Module) -> list[Array]:
    return [parameter.detach().float().cpu().numpy().copy() for parameter in model.parameters()]
