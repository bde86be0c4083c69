"""Searches for the least rematerialisation with which a plan fits a memory budget."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from graphkiln.compat.pickling import PublicError
from graphkiln.ir import Node
from graphkiln.passes.lifetimes import typical_bytes

Plan = TypeVar("Plan")
# Shares of the droppable bytes. Memory rises again once too few values are left to start from.
_RUNGS = (0, 0.25, 0.5, 0.7, 0.8, 0.87, 0.92, 0.96, 1)
_REFINEMENTS = 3


class BudgetError(PublicError, ValueError):
    """No plan that was tried fits the budget. `smallest_bytes` is the least budget that one does fit."""

    def __init__(self, budget: int, smallest: int) -> None:
        super().__init__(budget, smallest)
        self.smallest_bytes = smallest

    def __str__(self) -> str:
        return (
            f"memory_budget={self.args[0]} is too small: the smallest budget that fits is {self.smallest_bytes} bytes. "
            "Raise it, or use smaller batches with accumulate."
        )


def fewest_drops(
    droppable: Sequence[Node], plan_without: Callable[[Sequence[Node]], Plan], need: Callable[[Plan], int], budget: int
) -> Plan:
    """Drops the shortest prefix that is found to fit. Each try is a whole plan, so its figure is exact."""
    totals = [0, *itertools.accumulate(map(typical_bytes, droppable))]
    too_few, needs = -1, []
    for enough in dict.fromkeys(bisect_left(totals, share * totals[-1]) for share in _RUNGS):
        needs.append(need(plan := plan_without(droppable[:enough])))
        if needs[-1] <= budget:
            break
        too_few = enough
    else:
        raise BudgetError(budget, min(needs))
    for _ in range(_REFINEMENTS):
        if (middle := (too_few + enough) // 2) == too_few:
            break
        if need(candidate := plan_without(droppable[:middle])) <= budget:
            plan, enough = candidate, middle
        else:
            too_few = middle
    return plan
