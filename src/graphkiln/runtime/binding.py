"""A plan at concrete sizes: offsets in the arena, and the task table."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from graphkiln.ir.symbolic import Size, evaluate
from graphkiln.memory.buffers import Location
from graphkiln.runtime.plan import (
    CallStep,
    HostStep,
    JumpStep,
    KernelStep,
    LabelStep,
    MoveStep,
    Plan,
    ReturnStep,
    aligned,
)
from graphkiln.runtime.profiler import Stopwatch
from graphkiln.runtime.registers import Registers, address_of, store
from graphkiln.runtime.resizing import Segment, calls_by_function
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
    Jump,
    Label,
    Launch,
    Switch,
    Table,
    Task,
)

FIRST_CHECK_CODE = 1 << 40  # Codes count down from here, so that the highest is the earliest failure.
_CHUNK_CYCLES = 1500  # Less work than this does not repay handing it to another thread.
_CHUNKS_PER_THREAD = 8


@dataclass(frozen=True)
class Addresses:
    functions: Sequence[int]  # of each of the plan's codes
    literals: Sequence[int]


def launched_together(plan: Plan, numbers: Iterable[int]) -> dict[int, list[KernelStep]]:
    """The kernels among these steps, by the number of the first of each launch. A tiled region is one launch."""
    groups: dict[int, list[KernelStep]] = {}
    latest: list[KernelStep] = []
    for number in numbers:
        if isinstance(step := plan.steps[number], KernelStep):
            if step.tiles is None or not latest or latest[0].phase != step.phase:
                latest = groups[number] = []
            latest.append(step)
    return groups


class Schedule:
    """Builds the tasks for one segment. `pieces` has each launch on its own, with the kernels that it runs."""

    def __init__(
        self,
        plan: Plan,
        addresses: Addresses,
        offsets: Sequence[int],
        size: Callable[[Size], int],
        segment: Segment,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.tasks: list[Task] = []
        self.pieces: list[tuple[Launch, list[KernelStep]]] = []
        self.size, self.registers = size, Registers(plan)
        self._plan, self._addresses, self._offsets, self._threads = plan, addresses, offsets, plan.threads
        self._stopwatch, self._calls = stopwatch, calls_by_function(plan) if plan.call_depth else {}
        self._figures = cache(self._code_figures)
        self._chain = [self.registers.clear_stack()] if plan.call_depth and not segment.entry else []
        self._chain_cycles = 0
        self._needs_commit = bool(plan.errors)
        if segment.entry:
            self.tasks.append(Jump(("step", segment.entry)))
        for _, members in itertools.groupby(segment.steps, lambda number: plan.steps[number].phase):
            numbers = list(members)
            if numbers[0] == segment.entry != 0 or isinstance(plan.steps[numbers[0] - 1], CallStep):
                self._add_task(Label(("step", numbers[0])))
            if isinstance(plan.steps[numbers[0]], KernelStep):
                self._add_kernels(numbers)
            else:
                self._add_step(numbers[0])
        self._add_task(Label(("step", len(plan.steps))))
        self.table = Table(self.tasks, len(plan.callers))

    def argument(self, location: Location) -> Argument:
        space, number, offset = location
        if space == "arena":
            return Argument(ARENA_SLOT, self._offsets[number] + self.size(offset))
        if space == "caller":
            return Argument(FIRST_FREE_SLOT + number, self.size(offset))
        if space == "pointer":
            return Argument(self.registers.first + number, self.size(offset))
        if space == "register":
            return address_of(self.registers.first + number)
        if space == "check":
            return Argument(ZERO_SLOT, FIRST_CHECK_CODE - number)
        return Argument(ZERO_SLOT, self.size(offset) + (self._addresses.literals[number] if space == "literal" else 0))

    def _add_task(self, task: Task) -> None:
        self._end_chain(needs_barrier=False)
        self.tasks.append(task)

    def _add_step(self, number: int) -> None:
        registers = self.registers
        step = self._plan.steps[number]
        arguments = list(map(self.argument, step.locations))
        match step:
            case LabelStep():
                self._add_task(Label(step.label))
            case JumpStep():
                self._add_task(Switch(arguments[0], step.labels) if arguments else Jump(step.labels[0]))
            case MoveStep():
                self._chain.append(store(registers.slots_of(step.registers, arguments)))
            case CallStep():
                site = bisect_left(self._calls[step.label], number)
                self._chain += registers.push(site, registers.slots_of(step.registers, arguments))
                self._add_task(Jump(step.label))
            case ReturnStep():
                self._chain += registers.pop()
                sites = tuple(("step", each + 1) for each in self._calls[step.label])
                self._add_task(Switch(address_of(registers.returning), sites))
            case _:
                self._add_task(Host(number))
                if not isinstance(step, HostStep):
                    self._add_task(Jump(("step", len(self._plan.steps))))

    def _add_kernels(self, numbers: list[int]) -> None:
        """One phase."""
        groups = launched_together(self._plan, numbers)
        if self._needs_commit and any(step.writes_state for steps in groups.values() for step in steps):
            # Checks never share a phase with a write: every write waits for all of them.
            self._add_task(Commit())
            self._needs_commit = False
        found = [(self._launch(steps), steps) for steps in groups.values()]
        self.pieces += found
        if self._stopwatch:
            self._end_chain()
            for number, (launch, _) in zip(groups, found, strict=True):
                self.tasks += self._stopwatch.around(launch, number)
            return
        launches = [launch for launch, _ in found if launch.tiles]
        small = [launch for launch in launches if launch.chunks == 1 and found[0][1][0].tiles is None]
        if len(small) < len(launches):
            self._end_chain()
            self.tasks += [launch for launch in launches if launch.chunks > 1 or not small]
        # One thread runs these in order, so they need no barriers.
        self._chain += (Call(each.calls[0].address, each.calls[0].arguments, each.tiles) for each in small)
        self._chain_cycles += sum(each.cycles for each in small)
        if len(small) < len(launches):
            self._end_chain(needs_barrier=False)
            self.tasks.append(Barrier())

    def _end_chain(self, needs_barrier: bool = True) -> None:
        if self._chain:
            self.tasks.append(Launch(tuple(self._chain), 1, 1, self._chain_cycles))
            self.tasks += [Barrier()] * needs_barrier
        self._chain, self._chain_cycles = [], 0

    def _code_figures(self, number: int, values: tuple[int, ...]) -> tuple[int, ...]:
        code = self._plan.codes[number]
        sizes = dict(zip(code.symbols, values, strict=True))
        return tuple(max(evaluate(each, sizes), 0) for each in (code.units, code.cycles))

    def _launch(self, steps: list[KernelStep]) -> Launch:
        region_tiles = None if steps[0].tiles is None else self.size(steps[0].tiles)
        slices: dict[Location, Argument] = {}
        reserved = 0
        for location, nbytes in self._plan.slices(steps, self.size).items():
            # Kernels address the whole value, so the base moves back by one slice for each tile.
            slices[location] = Argument(SCRATCH_SLOT, reserved, -nbytes)
            reserved += aligned(nbytes)
        calls, tiles, cycles = [], 0, 0
        for step in steps:
            values = tuple(map(self.size, step.sizes))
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
        return Launch(tuple(calls), tiles, max(chunks, 1) if self._threads > 1 else 1, cycles)
