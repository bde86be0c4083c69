"""Verifies a placement. It shares no logic with the solver, so that one mistake cannot fool both."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from graphkiln.memory.constraints import Constraints
from graphkiln.memory.offsets import Buffer, Placement


class PlacementError(ValueError):
    """A placement that would corrupt memory."""


def check_placement(
    buffers: Sequence[Buffer], placement: Placement, alignment: int = 64, constraints: Constraints | None = None
) -> None:
    """Raises unless every buffer is aligned, inside the arena and apart from those alive with it."""
    offsets = placement.offsets
    if len(offsets) != len(buffers):
        raise PlacementError(f"There are {len(buffers)} buffers but {len(offsets)} offsets.")
    for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        if offset % alignment:
            described = _describe(buffers, offsets, index)
            raise PlacementError(f"The offset of {described} is not a multiple of {alignment}.")
        if offset < 0 or offset + buffer.size > placement.height:
            described = _describe(buffers, offsets, index)
            raise PlacementError(f"The arena of {placement.height} bytes does not hold {described}.")
    if constraints is None:
        overlap = _overlap_in_sequence(buffers, offsets)
    else:
        _check_groups(buffers, offsets, alignment, constraints)
        overlap = _overlap_under_constraints(buffers, offsets, constraints)
    if overlap:
        one, other = (_describe(buffers, offsets, index) for index in overlap)
        raise PlacementError(f"The placement overlaps {one} with {other}.")


def _describe(buffers: Sequence[Buffer], offsets: Sequence[int], index: int) -> str:
    buffer, offset = buffers[index], offsets[index]
    return f"buffer {index} (bytes {offset} to {offset + buffer.size}, steps {buffer.first} to {buffer.last})"


def _overlap_in_sequence(buffers: Sequence[Buffer], offsets: Sequence[int]) -> tuple[int, int] | None:
    live: list[tuple[int, int]] = []  # (offset, index), sorted. These are disjoint, so neighbours suffice.
    deaths: list[tuple[int, int]] = []
    for index, buffer in sorted(enumerate(buffers), key=lambda pair: pair[1].first):
        if not buffer.size:
            continue
        while deaths and deaths[0][0] < buffer.first:
            _, dead = heapq.heappop(deaths)
            del live[bisect_left(live, (offsets[dead], dead))]
        position = bisect_left(live, (offsets[index], index))
        for other_offset, other in live[max(position - 1, 0) : position + 1]:
            if -buffer.size < offsets[index] - other_offset < buffers[other].size:
                return other, index
        live.insert(position, (offsets[index], index))
        heapq.heappush(deaths, (buffer.last, index))
    return None


def _check_groups(buffers: Sequence[Buffer], offsets: Sequence[int], alignment: int, constraints: Constraints) -> None:
    for group in constraints.aliases:
        if len({offsets[member] for member in group}) > 1:
            raise PlacementError(f"The aliases {list(group)} do not share one offset.")
    for group in constraints.contiguous:
        for below, above in pairwise(group):
            if not 0 <= offsets[above] - offsets[below] - buffers[below].size < alignment:
                raise PlacementError(f"Buffer {above} does not start where buffer {below} ends.")


def _overlap_under_constraints(
    buffers: Sequence[Buffer], offsets: Sequence[int], constraints: Constraints
) -> tuple[int, int] | None:
    """Sweeps the addresses, and compares each pair of buffers that share a byte."""
    aliases = [{index} for index in range(len(buffers))]
    for group in constraints.aliases:
        merged = set[int]().union(*(aliases[member] for member in group))
        for member in merged:
            aliases[member] = merged
    ancestors = _ancestors(constraints)

    def ends_before(one: int, other: int) -> bool:
        born, dies = buffers[one].first, buffers[one].last
        repeats = [end for start, end in constraints.loops if born < start <= dies < end]
        if not ancestors:
            return max([dies, *repeats]) < buffers[other].first
        users = born, dies, *repeats, *constraints.other_users.get(one, ())
        return all(ancestors[buffers[other].first] >> user & 1 for user in users)

    covering: list[int] = []
    for index in sorted((n for n, buffer in enumerate(buffers) if buffer.size), key=offsets.__getitem__):
        covering = [other for other in covering if offsets[other] + buffers[other].size > offsets[index]]
        for other in covering:
            if not (other in aliases[index] or ends_before(other, index) or ends_before(index, other)):
                return other, index
        covering.append(index)
    return None


def _ancestors(constraints: Constraints) -> list[int]:
    """For each task, one bit for every task that is sure to have finished when it starts."""
    ancestors: list[int] = []
    finished_on: dict[int, int] = {}
    for number, task in enumerate(constraints.tasks):
        finished = finished_on.get(task.stream, 0)
        for parent in task.waits_for:
            finished |= ancestors[parent] | 1 << parent
        ancestors.append(finished)
        finished_on[task.stream] = finished | 1 << number
    return ancestors
