"""Builds the CPU's tasks for a plan at concrete sizes, one segment between data-dependent sizes at a time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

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
from graphkiln.backends.cpu.executor.workspace import SCRATCH_SLOT
from graphkiln.ir.symbolic import Size, evaluate
from graphkiln.memory.problem import round_up
from graphkiln.runtime.plan import CallStep, HostStep, JumpStep, KernelStep, LabelStep, MoveStep, ReturnStep
from graphkiln.runtime.resizing import Segment, calls_by_function

_CHUNK_CYCLES = 1500  # Less work than this does not repay handing it to another thread.
_CHUNKS_PER_THREAD = 8


class Schedule:
    """An encoded task table, with the arguments of its host steps. One is cached for each set of sizes."""

    def __init__(self, tasks: "Tasks") -> None:
        plan, self.size = tasks.template.plan, tasks.size
        self.table, self._stops = Table(tasks.tasks, len(plan.callers), tasks.rows), tasks.stops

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
        segment: Segment,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.tasks: list[Task] = []
        self.pieces: list[tuple[Launch, list[KernelStep]]] = []
        self.stops: dict[int, list[Argument]] = {}
        self.template, self.size, self.rows = template, size, template.arguments(offsets, size)
        plan = self._plan = template.plan
        self._stopwatch, self._calls = stopwatch, calls_by_function(plan) if plan.call_depth else {}
        self._figures: dict[tuple[int, int], tuple[int, int]] = {}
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
            elif steps[0].tiles is None:
                together += launches
            else:
                for launch in launches:
                    self._add_launches([launch])
        self._add_launches(together)

    def _launches(self, first: int, steps: list[KernelStep], chunk: _Chunk) -> list[Launch]:
        """One, unless a tile group has too few tiles for the threads. They then share each of its kernels in turn."""
        is_tiled = self._plan.is_tiled(steps[0], self.size)
        if steps[0].tiles is not None:
            self._place_slices(first, steps, chunk)
        parts = [steps] if is_tiled else [[step] for step in steps]
        launches = [self._launch(number, part, chunk) for number, part in enumerate(parts, first)]
        self.pieces += zip(launches, parts, strict=True)
        return launches

    def _add_launches(self, launches: list[Launch]) -> None:
        """They may overlap."""
        shared = [launch for launch in launches if launch.chunks > 1 or len(launch.calls) > 1]
        small = [launch for launch in launches if launch.tiles and launch.chunks <= 1 and len(launch.calls) == 1]
        if shared:
            self._end_chain()
            self.tasks += shared
        for (call,), units, _, cycles in small:  # One thread runs these in order, so they need no barriers.
            self._chain.append(KernelCall(call.address, call.arguments, units))
            self._chain_cycles += cycles
        if shared:
            self._add_task(Barrier())

    def _end_chain(self, needs_barrier: bool = True) -> None:
        if self._chain:
            self.tasks.append(Launch(tuple(self._chain), 1, 1, self._chain_cycles))
            self.tasks += [Barrier()] * needs_barrier
            self._chain, self._chain_cycles = [], 0

    def _units_and_cycles(self, number: int, step: KernelStep, chunk: int) -> tuple[int, int]:
        if (instance := (self.template.instances[number], chunk)) not in self._figures:
            code, sizes = self._plan.codes[step.code], self._plan.sizes_of(step, self.size, chunk)
            self._figures[instance] = max(evaluate(code.units, sizes), 0), max(evaluate(code.cycles, sizes), 0)
        return self._figures[instance]

    def _place_slices(self, first: int, steps: list[KernelStep], chunk: _Chunk) -> None:
        assert steps[0].tiles is not None
        spans, is_tiled = self.template.spans, self._plan.is_tiled(steps[0], self.size)
        slot, start, _ = (SCRATCH_SLOT, 0, 0) if is_tiled else self.rows[spans[first].start - 1].tolist()
        places, reserved = {}, 0
        for location, nbytes in self._plan.slices(steps, self.size, chunk.number).items():
            # Kernels address the whole value, so the base moves back by one slice for each tile.
            places[location] = slot, start + reserved, -nbytes * is_tiled
            reserved += round_up(nbytes if is_tiled else nbytes * self.size(steps[0].tiles))
        for step, span in zip(steps, spans[first : first + len(steps)], strict=True):
            for row, location in enumerate(step.locations, span.start - chunk.first_row):
                if location.space == "tile":
                    chunk.rows[row] = places[location]
            chunk.rows[span.stop - chunk.first_row - 2, 1] = reserved * is_tiled

    def _launch(self, first: int, steps: list[KernelStep], chunk: _Chunk) -> Launch:
        template, threads = self.template, self._plan.threads
        group_tiles = steps[0].tiles if self._plan.is_tiled(steps[0], self.size) else None
        calls, tiles, cycles = [], 0, 0
        for number, step in enumerate(steps, first):
            units, step_cycles = self._units_and_cycles(number, step, chunk.number)
            tiles = units if group_tiles is None else max(self.size(group_tiles), 0)
            span = range(template.spans[number].start + chunk.shift, template.spans[number].stop + chunk.shift)
            calls.append(KernelCall(template.functions[step.code], span, units // (tiles or 1)))
            cycles += step_cycles
        chunks = min(tiles, cycles // _CHUNK_CYCLES, threads * _CHUNKS_PER_THREAD)
        if threads < chunks < tiles:
            chunks -= chunks % threads
        return Launch(tuple(calls), tiles, (chunks or 1) if threads > 1 else 1, cycles)
