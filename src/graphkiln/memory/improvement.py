"""Shrinks a placement's arena: splits the problem into independent parts, and searches each at smaller capacities."""

from dataclasses import dataclass

import numpy as np

from graphkiln.memory.problem import Integers, Problem
from graphkiln.memory.search import Budget, node_work, search

_SEARCH_LIMIT = 4000  # buffers; the search takes quadratic memory


@dataclass
class _Part:
    """An independent subproblem: buffers that lie above the offset `base`, where they conflict with no others."""

    members: Integers
    problem: Problem
    base: int
    height: int | None = None  # of the lowest placement found


def improve(problem: Problem, offsets: Integers, goal: int, work: int) -> Integers:
    """Tries for `goal`, then bisects between the highest miss and the lowest success."""
    if len(offsets) > _SEARCH_LIMIT or work <= 0:
        return offsets
    trial, parts = _split(problem)
    # Every height that the search reaches is a sum of sizes.
    granule = int(np.gcd.reduce(problem.sizes))
    reached, target = problem.height(offsets) // granule, goal // granule
    missed = target - 1
    one_descent = sum(node_work(part.problem) * len(part.members) for part in parts)
    while reached > missed + 1 and work >= one_descent:
        allowance = min(work, max(work // (2 if target == goal // granule else 4), 3 * one_descent))
        budget = Budget(allowance)
        if all(_fit(part, target * granule, budget, trial) for part in parts):
            offsets, reached = trial.copy(), problem.height(trial) // granule
        else:
            missed = target
        work -= allowance - budget.work
        target = (missed + reached) // 2
    return offsets


def _fit(part: _Part, capacity: int, budget: Budget, offsets: Integers) -> bool:
    if part.height is not None and part.height <= capacity:
        return True
    found = search(part.problem, capacity - part.base, budget)
    if found is not None:
        offsets[part.members] = part.base + found
        part.height = part.base + part.problem.height(found)
    return found is not None


def _split(problem: Problem) -> tuple[Integers, list[_Part]]:
    """Buffers that outlive all their neighbours lose nothing by going to the bottom, and the rest may then
    fall apart in time. Returns the offsets of the former, and the parts that remain.
    """
    offsets, parts = np.zeros_like(problem.sizes), []
    pending: list[tuple[Integers, int]] = [(np.argsort(problem.starts, kind="stable"), 0)]
    while pending:
        members, base = pending.pop()
        starts, stops = problem.starts[members], problem.stops[members]
        cuts = np.flatnonzero(np.maximum.accumulate(stops)[:-1] <= starts[1:]) + 1
        spanning = (starts < stops.min()) & (stops > starts.max())
        if len(cuts):
            pending += [(piece, base) for piece in np.split(members, cuts)]
        elif spanning.any():
            sizes = problem.sizes[members[spanning]]
            offsets[members[spanning]] = base + sizes.cumsum() - sizes
            if not spanning.all():
                pending.append((members[~spanning], base + int(sizes.sum())))
        else:
            parts.append(_Part(members, problem.select(members), base))
    return offsets, parts
