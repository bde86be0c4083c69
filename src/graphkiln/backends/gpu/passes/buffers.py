"""Adjusts buffer lifetimes for a GPU: accumulators are zeroed together, and reuse waits so that streams overlap."""

import itertools

from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE
from graphkiln.ir.ops.regions import KERNEL
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of
from graphkiln.memory.buffers import Buffers, Lifetime, Location, Step

_ALIGNMENT = 256
_SPARE_PHASES = 6
_SPARE_SHARE = 16  # Only buffers under this fraction of the peak are left idle.


def _aligned(nbytes: Size) -> Size:
    return ceil_divide(nbytes, _ALIGNMENT) * _ALIGNMENT


def _accumulators(step: Step) -> list[int]:
    body = step.node.attrs["body"]
    results = zip(body.outputs, step.locations[len(body.parameters) :], strict=True)
    return [home.number for node, home in results if node.op is BLOCK_REDUCE and node.attrs["block"] == ALL_ROWS]


def gather_accumulators(buffers: Buffers) -> None:
    """Makes one buffer of those in a block of kernels, or in a chunk loop. It is zeroed when they start."""
    moved: dict[int, Location] = {}
    for _, members in itertools.groupby(buffers.steps, lambda step: step.node.attrs.get("loop")):
        steps = list(members)
        is_run = steps[0].node.op is KERNEL
        if numbers := [number for step in steps if is_run for number in _accumulators(step)]:
            home, last = Location("arena", len(buffers.arena)), max(buffers.arena[number].last for number in numbers)
            for number in numbers:
                moved[number] = home
                home = home._replace(offset=home.offset + _aligned(buffers.arena[number].nbytes))
                buffers.arena[number] = buffers.arena[number]._replace(nbytes=0)
            buffers.arena.append(Lifetime(home.offset, steps[0].phase, last))
    for step in buffers.steps:
        step.locations = [moved.get(home.number, home) if home.space == "arena" else home for home in step.locations]


def with_room_for_streams(buffers: Buffers) -> Buffers:
    """A buffer that is reused at once makes its new kernel wait for the old ones, whatever their streams."""
    changes = [0] * (2 + max((lifetime.last for lifetime in buffers.arena), default=0))
    for nbytes, first, last in buffers.arena:
        changes[first] += hint_of(nbytes)
        changes[last + 1] -= hint_of(nbytes)
    small = max(max(itertools.accumulate(changes)) // _SPARE_SHARE, 1 << 16)
    buffers.arena = [
        Lifetime(_aligned(nbytes), first, last + _SPARE_PHASES * (hint_of(nbytes) <= small))
        for nbytes, first, last in buffers.arena
    ]
    return buffers
