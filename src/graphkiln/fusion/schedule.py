"""The order in which regions run: program order, except that whatever gives back memory runs as soon as it can."""

import heapq
from collections import Counter

from graphkiln.fusion.order import Ordered
from graphkiln.fusion.regions import Region
from graphkiln.ir import Node
from graphkiln.ir.ops.collectives import WAIT, is_call
from graphkiln.ir.symbolic import Symbol
from graphkiln.passes.lifetimes import typical_bytes

_NEGLIGIBLE_BYTES = 256  # An optimizer's scalars must not hold back the update that needs them.


def schedule(regions: list[Region]) -> list[Region]:
    numbers: dict[Ordered, int] = {region: number for number, region in enumerate(regions)}
    makers = {value: region for region in regions for value in region.values}
    reads = {
        region: {
            v
            for c in region.clusters
            for candidate in c.candidates
            for v in candidate.reads
            if makers.get(v, region) is not region
        }
        for region in regions
    }
    readers: dict[Node, set[Region]] = {}
    followers: dict[Ordered, list[Region]] = {region: [] for region in regions}
    loops: dict[Symbol | None, list[Region]] = {}
    for region in regions:
        loops.setdefault(region.loop, []).append(region)
        for value in reads[region]:
            readers.setdefault(value, set()).add(region)
        for need in region.needs:
            followers[need].append(region)
    growth = Counter(
        {region: sum(typical_bytes(value) for value in region.values if value in readers) for region in regions}
    )
    for value, remaining in readers.items():
        if len(remaining) == 1:
            growth[next(iter(remaining))] -= typical_bytes(value)
    waiting = {region: len(region.needs) for region in regions}
    ready: list[tuple[bool, bool, int]] = []
    started: set[Symbol | None] = set()

    def offer(region: Region) -> None:
        if waiting[region] == 0:
            keeps_its_place = growth[region] > _NEGLIGIBLE_BYTES or any(is_call(x, WAIT) for x in region.values)
            heapq.heappush(ready, (region.loop not in started, keeps_its_place, numbers[region]))

    for region in regions:
        offer(region)
    order: dict[Region, None] = {}
    while ready:
        if (region := regions[heapq.heappop(ready)[-1]]) in order:
            continue
        order[region] = None
        if region.loop and region.loop not in started:  # Nothing else runs until the loop's end.
            started.add(region.loop)
            for member in loops[region.loop]:
                offer(member)
        for value in reads[region]:
            readers[value].remove(region)
            if len(readers[value]) == 1:
                (last,) = readers[value]
                growth[last] -= typical_bytes(value)
                offer(last)
        for follower in followers[region]:
            waiting[follower] -= 1
            offer(follower)
    return list(order)
