"""Gradient accumulation: the sums and the count of the calls since the last update."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.optimizers.parameters import is_like


class Batch(NamedTuple):
    """The arguments and the loss of one call, kept for an optimizer that evaluates the loss again."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    loss: torch.Tensor


class ChangedDuringCall(RuntimeError):
    """A signal handler has changed the step's state during a call."""


class Accumulation:
    """Sums gradients over `period` calls. Rolling the optimizer back discards them."""

    batches: tuple[Batch, ...] = ()
    is_changed = False  # since the running call began
    _optimizers: OptimizerList
    _origins: Sequence[tuple[Any, Any]] = ()  # each optimizer's state and first group, as the latest call saw them

    def __init__(self, period: int) -> None:
        self.period = period
        self.divisor = period  # of each call's loss
        self.keeps_sums = period > 1
        self.calls = 0  # since the last update
        # The memory outlives an update, so that programs keep their addresses.
        self.sums: dict[torch.Tensor, torch.Tensor] = {}
        self.pending: dict[torch.Tensor, None] = {}  # the parameters whose sums count, as an ordered set

    def follow(self, optimizers: OptimizerList) -> None:
        self._optimizers = optimizers
        self._origins = [(optimizer.state, optimizer.param_groups[0]) for optimizer in optimizers if self.calls]

    def schedule(self, is_due: bool) -> None:
        """Lets a trainer say whether the next call updates. Such a caller weights its losses itself."""
        self.notice_rollback()
        self.period = self.calls + (1 if is_due else 2)
        self.keeps_sums |= not is_due

    def notice_rollback(self) -> None:
        """`load_state_dict` replaces both objects. Unlike a hook, that also shows through a wrapped optimizer."""
        for optimizer, (state, group) in zip(self._optimizers, self._origins, strict=False):
            if state is not optimizer.state and group is not optimizer.param_groups[0]:
                self.discard()

    def require_unchanged(self) -> None:
        self.notice_rollback()
        if self.is_changed:
            raise ChangedDuringCall(
                "The step was flushed, reset or restored during one of its own calls, so that call was dropped."
            )

    @property
    def is_due(self) -> bool:
        """Whether the next call updates the weights."""
        return self.calls + 1 == self.period

    def advance(self, trained: Iterable[torch.Tensor]) -> None:
        """Counts a call that has succeeded."""
        if self.is_due:
            self.discard()
        else:
            self.calls, self.is_changed = self.calls + 1, True
            self.pending.update(dict.fromkeys(trained))
            self.follow(self._optimizers)

    def discard(self) -> None:
        if self.calls:
            self.restore(0, {}, ())

    def restore(self, calls: int, sums: dict[torch.Tensor, torch.Tensor], batches: tuple[Batch, ...]) -> None:
        """The optimizer's own state may be loaded next, so until a call has run that is no rollback."""
        pending, sums = dict.fromkeys(sums), self.sums | sums if sums else self.sums
        # No call lies between these writes, so no signal handler can run between them.
        self.calls, self.pending, self.sums, self.batches = calls, pending, sums, batches
        self._origins, self.is_changed = (), True

    def sum_for(self, parameter: torch.Tensor) -> torch.Tensor:
        known = self.sums.get(parameter)
        if parameter not in self.pending and not (known is not None and is_like(known, parameter)):
            self.sums[parameter] = torch.zeros_like(parameter)
        return self.sums[parameter]
