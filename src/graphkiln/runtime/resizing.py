"""Data-dependent sizes, here called late sizes.

A run stops where one becomes known, allocates the buffers that need it in a frame outside the arena, and goes on with a
schedule for the steps up to the next stop.
"""

import ctypes
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.symbolic import evaluate
from graphkiln.memory.problem import round_up
from graphkiln.runtime.plan import CallStep, JumpStep, KernelStep, LabelStep, OutputStep, Plan, ResizeStep, ReturnStep

_SLACK_BYTES = 320  # to align a frame, and for kernels that read past an end
Memory = TypeVar("Memory")
Frame = NDArray[np.uint8]


class Segment(NamedTuple):
    """The steps that a run can reach from one of them before it has to stop for a size."""

    entry: int
    steps: list[int]
    late_sizes: list[str]  # those that its steps use


def calls_by_function(plan: Plan) -> dict[int, list[int]]:
    """The numbers of the steps that call each label."""
    calls: dict[int, list[int]] = {}
    for number, step in enumerate(plan.steps):
        if isinstance(step, CallStep):
            calls.setdefault(step.label, []).append(number)
    return calls


def segment_from(plan: Plan, entry: int) -> Segment:
    if not (late := plan.late_sizes):
        return Segment(entry, list(range(len(plan.steps))), [])
    labels = {step.label: number for number, step in enumerate(plan.steps) if isinstance(step, LabelStep)}
    calls, reached, pending = calls_by_function(plan), set(), [entry]
    while pending:
        if (number := pending.pop()) in reached or number == len(plan.steps):
            continue
        reached.add(number)
        match step := plan.steps[number]:
            case JumpStep():
                pending += map(labels.__getitem__, step.labels)
            case CallStep():
                pending.append(labels[step.label])
            case ReturnStep():
                pending += (site + 1 for site in calls[step.label])
            case _ if not isinstance(step, ResizeStep | OutputStep):
                pending.append(number + 1)
    steps = [plan.steps[number] for number in reached]
    tiles = (plan.tiles[x.number] for s in steps if isinstance(s, KernelStep) for x in s.locations if x.space == "tile")
    used = symbols_in((*tiles, *(member.locations if isinstance(member, ResizeStep) else member for member in steps)))
    return Segment(entry, sorted(reached), sorted(late.keys() & {symbol.name for symbol in used}))


class _Level(NamedTuple):
    depth: int
    sizes: dict[str, int]
    frames: dict[int, tuple[Frame, ...]]  # the latest two of each register


class LateSizes:
    """The values of one run's sizes, and the frames allocated for them. A call's own are dropped when it returns."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._levels = [_Level(0, dict(sizes), {})]

    @property
    def sizes(self) -> dict[str, int]:
        return self._levels[-1].sizes

    def resize(self, step: ResizeStep, depth: int, sources: list[int]) -> int | None:
        """Gives the address of the new frame. `depth` grows with each unfinished call."""
        while self._levels[-1].depth > depth:
            self._levels.pop()
        if self._levels[-1].depth < depth:
            self._levels.append(_Level(depth, dict(self.sizes), {}))
        _, sizes, frames = self._levels[-1]
        read = [ctypes.c_int64.from_address(address).value for address in sources]
        sizes.update(zip(map(str, step.symbols), read or [evaluate(x, sizes) for x in step.values], strict=True))
        if step.frame is None:
            return None
        frame = new_frame(_host_bytes, evaluate(step.frame_bytes, sizes))
        frames[step.frame] = frame, *frames.get(step.frame, ())[:1]
        return round_up(frame.ctypes.data)


def _host_bytes(nbytes: int) -> Frame:
    return np.empty(nbytes + _SLACK_BYTES, np.uint8)


def new_frame(allocate: Callable[[int], Memory], nbytes: int) -> Memory:
    try:
        return allocate(nbytes)
    except (MemoryError, ValueError, OverflowError, RuntimeError, TypeError):  # PyTorch raises the last two.
        raise MemoryError(f"graphkiln could not allocate {nbytes:,} bytes for a size that data decides.") from None
