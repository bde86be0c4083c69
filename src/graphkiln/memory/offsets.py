"""Offset assignment (dynamic storage allocation): packs buffers into one arena, so that no two live ones overlap."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.memory.greedy import greedy_placements
from graphkiln.memory.improvement import improve
from graphkiln.memory.problem import Problem, round_up


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes that are alive from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int

    def __post_init__(self) -> None:
        if self.size < 0 or self.last < self.first:
            raise ValueError(f"{self} has a negative size or ends before it starts.")


@dataclass(frozen=True, slots=True)
class Placement:
    """Each buffer's offset, and the arena's size in bytes, which is called its height."""

    offsets: tuple[int, ...]
    height: int


@dataclass(frozen=True, slots=True)
class Effort:
    """How hard to search. Work is counted, never timed, so that every machine finds the same offsets."""

    work: int  # array elements visited
    tolerance: float  # With no capacity given, a height within this share of the bound ends the search.


QUICK = Effort(work=100_000_000, tolerance=0.01)
THOROUGH = Effort(work=10_000_000_000, tolerance=0)
_GREEDY = Effort(work=0, tolerance=0.25)
_WORTH_PLACING_AGAIN_BYTES = 32 << 20


def lower_bound(buffers: Sequence[Buffer]) -> int:
    """The most bytes alive at one step. No placement is lower."""
    return _problem(buffers, alignment=1).peak()


def place(
    buffers: Sequence[Buffer], alignment: int = 64, *, capacity: int | None = None, effort: Effort = QUICK
) -> Placement:
    """A low placement, which may still exceed `capacity`. Sizes are rounded up to `alignment`."""
    # Sorted, so that the result does not depend on the caller's order.
    occupying = sorted(
        (index for index, buffer in enumerate(buffers) if buffer.size),
        key=lambda index: (buffers[index].first, buffers[index].last, buffers[index].size),
    )
    offsets = np.zeros(len(buffers), np.int64)
    if not occupying:
        return Placement(tuple(offsets.tolist()), 0)
    problem = _problem([buffers[index] for index in occupying], alignment)
    bound = problem.peak()
    enough = max(bound, capacity or 0)
    candidates = []
    for candidate in greedy_placements(problem):
        candidates.append(candidate)
        if problem.height(candidate) <= enough:
            break
    best = min(candidates, key=problem.height)
    goal = bound + int(bound * effort.tolerance) if capacity is None else enough
    if problem.height(best) > goal:
        best = improve(problem, best, goal, effort.work)
    offsets[occupying] = best
    return Placement(tuple(offsets.tolist()), problem.height(best))


def _problem(buffers: Sequence[Buffer], alignment: int) -> Problem:
    rows = [(round_up(buffer.size, alignment), buffer.first, buffer.last + 1) for buffer in buffers]
    return Problem.of(*np.array(rows, np.int64).reshape(-1, 3).T.copy())


class Stacking:
    """Which buffer lies directly above which in a placement. That order gives valid offsets for any other sizes."""

    def __init__(self, buffers: Sequence[Buffer], placement: Placement, alignment: int = 64) -> None:
        self._alignment = alignment
        self._steps = np.array([(buffer.first, buffer.last + 1) for buffer in buffers], np.int64).reshape(-1, 2).T
        self._supports: list[tuple[int, tuple[int, ...]]] = []
        # From step `starts[k]` until the next start, the highest buffer so far is `tops[k]`.
        floor = len(buffers)
        starts, tops = [min((buffer.first for buffer in buffers), default=0)], [floor]
        # An empty buffer goes beneath its neighbours, where it holds nothing up until it grows.
        for index in sorted(range(floor), key=lambda n: (buffers[n].size > 0, placement.offsets[n])):
            first, stop = buffers[index].first, buffers[index].last + 1
            left, right = bisect_right(starts, first) - 1, bisect_left(starts, stop)
            self._supports.append((index, tuple(set(tops[left:right]))))
            if right == len(starts) or starts[right] != stop:
                starts.insert(right, stop)
                tops.insert(right, tops[right - 1])
            covered = slice(left + (starts[left] < first), right)
            starts[covered], tops[covered] = [first], [index]

    def resize(self, sizes: Sequence[int]) -> Placement:
        """Where that order wastes much memory at these sizes, the buffers are placed afresh."""
        count, alignment = len(self._supports), self._alignment
        if len(sizes) != count or min(sizes, default=0) < 0:
            raise ValueError(f"Expected {count} sizes, none of them negative.")
        offsets, ends = [0] * count, [0] * (count + 1)
        for index, supports in self._supports:
            offsets[index] = offset = max(map(ends.__getitem__, supports))
            ends[index] = offset + round_up(sizes[index], alignment)
        stacked = Placement(tuple(offsets), max(ends))
        if stacked.height < _WORTH_PLACING_AGAIN_BYTES or stacked.height >= 1 << 62:  # The planner counts in int64.
            return stacked
        enough = int(Problem.of(np.array(sizes, np.int64), *self._steps).peak() * (1 + _GREEDY.tolerance))
        if stacked.height <= enough:
            return stacked
        buffers = [
            Buffer(size, first, stop - 1) for size, first, stop in zip(sizes, *self._steps.tolist(), strict=True)
        ]
        return min(stacked, place(buffers, alignment, capacity=enough, effort=_GREEDY), key=lambda found: found.height)
