"""Keeps the traces of one optimizer, and decides when tracing it again is no longer worth while."""

from collections.abc import Sequence

import torch

from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.training.optimizers.closures import needs_closure
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.optimizers.tracing.python_state import PythonState
from graphkiln.training.optimizers.tracing.refusals import Untraceable
from graphkiln.training.optimizers.tracing.updates import TracedUpdate

_TRACES_IN_A_ROW = 10  # Each may compile the whole step again.
_CALLS_PER_TRACE = 32  # So many calls earn one more.


class OptimizerTracer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._updates: list[TracedUpdate] = []
        self._state: PythonState | None = None
        self._credit = _TRACES_IN_A_ROW * _CALLS_PER_TRACE
        self._refusal: Untraceable | None = None
        self._refused_calls = self._retry_at = 0
        self.has_succeeded = False

    @property
    def is_doubtful(self) -> bool:
        return self._refusal is not None or self._state is None

    def require_hope(self) -> None:
        """A refusal may come from set-up code, so it is tested again at growing intervals."""
        if self._refusal:
            self._refused_calls += 1
            if self._refused_calls < self._retry_at:
                raise Untraceable(self._refusal.why, self._refusal.source)
            self._refusal = None
        if needs_closure(self.optimizer):
            raise Untraceable("needs a closure")

    def is_current(self) -> bool:
        self._credit += self._credit < _TRACES_IN_A_ROW * _CALLS_PER_TRACE
        if self._state and not self._state.is_current():
            self._state, self._updates = None, []
            return False
        return True

    def update_for(self, with_gradients: Sequence[torch.Tensor]) -> TracedUpdate:
        """A trace whose guards hold, for an update in which these parameters have gradients."""
        self._state = self._state or PythonState(self.optimizer)
        owned = set(map(id, parameters_of(self.optimizer)))
        trained = [parameter for parameter in with_gradients if id(parameter) in owned]
        for update in self._updates:
            if list(map(id, update.trained)) == list(map(id, trained)) and update.holds():
                return update
        try:
            self._updates.append(update := self._traced(self._state, trained))
        except Untraceable as refusal:
            self._refusal = Untraceable(refusal.why, refusal.source)
            self._retry_at, self.has_succeeded = _CALLS_PER_TRACE * self._refused_calls, False
            raise
        self.has_succeeded = True
        return update

    def _traced(self, state: PythonState, trained: Sequence[torch.Tensor]) -> TracedUpdate:
        if self._credit < _CALLS_PER_TRACE:
            raise Untraceable("does something new at each step, so that no trace of it lasts")
        self._credit -= _CALLS_PER_TRACE
        try:
            update = TracedUpdate(self.optimizer, state, trained)
        except Unsupported as error:
            raise Untraceable(f"cannot be traced: {error}") from error
        if not update.holds():
            raise Untraceable("computes other numbers each time that it runs")
        return update

    def commit(self, update: TracedUpdate) -> None:
        update.commit()
        if update.new_tensors:  # They are the optimizer's now.
            self._updates.remove(update)
