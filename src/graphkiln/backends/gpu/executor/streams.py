"""Stream assignment: list scheduling of launches, with dependencies found from the memory that each one touches."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.memory.streams import Task

_WINDOW = 64  # A task follows all that are further back than this, which keeps the search linear.
_CROSSING_SECONDS = 2e-6


class Access(NamedTuple):
    space: int  # Different spaces never overlap.
    start: int
    stop: int
    writes: bool


class Work(NamedTuple):
    accesses: Sequence[Access]
    seconds: float
    most_streams: int = 1 << 30  # A library keeps a workspace for each stream that it has run on.


def conflicts(a: Access, b: Access) -> bool:
    return (a.writes or b.writes) and a.space == b.space and a.start < b.stop and b.start < a.stop


def _dependencies(works: Sequence[Work]) -> list[set[int]]:
    recent: dict[int, list[tuple[int, Access]]] = {}
    needs = []
    for number, work in enumerate(works):
        found = set()
        for space in {access.space for access in work.accesses}:
            recent[space] = [entry for entry in recent.get(space, ()) if entry[0] >= number - _WINDOW]
        for access in work.accesses:
            found |= {earlier for earlier, other in recent[access.space] if conflicts(access, other)}
        for access in work.accesses:
            recent[access.space].append((number, access))
        needs.append(found)
    return needs


def _heirs(works: Sequence[Work], needs: Sequence[set[int]]) -> dict[int, int]:
    """For each task, the follower with the longest way to the end. It should get the task's stream."""
    remaining, heirs = [0.0] * len(works), {}
    for number in reversed(range(len(works))):
        way = remaining[number] + works[number].seconds
        for need in needs[number]:
            if way > remaining[need]:
                remaining[need], heirs[need] = way, number
    return heirs


def assign_streams(works: Sequence[Work], count: int) -> list[Task]:
    """List scheduling: each task goes where it can start first."""
    needs = _dependencies(works)
    heirs = _heirs(works, needs)
    tasks: list[Task] = []
    ends: list[float] = []
    clocks: list[list[int]] = []  # for each task, the latest of each stream that is done when it is
    tails, outside = [-1] * count, [-1] * count  # each stream's last task, and its last before the window
    for number, work in enumerate(works):
        if number > _WINDOW:
            outside[tasks[number - _WINDOW - 1].stream] = number - _WINDOW - 1
        required = needs[number].union(outside) - {-1}
        costs = []
        for stream, tail in enumerate(tails[: work.most_streams]):
            waits = (ends[need] + _CROSSING_SECONDS * (tasks[need].stream != stream) for need in required)
            start = max([ends[tail] if tail >= 0 else 0, *waits])
            is_reserved = heirs.get(tail, -1) > number
            costs.append((start + is_reserved * (work.seconds + _CROSSING_SECONDS), stream, start))
        _, stream, start = min(costs)
        clock, waits_for = list(clocks[tails[stream]]) if tails[stream] >= 0 else [-1] * count, []
        for need in sorted(required, reverse=True):
            if clock[tasks[need].stream] < need:
                waits_for.append(need)
                clock = list(map(max, clock, clocks[need]))
        clock[stream] = tails[stream] = number
        tasks.append(Task(stream, tuple(waits_for)))
        ends.append(start + work.seconds)
        clocks.append(clock)
    return tasks
