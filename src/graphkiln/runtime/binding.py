"""A plan at concrete sizes: offsets in the arena, and the task table."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from graphkiln.ir.symbolic import Size, evaluate
from graphkiln.memory.buffers import Location
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, aligned
from graphkiln.runtime.table import (
    ARENA_SLOT,
    FIRST_FREE_SLOT,
    SCRATCH_SLOT,
    STATUS_SLOT,
    ZERO_SLOT,
    Argument,
    Barrier,
    Call,
    Commit,
    Host,
    Launch,
    Task,
)

FIRST_CHECK_CODE = 1 << 40  # Codes count down from here, so that the highest is the earliest failure.
_CHUNK_CYCLES = 1500  # Less work than this does not repay handing it to another thread.
_CHUNKS_PER_THREAD = 8


@dataclass(frozen=True)
class Addresses:
    functions: Sequence[int]  # of each of the plan's codes
    literals: Sequence[int]


class Schedule:
    """Builds the tasks. `pieces` has each launch and host op on its own, with the kernels that it runs."""

    def __init__(self, plan: Plan, addresses: Addresses, offsets: Sequence[int], size: Callable[[Size], int]) -> None:
        self.tasks: list[Task] = []
        self.pieces: list[tuple[Launch | Host, list[KernelStep]]] = []
        self._plan, self._addresses, self._offsets, self._threads = plan, addresses, offsets, plan.threads
        self._size = size
        self._figures = cache(self._code_figures)
        self._chain: list[Call] = []
        self._needs_commit = bool(plan.errors)
        for _, members in itertools.groupby(enumerate(plan.steps), lambda member: member[1].phase):
            self._add_phase(list(members))
        self._end_chain()

    def argument(self, location: Location) -> Argument:
        space, number, offset = location
        if space == "arena":
            return Argument(ARENA_SLOT, self._offsets[number] + self._size(offset))
        if space == "caller":
            return Argument(FIRST_FREE_SLOT + number)
        return Argument(
            ZERO_SLOT, self._addresses.literals[number] if space == "literal" else FIRST_CHECK_CODE - number
        )

    def _add_phase(self, members: list[tuple[int, KernelStep | HostStep]]) -> None:
        steps = [step for _, step in members if isinstance(step, KernelStep)]
        if not steps:
            self._end_chain()
            self.tasks.append(host := Host(members[0][0]))
            self.pieces.append((host, []))
            return
        if self._needs_commit and any(step.writes_state for step in steps):
            # Checks never share a phase with a write: every write waits for all of them.
            self._end_chain()
            self.tasks.append(Commit())
            self._needs_commit = False
        groups = [[step] for step in steps] if steps[0].tiles is None else [steps]
        found = [(self._launch(group), group) for group in groups]
        self.pieces += found
        launches = [launch for launch, _ in found if launch.tiles]
        small = [launch for launch in launches if launch.chunks == 1 and steps[0].tiles is None]
        whole_calls = [Call(each.calls[0].address, each.calls[0].arguments, each.tiles) for each in small]
        if len(small) == len(launches):
            self._chain += whole_calls  # One thread runs these in order, so they need no barriers.
            return
        self._end_chain()
        self.tasks += [launch for launch in launches if launch.chunks > 1 or not small]
        self._chain = whole_calls
        self._end_chain(always_barrier=True)

    def _end_chain(self, always_barrier: bool = False) -> None:
        if self._chain:
            self.tasks.append(Launch(tuple(self._chain), 1, 1))
        if self._chain or always_barrier:
            self.tasks.append(Barrier())
        self._chain = []

    def _code_figures(self, number: int, values: tuple[int, ...]) -> tuple[int, ...]:
        code = self._plan.codes[number]
        sizes = dict(zip(code.symbols, values, strict=True))
        return tuple(evaluate(each, sizes) for each in (code.units, code.cycles))

    def _launch(self, steps: list[KernelStep]) -> Launch:
        region_tiles = None if steps[0].tiles is None else self._size(steps[0].tiles)
        slices: dict[Location, Argument] = {}
        reserved = 0
        for location, nbytes in self._plan.slices(steps, self._size).items():
            # Kernels address the whole value, so the base moves back by one slice for each tile.
            slices[location] = Argument(SCRATCH_SLOT, reserved, -nbytes)
            reserved += aligned(nbytes)
        calls, tiles, cycles = [], 0, 0
        for step in steps:
            values = tuple(map(self._size, step.sizes))
            units, step_cycles = self._figures(step.code, values)
            arguments = (
                *(slices.get(each) or self.argument(each) for each in step.locations),
                *(Argument(ZERO_SLOT, value) for value in values),
                Argument(SCRATCH_SLOT, reserved),
                Argument(STATUS_SLOT),
            )
            tiles = units if region_tiles is None else region_tiles
            calls.append(Call(self._addresses.functions[step.code], arguments, units // max(tiles, 1)))
            cycles += step_cycles
        chunks = min(tiles, cycles // _CHUNK_CYCLES, self._threads * _CHUNKS_PER_THREAD)
        if self._threads < chunks < tiles:
            chunks -= chunks % self._threads
        return Launch(tuple(calls), tiles, max(chunks, 1) if self._threads > 1 else 1)
