"""Builds the CPU's tasks for a plan at concrete sizes, one segment between data-dependent sizes at a time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.backends.cpu.executor.partition import Grid, Group, Partition, chunk_count
from graphkiln.backends.cpu.executor.profiler import Stopwatch
from graphkiln.backends.cpu.executor.registers import address_of, store
from graphkiln.backends.cpu.executor.table import (
    Argument,
    ArgumentRows,
    Barrier,
    Commit,
    Host,
    Jump,
    KernelCall,
    Label,
    Launch,
    Switch,
    Table,
    Task,
)
from graphkiln.backends.cpu.executor.template import Template
from graphkiln.backends.cpu.executor.workspace import SCRATCH_SLOT, SHARED_SLOT
from graphkiln.ir.symbolic import Size
from graphkiln.memory.problem import round_up
from graphkiln.runtime.plan import CallStep, HostStep, JumpStep, KernelStep, LabelStep, MoveStep, ReturnStep
from graphkiln.runtime.resizing import Segment, calls_by_function

_SCRATCH_ROW = -2  # from the end of a kernel's arguments. A GEMM's block sizes come just before.


class Schedule:
    """An encoded task table, with the arguments of its host steps. One is cached for each set of sizes and threads."""

    def __init__(self, tasks: "Tasks") -> None:
        plan, self.size = tasks.template.plan, tasks.size
        self.table, self._stops = Table(tasks.tasks, len(plan.callers), tasks.rows), tasks.stops
        self.scratch_bytes, self.shared_bytes = tasks.partition.scratch_bytes, tasks.partition.shared_bytes

    def addresses(self, number: int, slots: memoryview) -> list[int]:
        """Where the locations of a step that returns to Python lie now."""
        return [slots[argument.slot] + argument.offset for argument in self._stops[number]]


class _Chunk(NamedTuple):
    """One trip of a chunk loop, with its own arguments. Steps outside loops count as a first trip."""

    number: int
    rows: ArgumentRows
    first_row: int  # of the template, for which `rows` begins
    shift: int  # from the template's rows to the table's


class Tasks:
    """Lists a segment's launches, barriers and jumps. `pieces` pairs each launch with the kernels that it runs."""

    def __init__(
        self,
        template: Template,
        offsets: Sequence[int],
        size: Callable[[Size], int],
        threads: int,
        segment: Segment,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.tasks: list[Task] = []
        self.pieces: list[tuple[Launch, list[KernelStep]]] = []
        self.stops: dict[int, list[Argument]] = {}
        self.template, self.size, self.rows = template, size, template.arguments(offsets, size)
        plan = self._plan = template.plan
        self._stopwatch, self._calls = stopwatch, calls_by_function(plan) if plan.call_depth else {}
        self.partition = Partition(plan, size, threads)
        self._later_rows: list[ArgumentRows] = []  # for the chunks after a loop's first
        self._row_count = len(self.rows)
        self._chain = [template.registers.clear_stack()] if plan.call_depth and not segment.entry else []
        self._chain_cycles = 0
        self._needs_commit = bool(plan.errors)
        if segment.entry:
            self.tasks.append(Jump(("step", segment.entry)))
        looped = range(0)
        for number in segment.steps:
            if number == segment.entry != 0 or isinstance(plan.steps[number - 1], CallStep):
                self._add_task(Label(("step", number)))
            if number in template.loops:
                count, looped = template.loops[number]
                self._add_loop(count, looped)
            elif number in template.phases and number not in looped:
                self._add_kernels(template.phases[number], _Chunk(0, self.rows, 0, 0))
            elif not isinstance(plan.steps[number], KernelStep):
                self._add_step(number)
        self._add_task(Label(("step", len(plan.steps))))
        if self._later_rows:
            self.rows = np.concatenate([self.rows, *self._later_rows])

    def _add_loop(self, count: Size, steps: range) -> None:
        """A chunk loop is written out here, where its count is known, so it costs a run nothing."""
        template = self.template
        phases = [template.phases[number] for number in steps if number in template.phases]
        span = range(template.spans[steps[0]].start, template.spans[steps[-1]].stop)
        for number in range(self.size(count)):
            chunk = _Chunk(0, self.rows, 0, 0)
            if number:
                rows = self.rows[span.start : span.stop].copy()
                rows[:, 1] += template.chunk_shifts(span, self.size, number)
                chunk = _Chunk(number, rows, span.start, self._row_count - span.start)
                self._later_rows.append(rows)
                self._row_count += len(rows)
            for phase in phases:
                self._add_kernels(phase, chunk)

    def _add_task(self, task: Task) -> None:
        self._end_chain(needs_barrier=False)
        self.tasks.append(task)

    def _add_step(self, number: int) -> None:
        registers, step = self.template.registers, self._plan.steps[number]
        arguments = list(map(Argument._make, self.rows[list(self.template.spans[number])].tolist()))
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
                sites = tuple(("step", caller + 1) for caller in self._calls[step.label])
                self._add_task(Switch(address_of(registers.returning), sites))
            case _:
                self.stops[number] = arguments
                self._add_task(Host(number))
                if not isinstance(step, HostStep):
                    self._add_task(Jump(("step", len(self._plan.steps))))

    def _add_kernels(self, groups: dict[int, list[KernelStep]], chunk: _Chunk) -> None:
        """One phase."""
        if self._needs_commit and any(step.writes_state for steps in groups.values() for step in steps):
            # Checks never share a phase with a write: every write waits for all of them.
            self._add_task(Commit())
            self._needs_commit = False
        together = []
        for first, steps in groups.items():
            launches = self._launches(first, steps, chunk)
            if self._stopwatch:
                self._end_chain()
                self.tasks += self._stopwatch.around(launches, first)
            elif steps[0].tiles is None and len(launches) == 1:
                together += launches
            else:
                for launch in launches:
                    self._add_launches([launch])
        self._add_launches(together)

    def _launches(self, first: int, steps: list[KernelStep], chunk: _Chunk) -> list[Launch]:
        """They run one after another. There are several for a GEMM's stages, or if threads share a group's kernels."""
        if steps[0].tiles is None:
            launches = self._stages(first, self.partition.kernel(steps[0], chunk.number), chunk)
            self.pieces += ((launch, steps) for launch in launches)
            return launches
        grids, parts, _, tiles, *_ = group = self.partition.group(steps, chunk.number)
        self._place_slices(first, steps, group, chunk)
        if parts:
            calls = (self._call(n, grid, chunk, grid.units // (tiles or 1)) for n, grid in enumerate(grids, first))
            pieces = [(self._launch(tuple(calls), tiles, sum(grid.cycles for grid in grids), parts), steps)]
        else:
            kernels = enumerate(zip(grids, steps, strict=True), first)
            pieces = [(launch, [step]) for n, (grid, step) in kernels for launch in self._stages(n, grid, chunk)]
        self.pieces += pieces
        return [launch for launch, _ in pieces]

    def _stages(self, number: int, grid: Grid, chunk: _Chunk) -> list[Launch]:
        call = self._call(number, grid, chunk, 1)
        if not grid.passes:
            return [self._launch((call,), grid.units, grid.cycles)]
        passes, adding = (call._replace(first_unit=grid.units * stage) for stage in (1, 1 + grid.passes))
        return [
            self._launch((passes,), grid.units * grid.passes, grid.cycles - grid.adding_cycles),
            self._launch((adding,), grid.units, grid.adding_cycles),
        ]

    def _launch(self, calls: tuple[KernelCall, ...], tiles: int, cycles: int, parts: int = 1) -> Launch:
        return Launch(calls, tiles, chunk_count(tiles * parts, cycles, self.partition.threads), cycles, parts)

    def _call(self, number: int, grid: Grid, chunk: _Chunk, units: int) -> KernelCall:
        span, step = self.template.spans[number], self._plan.steps[number]
        assert isinstance(step, KernelStep)
        if grid.blocks:
            stop = span.stop - chunk.first_row + _SCRATCH_ROW
            chunk.rows[stop - len(grid.blocks) : stop, 1] = grid.blocks
        rows = range(span.start + chunk.shift, span.stop + chunk.shift)
        return KernelCall(self.template.functions[step.code], rows, units, 0, grid.part_units)

    def _add_launches(self, launches: list[Launch]) -> None:
        """They may overlap."""
        shared = [launch for launch in launches if launch.chunks > 1 or len(launch.calls) > 1]
        small = [launch for launch in launches if launch.tiles and launch.chunks <= 1 and len(launch.calls) == 1]
        if shared:
            self._end_chain()
            self.tasks += shared
        for launch in small:  # One thread runs these in order, so they need no barriers.
            address, arguments, _, first_unit, _ = launch.calls[0]
            self._chain.append(KernelCall(address, arguments, launch.tiles, first_unit))
            self._chain_cycles += launch.cycles
        if shared:
            self._add_task(Barrier())

    def _end_chain(self, needs_barrier: bool = True) -> None:
        if self._chain:
            self.tasks.append(Launch(tuple(self._chain), 1, 1, self._chain_cycles))
            self.tasks += [Barrier()] * needs_barrier
            self._chain, self._chain_cycles = [], 0

    def _place_slices(self, first: int, steps: list[KernelStep], group: Group, chunk: _Chunk) -> None:
        places, reserved = {}, 0
        for location, nbytes in group.slices.items():
            # Kernels address the whole value, so a private slice's base moves back by one slice for each tile.
            places[location] = (SCRATCH_SLOT, reserved, -nbytes) if group.is_private else (SHARED_SLOT, reserved, 0)
            reserved += round_up(nbytes if group.is_private else nbytes * group.tiles)
        for step, span in zip(steps, self.template.spans[first : first + len(steps)], strict=True):
            for row, location in enumerate(step.locations, span.start - chunk.first_row):
                if location.space == "tile":
                    chunk.rows[row] = places[location]
            chunk.rows[span.stop - chunk.first_row + _SCRATCH_ROW, 1] = reserved * group.is_private
