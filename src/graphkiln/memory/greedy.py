"""Greedy heuristics for offset assignment. They are quick, and never backtrack."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from graphkiln.memory.problem import Integers, Problem

FIRST_FIT_LIMIT = 4000  # First fit takes quadratic time.


def greedy_placements(problem: Problem) -> Iterator[Integers]:
    """Offsets from each strategy, those most likely to reach the bound first."""
    sizes, lengths = problem.sizes, problem.lengths
    yield _fill_valleys(problem, np.lexsort((-sizes, -lengths)))
    largest_first = np.lexsort((-lengths, -sizes))
    if len(sizes) <= FIRST_FIT_LIMIT:
        yield _first_fit(problem, largest_first)
    yield _fill_valleys(problem, np.argsort(-sizes.astype(float) * lengths, kind="stable"))


def lowest_gap(bottoms: Integers, tops: Integers, size: int) -> int:
    """The lowest offset at which `size` bytes miss every given range. Sorts both arrays in place."""
    # Sorted apart, the k-th top lies below the next bottom only where nothing covers the space between.
    bottoms.sort()
    tops.sort()
    if not len(bottoms) or bottoms[0] >= size:
        return 0
    gaps = (bottoms[1:] - tops[:-1] >= size).nonzero()[0]
    return int(tops[gaps[0] if len(gaps) else -1])


def _first_fit(problem: Problem, order: Integers) -> Integers:
    """Puts each buffer in turn into the lowest gap that holds it."""
    sizes, starts, stops = problem.sizes[order], problem.starts[order], problem.stops[order]
    bottoms, tops = np.zeros_like(sizes), np.zeros_like(sizes)
    for count, (size, start, stop) in enumerate(zip(sizes.tolist(), starts, stops, strict=True)):
        rivals = ((starts[:count] < stop) & (stops[:count] > start)).nonzero()[0]
        offset = lowest_gap(bottoms[rivals], tops[rivals], size)
        bottoms[count], tops[count] = offset, offset + size
    return bottoms[np.argsort(order)]


def _fill_valleys(problem: Problem, order: Integers) -> Integers:
    """Builds from the floor up: the lowest stretch of the skyline takes the first buffer that fits in it.

    A stretch that no buffer fits rises to its lower neighbour.
    """
    count = len(order)
    by_start = np.argsort(problem.starts, kind="stable")
    ranks, sorted_stops = np.argsort(order)[by_start], problem.stops[by_start]
    sorted_starts = problem.starts[by_start].tolist()
    sizes, stops = problem.sizes[by_start].tolist(), sorted_stops.tolist()
    skyline = _Skyline(max(stops))
    offsets = np.zeros(count, np.int64)
    placed = 0
    while placed < count:
        height, start, stop = skyline.take_lowest()
        left, right = bisect_left(sorted_starts, start), bisect_left(sorted_starts, stop)
        if left < right:
            fitting = np.where(sorted_stops[left:right] <= stop, ranks[left:right], count)
            best = int(fitting.argmin())
        if left == right or fitting[best] == count:
            skyline.add(skyline.lower_neighbour(start, stop), start, stop)
            continue
        best += left
        offsets[best], ranks[best] = height, count
        placed += 1
        skyline.add(height + sizes[best], sorted_starts[best], stops[best])
        skyline.add(height, start, sorted_starts[best])
        skyline.add(height, stops[best], stop)
    return offsets[np.argsort(by_start)]


class _Skyline:
    """The highest occupied offset at each step, as flat segments (height, start, stop)."""

    def __init__(self, steps: int) -> None:
        self._heap: list[tuple[int, int, int]] = []
        self._starting: dict[int, tuple[int, int, int]] = {}
        self._stopping: dict[int, tuple[int, int, int]] = {}
        self.add(0, 0, steps)

    def add(self, height: int, start: int, stop: int) -> None:
        if start == stop:
            return
        before, after = self._stopping.get(start), self._starting.get(stop)
        if before and before[0] == height:
            start = self._remove(before)[1]
        if after and after[0] == height:
            stop = self._remove(after)[2]
        stretch = self._starting[start] = self._stopping[stop] = height, start, stop
        heapq.heappush(self._heap, stretch)

    def take_lowest(self) -> tuple[int, int, int]:
        while True:
            stretch = heapq.heappop(self._heap)
            if self._starting.get(stretch[1]) is stretch:  # Otherwise it has merged with a neighbour.
                return self._remove(stretch)

    def lower_neighbour(self, start: int, stop: int) -> int:
        return min(filter(None, (self._stopping.get(start), self._starting.get(stop))))[0]

    def _remove(self, stretch: tuple[int, int, int]) -> tuple[int, int, int]:
        del self._starting[stretch[1]], self._stopping[stretch[2]]
        return stretch
