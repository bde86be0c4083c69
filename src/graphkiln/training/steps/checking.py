"""A training step's side of `graphkiln.check`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from graphkiln.diagnostics.checking.trials import TorchTrial, module_tensors, named_tensors, refuse_eager_argument
from graphkiln.diagnostics.checking.verdict import SHARED_BY_RANKS, Verdict, verdict_on


class _Step(Protocol):
    _part: str | None

    @property
    def loss_fn(self) -> Callable[..., Any]: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def call_eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def trained_state(self) -> dict[torch.Tensor, dict[str, Any]]: ...
    def state_kept(self) -> AbstractContextManager[None]: ...


def check_step(step: _Step, args: Sequence[Any], kwargs: dict[str, Any], eager: object) -> Verdict:
    """Compares the result, the weights, the buffers and the optimizer's state after a compiled and an eager call."""
    refuse_eager_argument(eager)
    if step._part:
        raise ValueError(f"{SHARED_BY_RANKS} Check a step with no process_group.")

    def with_state(result: Any) -> dict[str, torch.Tensor]:
        tensors = module_tensors(step.loss_fn, args, kwargs)
        names = {id(tensor): name for name, tensor in tensors.items()}
        for number, (parameter, state) in enumerate(step.trained_state().items()):
            tensors.setdefault(name := names.get(id(parameter), f"parameter {number}"), parameter)
            tensors |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return named_tensors("result", result) | tensors

    trial = TorchTrial(
        lambda: with_state(step(*args, **kwargs)), lambda: with_state(step.call_eagerly(args, kwargs)), step.state_kept
    )
    return verdict_on(trial)
