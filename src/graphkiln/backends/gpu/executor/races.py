"""A race detector for stream schedules, independent of the scheduler."""

from collections.abc import Sequence

from graphkiln.backends.gpu.executor.streams import Access, Work
from graphkiln.memory.streams import Task


class RaceError(AssertionError):
    pass


def check_races(works: Sequence[Work], tasks: Sequence[Task]) -> None:
    """Raises unless, of any two tasks that touch the same bytes and do not both read, one is the other's ancestor."""
    ancestors: list[int] = []  # as bits
    latest: dict[int, int] = {}
    touched: dict[int, list[tuple[int, Access]]] = {}
    for number, (work, task) in enumerate(zip(works, tasks, strict=True)):
        bits = 0
        for parent in (*task.waits_for, *([latest[task.stream]] if task.stream in latest else [])):
            bits |= ancestors[parent] | 1 << parent
        ancestors.append(bits)
        latest[task.stream] = number
        for access in work.accesses:
            for earlier, other in touched.get(access.space, ()):
                overlaps = max(access.start, other.start) < min(access.stop, other.stop)
                if overlaps and (access.writes or other.writes) and not bits >> earlier & 1:
                    raise RaceError(f"tasks {earlier} and {number} race on {access}")
        for access in work.accesses:
            touched.setdefault(access.space, []).append((number, access))
