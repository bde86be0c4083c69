"""The optimizers of one step, without the wrappers that training frameworks put around them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from graphkiln.compat.training import HAS_STEPPED
from graphkiln.compat.training_frameworks import Wrapper, wrapper_of


class OptimizerList:
    """They update in this order, from gradients that are clipped together."""

    def __init__(self, given: Any) -> None:
        self.members: list[torch.optim.Optimizer] = []
        self.wrappers: list[Wrapper] = []
        self._attributes: list[dict[str, Any]] = []  # of each optimizer and wrapper that a scheduler may hold
        for optimizer in given if isinstance(given, Sequence) and given else [given]:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(
                    f"optimizer must be an instance of torch.optim.Optimizer, or a list of them, not {optimizer!r}"
                )
            self._attributes.append(vars(optimizer))
            while wrapper := wrapper_of(optimizer):
                self.wrappers.append(wrapper)
                self._attributes.append(vars(optimizer := optimizer.optimizer))  # type: ignore[attr-defined]
            if optimizer in self.members:
                raise ValueError(f"The list of optimizers holds the same {type(optimizer).__name__} twice.")
            self.members.append(optimizer)

    def __iter__(self) -> Iterator[torch.optim.Optimizer]:
        return iter(self.members)

    def parameters(self) -> list[torch.Tensor]:
        """Checkpoints and ranks number the parameters in this order."""
        return [weight for optimizer in self.members for group in optimizer.param_groups for weight in group["params"]]

    def state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        return {key: value for optimizer in self.members for key, value in optimizer.state.get(parameter, {}).items()}

    def call_as_backward(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Lets the frameworks take the call for their own backward pass."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper.as_backward())
            return call(*arguments)

    def note_update(self, was_skipped: bool) -> None:
        """Schedulers and frameworks want to know that `step` has been called."""
        for attributes in self._attributes:
            attributes[HAS_STEPPED] = True
        for wrapper in self.wrappers:
            wrapper.after_update(was_skipped)
