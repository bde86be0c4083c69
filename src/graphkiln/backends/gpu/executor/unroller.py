"""Evaluates a plan's control flow on the host until a branch depends on device data, so counted loops unroll.

The kernels passed on the way form a trace, which can be captured as one CUDA graph.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from graphkiln.ir.ops.chunks import in_chunk
from graphkiln.ir.symbolic import Size
from graphkiln.memory.buffers import Location
from graphkiln.runtime.plan import (
    FIRST_CHECK_CODE,
    CallStep,
    JumpStep,
    KernelStep,
    LabelStep,
    MoveStep,
    Plan,
    ReturnStep,
)

# A run's addresses are those of the arena and the literals, then the caller's, then those of frames.
ARENA, LITERALS, FIRST_CALLER = 0, 1, 2
NUMBER = -2  # the base of what is no address
_LONGEST = 4096  # steps


class Place(NamedTuple):
    """An address, as the number of one of the run's base addresses and an offset in bytes."""

    base: int
    offset: int


class Position(NamedTuple):
    """The state of the control flow: the next step, the registers and the call stack."""

    step: int
    registers: tuple[Place, ...]
    calls: tuple["Position", ...] = ()  # where each unfinished call goes on

    def with_registers(self, values: dict[int, Place]) -> "Position":
        return self._replace(registers=tuple(values.get(n, place) for n, place in enumerate(self.registers)))


class Placed(NamedTuple):
    step: KernelStep
    places: tuple[Place, ...]
    chunk: int  # the trip of its chunk loop


class Unroller:
    def __init__(self, plan: Plan, offsets: Sequence[int], literal_offsets: Sequence[int]) -> None:
        self._steps, self._offsets, self._literal_offsets = plan.steps, offsets, literal_offsets
        self._labels = {step.label: number for number, step in enumerate(plan.steps) if isinstance(step, LabelStep)}
        self._loops = plan.chunk_loops()
        self.start = Position(0, (Place(NUMBER, 0),) * plan.registers)

    def place(self, location: Location, at: Position, size: Callable[[Size], int]) -> Place:
        space, number, offset = location.space, location.number, size(location.offset)
        if space in ("pointer", "register"):
            return Place(at.registers[number].base, at.registers[number].offset + offset)
        if space == "arena":
            return Place(ARENA, self._offsets[number] + offset)
        if space == "literal":
            return Place(LITERALS, self._literal_offsets[number] + offset)
        if space == "caller":
            return Place(FIRST_CALLER + number, offset)
        return Place(NUMBER, FIRST_CHECK_CODE - number if space == "check" else offset)

    def jumped(self, at: Position, choice: int) -> Position:
        step = self._steps[at.step]
        assert isinstance(step, JumpStep)
        return at._replace(step=self._labels[step.labels[choice if 0 <= choice < len(step.labels) else -1]])

    def trace(self, at: Position, size: Callable[[Size], int]) -> tuple[list[list[Placed]], Position]:
        """The blocks of kernels that come next, one for each trip of a chunk loop, and the step that ends them."""
        blocks: list[list[Placed]] = []
        walked, has_checks = 0, False
        while at.step < len(self._steps) and walked < _LONGEST:
            step, walked = self._steps[at.step], walked + 1
            places = [] if isinstance(step, KernelStep) else [self.place(x, at, size) for x in step.locations]
            following = at._replace(step=at.step + 1)
            match step:
                case KernelStep():
                    count, _ = self._loops.get(at.step, (1, None))
                    kernels = list(self._kernels_from(at.step))
                    blocks += ([self._placed(x, at, size, chunk) for x in kernels] for chunk in range(size(count)))
                    has_checks |= any(x.space == "check" for kernel in kernels for x in kernel.locations)
                    at, walked = at._replace(step=at.step + len(kernels)), walked + len(kernels)
                case LabelStep():
                    at = following
                case MoveStep():
                    at = following.with_registers(dict(zip(step.registers, places, strict=True)))
                case CallStep():
                    entry = Position(self._labels[step.label], at.registers, (*at.calls, following._replace(calls=())))
                    at = entry.with_registers(dict(zip(step.registers, places, strict=True)))
                case ReturnStep():
                    at = at.calls[-1]._replace(calls=at.calls[:-1])
                case JumpStep() if not places or (places[0].base == NUMBER and not has_checks):
                    at = self.jumped(at, places[0].offset if places else 0)
                case _:
                    break
        return blocks, at

    def _kernels_from(self, first: int) -> Iterator[KernelStep]:
        """Up to a step of another kind, or the edge of a chunk loop."""
        loop = getattr(self._steps[first], "loop", 0)
        for step in itertools.islice(self._steps, first, None):
            if not isinstance(step, KernelStep) or step.loop != loop:
                return
            yield step

    def _placed(self, step: KernelStep, at: Position, size: Callable[[Size], int], chunk: int) -> Placed:
        size = in_chunk(size, chunk) if step.loop != 0 else size
        return Placed(step, tuple(self.place(location, at, size) for location in step.locations), chunk)
