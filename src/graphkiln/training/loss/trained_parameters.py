"""Checks that a loss function reaches the parameters that its optimizer trains."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch

from graphkiln.frontends.torch.reachability import reachable, reachable_modules
from graphkiln.training.optimizers.optimizer_list import OptimizerList


class Reach:
    """Refuses a step whose loss is computed from other weights than its optimizer's."""

    def __init__(self, loss_fn: Any, optimizers: OptimizerList, expected: Collection[int]) -> None:
        """A copy of a step `expected` to reach the parameters with these numbers, since its original did."""
        self._loss_fn, self._optimizers, self._expected = loss_fn, optimizers, set(expected)
        self.arguments: tuple[Any, ...] = ()  # of the running call
        self.has_trained = False

    def expected_of_copy(self) -> list[int]:
        return sorted(self._expected | self._numbers_in_reach())

    def check(self, trained: Collection[torch.Tensor]) -> None:
        """A call may give no gradient to a model that has been trained, as when a batch takes a rare branch."""
        if self._expected or not trained:
            numbers = self._numbers_in_reach(trained)
            if lost := self._expected - numbers:
                raise RuntimeError(
                    f"This step is a copy, and its loss does not reach {len(lost)} of its optimizer's parameters. "
                    "Copying and pickling do not copy what a function closes over or names as a global, so loss_fn "
                    "still uses the original model. Make a new step for the copied model and optimizer, or let "
                    "loss_fn be a module, a method or a functools.partial that holds the whole model."
                )
            has_state = any(optimizer.state for optimizer in self._optimizers)
            if not trained and not (numbers and (self.has_trained or has_state)):
                raise RuntimeError(
                    "The loss reaches none of the optimizer's parameters, so the step would train nothing. "
                    "They are frozen or unused, or loss_fn uses another model than the optimizer's, "
                    "as after a copy, or after the model's parameters have been replaced."
                )
        self._expected, self.has_trained = set(), True

    def _numbers_in_reach(self, trained: Iterable[torch.Tensor] = ()) -> set[int]:
        roots = self._loss_fn, *self.arguments
        modules = reachable_modules(*roots)
        held = (parameter for module in modules for parameter in module.parameters(recurse=False))
        found = set(map(id, itertools.chain(trained, reachable(*roots), held)))
        return {number for number, parameter in enumerate(self._optimizers.parameters()) if id(parameter) in found}
