"""A compiled step with the memory that it works on, and the scalars in which it reports on the gradients."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphkiln.frontends.torch.aten.layouts import dtype_of
from graphkiln.frontends.torch.tracing.executable import Picker
from graphkiln.frontends.torch.tracing.trace import Executable
from graphkiln.training.optimizers.tracing.updates import TracedUpdate
from graphkiln.training.steps import update
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.weights import Weight


@dataclass(slots=True)
class Launch:
    """A compiled step, with the addresses of the optimizer state and the other memory that it updates."""

    executable: Executable
    weights: list[Weight]
    addresses: list[int]
    tensors: list[torch.Tensor]
    storages: set[int]
    other_inputs: Picker  # the tensors that are not trained
    needs_bookkeeping: bool | None  # whether Python changes state after the program; None until `review` knows
    traced: list[TracedUpdate]  # one for each of the snapshot's tracers, in a call that updates
    shared_inputs: list[tuple[int, torch.Tensor]]  # the untrained inputs that those use, with their positions
    norm: torch.Tensor | None  # Both are where the program reports on the gradients.
    overflow: torch.Tensor | None

    def traces_hold(self, inputs: Sequence[Any]) -> bool:
        is_shared = all(inputs[position] is tensor for position, tensor in self.shared_inputs)
        return is_shared and all(traced.holds() for traced in self.traced)

    @property
    def makes_state(self) -> bool:
        return any(weight.new_state for weight in self.weights) or any(traced.new_tensors for traced in self.traced)


def reports_for(context: StepContext, trained: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    dtypes = {}
    if context.settings.clip_grad_norm is not None:
        dtypes[update.NORM] = functools.reduce(
            torch.promote_types, {x.dtype.to_real() for x in trained} or [torch.float32]
        )
    if context.skips:
        dtypes[update.OVERFLOW] = torch.float64
    device = trained[0].device if trained else "cpu"
    return {name: torch.zeros((), dtype=dtype, device=device) for name, dtype in dtypes.items()}


def treatment_for(context: StepContext, reports: dict[str, torch.Tensor]) -> update.Treatment:
    settings, norm = context.settings, reports.get(update.NORM)
    return update.Treatment(
        unscales=context.scaling is not None,
        skips=context.skips,
        norm=None if norm is None else dtype_of(norm.dtype),
        clips=settings.clip_grad_norm not in (None, math.inf),
        clips_values=settings.clip_grad_value is not None,
    )
