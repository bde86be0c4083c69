"""Gives each buffer an offset in one arena, so that buffers alive at the same step never overlap."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]

_FIRST_FIT_LIMIT = 4000  # First fit takes quadratic time.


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
    offsets: tuple[int, ...]
    height: int


def lower_bound(buffers: Sequence[Buffer]) -> int:
    """The most bytes alive at one step. No placement is lower."""
    return _Problem.of(buffers, alignment=1).peak()


def place(buffers: Sequence[Buffer], alignment: int = 64) -> Placement:
    """The lowest placement that any strategy finds. Sizes are rounded up to `alignment`."""
    occupying = [index for index, buffer in enumerate(buffers) if buffer.size]
    offsets = np.zeros(len(buffers), np.int64)
    if not occupying:
        return Placement(tuple(offsets.tolist()), 0)
    problem = _Problem.of([buffers[index] for index in occupying], alignment)
    bound, lowest = problem.peak(), np.iinfo(np.int64).max
    for candidate in _candidates(problem):
        height = int((candidate + problem.sizes).max())
        if height < lowest:
            offsets[occupying], lowest = candidate, height
        if height == bound:
            break
    return Placement(tuple(offsets.tolist()), lowest)


class Stacking:
    """Which buffer rests on which in a placement. That order stays valid for any sizes."""

    def __init__(self, buffers: Sequence[Buffer], placement: Placement, alignment: int = 64) -> None:
        self._alignment = alignment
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
        count, alignment = len(self._supports), self._alignment
        if len(sizes) != count or min(sizes, default=0) < 0:
            raise ValueError(f"Expected {count} sizes, none of them negative.")
        offsets, ends = [0] * count, [0] * (count + 1)
        for index, supports in self._supports:
            offsets[index] = offset = max(map(ends.__getitem__, supports))
            ends[index] = offset + _round_up(sizes[index], alignment)
        return Placement(tuple(offsets), max(ends))


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment


@dataclass(frozen=True)
class _Problem:
    """Buffers as columns. Lifetimes exclude their stops, and count only steps at which something changes."""

    sizes: _Integers
    starts: _Integers
    stops: _Integers

    @staticmethod
    def of(buffers: Sequence[Buffer], alignment: int) -> "_Problem":
        sizes = np.array([_round_up(buffer.size, alignment) for buffer in buffers], np.int64)
        steps = [buffer.first for buffer in buffers] + [buffer.last + 1 for buffer in buffers]
        starts, stops = np.unique(steps, return_inverse=True)[1].reshape(2, len(buffers))
        return _Problem(sizes, starts, stops)

    def peak(self) -> int:
        changes = np.zeros(self.stops.max(initial=0) + 1, np.int64)
        np.add.at(changes, self.starts, self.sizes)
        np.subtract.at(changes, self.stops, self.sizes)
        return int(changes.cumsum().max())


def _candidates(problem: _Problem) -> Iterator[_Integers]:
    """Offsets from each strategy, those most likely to reach the bound first."""
    sizes, lengths = problem.sizes, problem.stops - problem.starts
    yield _fill_valleys(problem, np.lexsort((-sizes, -lengths)))
    largest_first = np.lexsort((-lengths, -sizes))
    if len(sizes) <= _FIRST_FIT_LIMIT:
        yield _first_fit(problem, largest_first)
    yield _fill_valleys(problem, np.argsort(-sizes.astype(float) * lengths, kind="stable"))


def _first_fit(problem: _Problem, order: _Integers) -> _Integers:
    """Puts each buffer in turn into the lowest gap that holds it."""
    sizes, starts, stops = problem.sizes[order], problem.starts[order], problem.stops[order]
    bottoms, tops = np.zeros_like(sizes), np.zeros_like(sizes)
    for count, (size, start, stop) in enumerate(zip(sizes.tolist(), starts, stops, strict=True)):
        rivals = ((starts[:count] < stop) & (stops[:count] > start)).nonzero()[0]
        # Sorted apart, the k-th top lies below the next bottom only where nothing covers the space between.
        floors, ceilings = tops[rivals], bottoms[rivals]
        floors.sort()
        ceilings.sort()
        offset = 0
        if len(rivals) and ceilings[0] < size:
            gaps = (ceilings[1:] - floors[:-1] >= size).nonzero()[0]
            offset = floors[gaps[0] if len(gaps) else -1]
        bottoms[count], tops[count] = offset, offset + size
    return bottoms[np.argsort(order)]


def _fill_valleys(problem: _Problem, order: _Integers) -> _Integers:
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
    """The height reached at each step, as level stretches (height, start, stop)."""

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
