"""Optimizers that evaluate the loss themselves, through a closure, as L-BFGS and sharpness-aware methods do."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat.pytrees import tree_map_only
from graphkiln.training.optimizers.parameters import parameters_of


def needs_closure(optimizer: torch.optim.Optimizer) -> bool | None:
    """None if only a trial can tell: many optimizers declare the closure optional, and then insist on it."""
    arguments = inspect.signature(optimizer.step).parameters
    if (closure := arguments.get("closure")) and closure.default is closure.empty:
        return True
    is_known = str(getattr(optimizer.step, "__module__", "")).startswith(("torch.optim.", "graphkiln."))
    takes_closure = closure or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return None if takes_closure and not is_known else False


def may_ask_for_closure(error: Exception) -> bool:
    return isinstance(error, TypeError | AssertionError) or "closure" in repr(error).lower()


def copied(tree: Any) -> Any:
    """A tensor that needs a gradient stays itself, or its gradient would go to the copy."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor if tensor.requires_grad else tensor.clone(), tree)


class StartingPoint:
    """A copy of an optimizer's weights, gradients and state before its `step`, to roll a failed one back."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = {parameter: parameter.detach().clone() for parameter in parameters_of(optimizer)}
        self._gradients = {parameter: copied(parameter.grad) for parameter in self._weights}
        self._state = copied(dict(optimizer.state))

    def restore(self) -> None:
        for parameter, weight in self._weights.items():
            parameter.data.copy_(weight)
        self._optimizer.state.clear()
        self._optimizer.state.update(copied(self._state))
        self._restore_gradients()

    def _restore_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = copied(gradient)

    def closure(self, loss: torch.Tensor, evaluate: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """The loss here is known already. One more evaluation would draw random numbers and move statistics."""
        is_first = True

        def closure() -> torch.Tensor:
            nonlocal is_first
            is_known = is_first and all(torch.equal(parameter, weight) for parameter, weight in self._weights.items())
            is_first = False
            if is_known:
                self._restore_gradients()
                return loss
            with torch.enable_grad():
                return evaluate()

        return closure
