"""A step's `state_dict`: plain containers and tensors, with parameters numbered as in the optimizer's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphkiln.training.optimizers.closures import copied
from graphkiln.training.optimizers.parameters import describe
from graphkiln.training.steps.accumulation import Accumulation, Batch

PART = "part"  # says whose gradients they are, if they are one rank's
_KINDS = {"accumulate": int, "calls": int, "parameters": int, "gradients": Mapping, "batches": Sequence}


def saved_state(accumulation: Accumulation, parameters: Sequence[torch.Tensor], with_batches: bool) -> dict[str, Any]:
    accumulation.notice_rollback()
    numbers = {parameter: number for number, parameter in enumerate(parameters)}
    pending = [parameter for parameter in accumulation.pending if parameter in numbers]
    return {
        "accumulate": accumulation.period,
        "calls": accumulation.calls,
        "parameters": len(parameters),
        "gradients": {numbers[parameter]: accumulation.sums[parameter].detach().clone() for parameter in pending},
        "batches": [copied(tuple(batch)) for batch in accumulation.batches if with_batches],
    }


def load_state(
    accumulation: Accumulation, parameters: Sequence[torch.Tensor], state: Mapping[str, Any], part: str | None
) -> None:
    """Checks all of it before anything changes."""
    for key, kind in _KINDS.items():
        if not isinstance(state.get(key), kind):
            raise ValueError(f"This is not what a step's state_dict gives: it has no {kind.__name__} under {key!r}.")
    if state["accumulate"] != accumulation.period:
        raise ValueError(
            f"The state comes from a step with accumulate={state['accumulate']}, "
            f"but this one has accumulate={accumulation.period}."
        )
    if state["parameters"] != len(parameters):
        raise ValueError(
            f"The state is for {state['parameters']} parameters, but the step's optimizer has {len(parameters)}."
        )
    if state.get(PART, part) != part:
        raise ValueError(
            f"The state holds the gradients of {state[PART]}, but this step is {part or 'not distributed'}. "
            "Save it with graphkiln.whole_state_dict, or let each rank load its own file."
        )
    if not bool(state["gradients"]) <= state["calls"] < accumulation.period:
        raise ValueError(f"The state's count of {state['calls']} calls fits neither its gradients nor `accumulate`.")
    sums = {}
    for number, gradient in state["gradients"].items():
        if number not in range(len(parameters)):
            raise ValueError(f"The state has a gradient for parameter {number!r}, which the optimizer lacks.")
        sums[parameters[number]] = _sum_from(gradient, parameters[number], number)
    accumulation.restore(state["calls"], sums, tuple(Batch(*copied(batch)) for batch in state["batches"]))


def _sum_from(gradient: Any, parameter: torch.Tensor, number: int) -> torch.Tensor:
    """It takes the parameter's dtype and device, as an optimizer's state does."""
    if torch.nn.parameter.is_lazy(parameter):
        raise ValueError(f"Parameter {number} has no shape yet. Load the model's state before the step's.")
    is_tensor = isinstance(gradient, torch.Tensor)
    if not is_tensor or gradient.shape != parameter.shape or not torch.can_cast(gradient.dtype, parameter.dtype):
        found = describe(gradient) if is_tensor else repr(gradient)
        raise ValueError(f"The state's gradient {number} is {found}, but the parameter is {describe(parameter)}.")
    values: torch.Tensor = gradient.detach()
    if values.layout is not torch.strided:
        return values.to(parameter.device, parameter.dtype, copy=True)
    return torch.empty_like(parameter).copy_(values)
