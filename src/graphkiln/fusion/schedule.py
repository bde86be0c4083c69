"""List scheduling of tile groups, in program order except that a group that frees memory runs as early as it can."""

import heapq
from collections import Counter

from graphkiln.fusion.tile_groups import TileGroup
from graphkiln.fusion.topological_order import Ordered
from graphkiln.ir import Node
from graphkiln.ir.ops.collectives import WAIT, is_call
from graphkiln.ir.symbolic import Symbol
from graphkiln.passes.lifetimes import typical_bytes

_NEGLIGIBLE_BYTES = 256  # An optimizer's scalars must not hold back the update that needs them.


def schedule(groups: list[TileGroup]) -> list[TileGroup]:
    numbers: dict[Ordered, int] = {group: number for number, group in enumerate(groups)}
    makers = {value: group for group in groups for value in group.values}
    reads = {group: {x for x in group.reads if makers.get(x, group) is not group} for group in groups}
    readers: dict[Node, set[TileGroup]] = {}
    followers: dict[Ordered, list[TileGroup]] = {group: [] for group in groups}
    loops: dict[Symbol | None, list[TileGroup]] = {}
    for group in groups:
        loops.setdefault(group.loop, []).append(group)
        for value in reads[group]:
            readers.setdefault(value, set()).add(group)
        for need in group.needs:
            followers[need].append(group)
    growth = Counter(
        {group: sum(typical_bytes(value) for value in group.values if value in readers) for group in groups}
    )
    for value, remaining in readers.items():
        if len(remaining) == 1:
            growth[next(iter(remaining))] -= typical_bytes(value)
    waiting = {group: len(group.needs) for group in groups}
    ready: list[tuple[bool, bool, int]] = []
    started: set[Symbol | None] = set()

    def offer(group: TileGroup) -> None:
        if waiting[group] == 0:
            keeps_its_place = growth[group] > _NEGLIGIBLE_BYTES or any(is_call(x, WAIT) for x in group.values)
            heapq.heappush(ready, (group.loop not in started, keeps_its_place, numbers[group]))

    for group in groups:
        offer(group)
    order: dict[TileGroup, None] = {}
    while ready:
        if (group := groups[heapq.heappop(ready)[-1]]) in order:
            continue
        order[group] = None
        if group.loop and group.loop not in started:  # Nothing else runs until the loop's end.
            started.add(group.loop)
            for member in loops[group.loop]:
                offer(member)
        for value in reads[group]:
            readers[value].remove(group)
            if len(readers[value]) == 1:
                (last,) = readers[value]
                growth[last] -= typical_bytes(value)
                offer(last)
        for follower in followers[group]:
            waiting[follower] -= 1
            offer(follower)
    return list(order)
