"""A depth-first search for offsets that fit one capacity, with backjumping and restarts.

The search builds from the floor up. A buffer in a valley of the skyline either settles there, or is
deferred and must rest on a neighbour that is still unplaced. Searching only placements in which nothing
floats, and pruning by section, follow MiniMalloc (Moffitt, ASPLOS 2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product
from typing import NamedTuple

import numpy as np

from graphkiln.memory.problem import Flags, Integers, Problem

_PLACED = 1 << 61  # The lowest offset of a placed buffer, so that minima pass over it.
_BLAMELESS = -1

# Work is counted in array elements visited. These are the fixed costs, counted the same way.
_NODE_WORK = 15_000
_SETUP_WORK = 150_000


@dataclass
class Budget:
    """The work that a search may still do, in array elements visited."""

    work: int


class _State(NamedTuple):
    """What propagation has derived at one node of the search tree."""

    lowest: Integers  # for each buffer, the lowest offset that it can still take
    deferred: Flags  # for each buffer, whether it waits for a neighbour to rest on
    headroom: Integers  # for each section, the highest floor on which its unplaced buffers still fit


class _Choice(NamedTuple):
    """A decision on the search stack, with the state to restore when it is undone."""

    buffer: int
    before: _State
    settled: bool
    # Why settling failed, if it was tried. A conflict is a lowest offset for each buffer to blame:
    # no state in which those buffers are unplaced and at least that high has a solution.
    conflict: Integers | None = None


def node_work(problem: Problem) -> int:
    return _NODE_WORK + 8 * len(problem.sizes) + int(problem.lengths.sum())


def search(problem: Problem, capacity: int, budget: Budget) -> Integers | None:
    """Offsets that fit `capacity`, or None if there are none or the budget runs out first."""
    buffers, cost = len(problem.sizes), node_work(problem)
    failures = np.ones(problem.stops.max(), np.int64)
    for order, lowest_first, node_limit in _restarts(problem):
        if budget.work < cost * buffers:
            break
        budget.work -= _SETUP_WORK + 3 * buffers**2
        dive = _Dive(problem.select(order), capacity, failures, lowest_first)
        for _ in range(min(node_limit, budget.work // cost)):
            budget.work -= cost
            if not dive.advance():
                return None if dive.offsets is None else dive.offsets[np.argsort(order)]
    return None


def _restarts(problem: Problem) -> Iterator[tuple[Integers, bool, int]]:
    """An early mistake is costly to undo, so many short dives beat one long one."""
    loads, lengths = problem.loads(), problem.lengths
    pressures = np.array([loads[a:b].max() for a, b in zip(problem.starts, problem.stops, strict=True)])
    generator = np.random.default_rng(0)
    for lap in count():
        sizes, spans = (
            column * (generator.uniform(1, 2, len(column)) if lap else 1.0) for column in (problem.sizes, lengths)
        )
        areas = sizes * spans
        # The last key decides first.
        rankings = (spans, sizes), (pressures, areas, spans), (spans, areas, pressures), (pressures, areas)
        for lowest_first, keys in product((True, False), rankings):
            yield np.lexsort([-key for key in keys]), lowest_first, len(sizes) * (4 + lap // 2) + 200


class _Dive:
    """One depth-first search between restarts. Among buffers at the same height, the earlier ones are tried first."""

    def __init__(self, problem: Problem, capacity: int, failures: Integers, lowest_first: bool) -> None:
        self.offsets: Integers | None = None
        self._sizes, self._starts, self._stops = problem.sizes, problem.starts, problem.stops
        self._capacity, self._failures, self._lowest_first = capacity, failures, lowest_first
        sections = np.arange(problem.stops.max())
        alive = (problem.starts <= sections[:, None]) & (sections[:, None] < problem.stops)
        rows, members = alive.nonzero()
        self._all_members, self._section_starts = members.copy(), rows.searchsorted(sections)
        self._members = np.split(self._all_members, self._section_starts[1:])
        self._overlaps = (problem.starts[:, None] < problem.stops) & (problem.starts < problem.stops[:, None])
        np.fill_diagonal(self._overlaps, False)
        self._choices: list[_Choice] = []
        nobody = np.zeros(len(problem.sizes), np.bool_)
        self._state = _State(np.zeros_like(problem.sizes), nobody, capacity - problem.loads())

    def advance(self) -> bool:
        """Visits one node. False once the offsets are found or the tree is exhausted."""
        lowest, deferred, headroom = self._state
        floors = np.minimum.reduceat(lowest.take(self._all_members), self._section_starts)
        slack = np.where(floors == _PLACED, _PLACED, headroom - floors)
        tightest = int(slack.argmin())
        if slack[tightest] < 0:
            return self._backjump(tightest)
        if slack[tightest] == _PLACED:
            self.offsets = np.zeros_like(lowest)
            for choice in self._choices:  # A buffer's last choice is the one that settled it.
                self.offsets[choice.buffer] = choice.before.lowest[choice.buffer]
            return False
        buffer = self._choose(floors, slack)
        if deferred[buffer]:
            self._defer(buffer, self._state, None)
        else:
            self._settle(buffer)
        return True

    def _choose(self, floors: Integers, slack: Integers) -> int:
        """Starts at a section that is tight or often fails, and walks downhill to a valley."""
        ease = (slack + self._capacity / 50) / self._failures
        eligible = floors == floors.min() if self._lowest_first else floors != _PLACED
        section = np.where(eligible, ease, np.inf).argmin()
        while True:
            members = self._members[section]
            buffer = int(members[self._state.lowest[members].argmin()])
            deepest = self._starts[buffer] + floors[self._starts[buffer] : self._stops[buffer]].argmin()
            if floors[deepest] == floors[section]:
                return buffer
            section = deepest

    def _settle(self, buffer: int) -> None:
        before, size, neighbours = self._state, self._sizes[buffer], self._overlaps[buffer]
        self._choices.append(_Choice(buffer, before, settled=True))
        lowest = np.maximum(before.lowest, neighbours * (before.lowest[buffer] + size))
        lowest[buffer] = _PLACED
        headroom = before.headroom.copy()
        headroom[self._starts[buffer] : self._stops[buffer]] += size
        self._state = _State(lowest, before.deferred & ~neighbours, headroom)

    def _defer(self, buffer: int, before: _State, conflict: Integers | None) -> None:
        self._choices.append(_Choice(buffer, before, False, conflict))
        lowest, deferred, tops = before.lowest.copy(), before.deferred.copy(), before.lowest + self._sizes
        deferred[buffer] = True
        # It rests on a neighbour, and that pile rests in the end on a buffer that is not deferred.
        supports = (tops[among].min(initial=self._capacity) for among in (self._overlaps[buffer], ~deferred))
        lowest[buffer] = max(supports)
        self._state = _State(lowest, deferred, before.headroom)

    def _backjump(self, section: int) -> bool:
        """Undoes choices up to the latest one that helped to overfill `section`, and reverses it."""
        self._failures[section] += 1
        members = self._members[section]
        conflict = np.full_like(self._sizes, _BLAMELESS)
        conflict[members[self._state.lowest[members] != _PLACED]] = self._state.headroom[section] + 1
        while self._choices:
            buffer, before, settled, earlier_conflict = self._choices.pop()
            if (conflict <= before.lowest).all():
                continue
            neighbours, offset = self._overlaps[buffer], before.lowest[buffer]
            if settled:
                # The heights that settling caused are explained by the choice itself.
                conflict[neighbours & (conflict > 0) & (conflict <= offset + self._sizes[buffer])] = 0
                self._defer(buffer, before, conflict)
                return True
            # Both branches failed. Deferring raised the buffer only because no neighbour ends lower.
            supports = np.minimum(before.lowest, conflict[buffer] - self._sizes)
            if earlier_conflict is not None:
                np.maximum(conflict, earlier_conflict, out=conflict)
            np.maximum(conflict, supports, out=conflict, where=neighbours & (conflict != _BLAMELESS))
            conflict[buffer] = offset
        return False
