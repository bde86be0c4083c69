"""Checks a placement. It shares no logic with the solver, so that one mistake cannot fool both."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

from graphkiln.memory.offsets import Buffer, Placement


class PlacementError(ValueError):
    """A placement that would corrupt memory."""


def check_placement(buffers: Sequence[Buffer], placement: Placement, alignment: int = 64) -> None:
    """Raises unless every buffer is aligned, inside the arena and apart from those alive with it."""
    offsets = placement.offsets
    if len(offsets) != len(buffers):
        raise PlacementError(f"There are {len(buffers)} buffers but {len(offsets)} offsets.")

    def end(index: int) -> int:
        return offsets[index] + buffers[index].size

    def describe(index: int) -> str:
        steps = f"steps {buffers[index].first} to {buffers[index].last}"
        return f"buffer {index} (bytes {offsets[index]} to {end(index)}, {steps})"

    live: list[tuple[int, int]] = []  # (offset, index), sorted. These are disjoint, so neighbours suffice.
    deaths: list[tuple[int, int]] = []
    for index, buffer in sorted(enumerate(buffers), key=lambda pair: pair[1].first):
        if offsets[index] % alignment:
            raise PlacementError(f"The offset of {describe(index)} is not a multiple of {alignment}.")
        if offsets[index] < 0 or end(index) > placement.height:
            raise PlacementError(f"The arena of {placement.height} bytes does not hold {describe(index)}.")
        if not buffer.size:
            continue
        while deaths and deaths[0][0] < buffer.first:
            _, dead = heapq.heappop(deaths)
            del live[bisect_left(live, (offsets[dead], dead))]
        position = bisect_left(live, (offsets[index], index))
        for other_offset, other in live[max(position - 1, 0) : position + 1]:
            if other_offset < end(index) and offsets[index] < end(other):
                raise PlacementError(f"The placement overlaps {describe(other)} with {describe(index)}.")
        live.insert(position, (offsets[index], index))
        heapq.heappush(deaths, (buffer.last, index))
