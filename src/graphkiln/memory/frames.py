"""Frame layout: gives buffers symbolic offsets in a block that is allocated at run time, once sizes are known."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from graphkiln.ir.symbolic import Size
from graphkiln.memory.buffers import Lifetime, aligned


def lay_out_frame(buffers: Sequence[Lifetime]) -> tuple[list[Size], Size]:
    """Each buffer's offset, and the bytes of all. Those of one size that never live together share a place."""
    places: dict[Size, list[tuple[int, int]]] = defaultdict(list)  # heaps of (last phase, a buffer that lies there)
    offsets: list[Size] = [0] * len(buffers)
    total: Size = 0
    for number in sorted(range(len(buffers)), key=lambda number: buffers[number].first):
        nbytes, first, last = buffers[number]
        if (taken := places[nbytes]) and taken[0][0] < first:
            offsets[number] = offsets[heapq.heappop(taken)[1]]
        else:
            offsets[number] = total
            total += aligned(nbytes)
        heapq.heappush(taken, (last, number))
    return offsets, total
