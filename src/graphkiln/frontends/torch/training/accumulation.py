"""Gradients that wait for an update."""

from collections.abc import Iterable

import torch


class Accumulation:
    def __init__(self, period: int) -> None:
        self.period = period
        self.calls = 0  # since the last update
        # The memory outlives an update, so that programs keep their addresses.
        self.sums: dict[torch.Tensor, torch.Tensor] = {}
        self.pending: dict[torch.Tensor, None] = {}  # the parameters whose sums count, as an ordered set

    @property
    def is_due(self) -> bool:
        """Whether the next call updates the weights."""
        return self.calls + 1 == self.period

    def advance(self, trained: Iterable[torch.Tensor]) -> None:
        """Counts a call that has succeeded."""
        if self.is_due:
            self.calls, self.pending = 0, {}
        else:
            self.calls += 1
            self.pending.update(dict.fromkeys(trained))

    def sum_for(self, parameter: torch.Tensor) -> torch.Tensor:
        known = self.sums.get(parameter)
        if parameter not in self.pending and not (known is not None and is_like(known, parameter)):
            self.sums[parameter] = torch.zeros_like(parameter)
        return self.sums[parameter]


def is_like(value: object, model: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return all(getattr(value, name) == getattr(model, name) for name in ("shape", "dtype", "layout", "device"))
