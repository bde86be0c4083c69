"""What a loss function can reach, and whether that is what its optimizer trains."""

import functools
import gc
import inspect
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch

from graphkiln.training.accumulation import parameters_of

SEARCH_DEPTH = 4
ITEMS_SEARCHED = 64  # A longer list is data, and searching all of it would slow every step.


def _referents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict | list | tuple):
        items = holder.values() if isinstance(holder, dict) else holder
        return itertools.islice(items, ITEMS_SEARCHED)
    if isinstance(holder, functools.partial):
        return holder.func, *holder.args, *holder.keywords.values()
    if inspect.ismethod(holder):
        return holder.__self__, holder.__func__
    if inspect.isfunction(holder):
        enclosed = gc.get_referents(*holder.__closure__ or ())  # Unlike `cell_contents`, skips empty cells.
        named = map(holder.__globals__.get, holder.__code__.co_names)
        return *enclosed, *named, *(holder.__defaults__ or ())
    if isinstance(holder, torch.Tensor | type) or inspect.ismodule(holder):
        return ()
    return getattr(holder, "__dict__", {}).values()


def reachable(*roots: Any) -> list[Any]:
    """What the roots are, close over, name as globals or hold as attributes. The search ends at a module."""
    found: dict[int, Any] = {}
    level = {id(root): root for root in roots}
    for _ in range(SEARCH_DEPTH):
        found |= level
        holders = (holder for holder in level.values() if not isinstance(holder, torch.nn.Module))
        level = {id(held): held for holder in holders for held in _referents(holder) if id(held) not in found}
    return list(found.values())


def reachable_modules(*roots: Any) -> list[torch.nn.Module]:
    outermost = (found for found in reachable(*roots) if isinstance(found, torch.nn.Module))
    return list({id(inner): inner for outer in outermost for inner in outer.modules()}.values())


class Reach:
    """Refuses a step whose loss is computed from other weights than its optimizer's."""

    def __init__(self, loss_fn: Any, optimizer: torch.optim.Optimizer, expected: Collection[int]) -> None:
        """A copy of a step `expected` to reach the parameters with these numbers, since its original did."""
        self._loss_fn, self._optimizer, self._expected = loss_fn, optimizer, set(expected)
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
            if not trained and not (numbers and (self.has_trained or self._optimizer.state)):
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
        return {number for number, parameter in enumerate(parameters_of(self._optimizer)) if id(parameter) in found}
