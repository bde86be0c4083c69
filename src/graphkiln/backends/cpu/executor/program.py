"""Runs a plan on the CPU: binding builds a task table, and each call walks it in a leased workspace."""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from graphkiln.backends.cpu.executor.binding import Schedule, Tasks
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.executor.profiler import Stopwatch
from graphkiln.backends.cpu.executor.schedule_model import replay
from graphkiln.backends.cpu.executor.template import Template, launched_together
from graphkiln.backends.cpu.executor.thread_tuner import ThreadTuner
from graphkiln.backends.cpu.executor.threads import MOST_THREADS
from graphkiln.backends.cpu.executor.workspace import Workspace, WorkspacePool
from graphkiln.compat.system import default_threads
from graphkiln.ir import Tensor
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.symbolic import Size
from graphkiln.runtime.observers import Lap
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, ResizeStep
from graphkiln.runtime.profiling import is_profiling
from graphkiln.runtime.program import BoundProgram, Program, Replay, evaluator
from graphkiln.runtime.resizing import LateSizes, segment_from

_MAX_LATE_SCHEDULES = 2048
_MAX_LATE_BYTES = 32 << 20
_workspaces = WorkspacePool()  # Programs that take turns, such as a forward and its backward, share one arena.


class CpuProgram(Program):
    def __init__(self, plan: Plan, objects: Mapping[str, bytes], threads: int | None = None) -> None:
        """Without `threads`, each call takes the process's default."""
        super().__init__(plan)
        self.threads = threads and min(threads, MOST_THREADS)
        self.segment = functools.cache(functools.partial(segment_from, plan))
        self.late_schedules: dict[Hashable, Schedule] = {}
        self._library = Library(objects) if objects else None
        self._literals = [np.frombuffer(blob.data, np.uint8).copy() for blob in plan.literals]
        self._functions = [self._library.address(code.name) for code in plan.codes] if self._library else []
        weakref.finalize(self, _workspaces.clear)

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        return BoundCpuProgram(self, sizes)

    def function_addresses(self) -> dict[str, int]:
        return dict(zip((code.name for code in self.plan.codes), self._functions, strict=True))

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.plan, self._functions, [array.ctypes.data for array in self._literals])


class BoundCpuProgram(BoundProgram):
    program: CpuProgram

    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        super().__init__(program, sizes)
        self._tuner, threads = ThreadTuner(), self.program.threads or default_threads()
        tasks = self._tasks(self._size, threads)
        self._schedules = {threads: Schedule(tasks)}  # by the number of threads
        self.workspace_bytes += (tasks.partition.cover_plan() if program.late_sizes else tasks.partition).total_bytes
        self._idle_stopwatches: list[tuple[int, Stopwatch, Schedule]] = []
        self._runs: list[int] = []  # of each launch, in the latest profile
        self._profiled_threads = [threads]  # in a list, which copies share

    def _tasks(
        self, size: Callable[[Size], int], threads: int, entry: int = 0, stopwatch: Stopwatch | None = None
    ) -> Tasks:
        return Tasks(self.program.template, self._offsets, size, threads, self.program.segment(entry), stopwatch)

    def _schedule(self, threads: int) -> Schedule:
        if threads not in self._schedules:
            self._schedules[threads] = Schedule(self._tasks(self._size, threads))
        return self._schedules[threads]

    @functools.cached_property
    def launches(self) -> list[list[KernelStep]]:
        return list(launched_together(self.program.plan).values())

    def _launch_counts(self) -> list[int]:
        """Until a profile has counted them, only the trips of chunk loops are known."""
        trips = {step: self._size(count) for count, steps in self.program.template.loops.values() for step in steps}
        return self._runs or [trips.get(step, 1) for step in launched_together(self.program.plan)]

    def replayed(self, threads: int) -> list[Replay]:
        if not self._profiles:
            return []
        return replay(self.program.plan, self._size, self._median_seconds(), self._profiled_threads[0], threads)

    def read(self, address: int, nbytes: int) -> Array:
        copied = np.empty(nbytes, np.uint8)
        ctypes.memmove(copied.ctypes.data, address, nbytes)
        return copied

    def execute(self, addresses: Sequence[int], host: HostHandler | None = None) -> Sequence[Lap]:
        program, plan = self.program, self.program.plan
        team_size = program.threads or default_threads()
        threads = team_size >> self._tuner.halvings or 1
        if program.has_late_outputs or len(addresses) != len(plan.callers):
            self._check_addresses(addresses)
        stopwatch, schedule = self._timed_schedule(threads) if is_profiling() else (None, self._schedule(threads))
        slots = program.template.registers.slots
        workspace = _workspaces.lease(self.arena_bytes, schedule.scratch_bytes, slots, threads, schedule.shared_bytes)
        try:
            run = _Run(plan, workspace, threads, team_size, host)
            if program.late_sizes:
                self._run_in_segments(run, schedule, list(addresses), stopwatch)
            else:
                start = time.perf_counter()
                run.walk(schedule, addresses)
                if not stopwatch:
                    self._tuner.note(time.perf_counter() - start, threads)
        except BaseException:
            program.settle(host)
            raise
        finally:
            _workspaces.release(workspace)
        if not stopwatch:
            return ()
        if self._profiled_threads != [threads]:  # Times on different numbers of threads have no useful median.
            self._profiles.clear()
            self._profiled_threads[0] = threads
        self._profiles.append(list(map(stopwatch.seconds, launches := list(launched_together(plan)))))
        self._runs[:] = map(stopwatch.runs, launches)
        laps = stopwatch.laps(launches)
        stopwatch.reset()
        self._idle_stopwatches.append((threads, stopwatch, schedule))
        return laps

    def _timed_schedule(self, threads: int) -> tuple[Stopwatch, Schedule]:
        """Making one takes longer than a small program runs, and calls that overlap need one each."""
        with suppress(IndexError):
            if (idle := self._idle_stopwatches.pop())[0] == threads:
                return idle[1:]
        stopwatch = Stopwatch(len(self.program.plan.steps))
        return stopwatch, Schedule(self._tasks(self._size, threads, 0, stopwatch))

    def _run_in_segments(self, run: "_Run", schedule: Schedule, given: list[int], stopwatch: Stopwatch | None) -> None:
        plan, workspace = run.plan, run.workspace
        registers, late = self.program.template.registers, LateSizes(self.sizes)
        addresses, roomier = given + [0] * (len(plan.callers) - len(given)), workspace
        try:
            while (number := run.walk(schedule, addresses)) is not None:
                if isinstance(step := plan.steps[number], ResizeStep):
                    depth = workspace.slot_words[registers.stack] if plan.call_depth else 0
                    frame = late.resize(step, depth, schedule.addresses(number, workspace.slot_words))
                    if frame is not None and step.frame is not None:
                        workspace.slot_words[registers.first + step.frame] = frame
                else:
                    assert self.allocate
                    addresses = [*given, *self.allocate(late.sizes)]
                    self.program.check_address_count(addresses)
                schedule = self._late_schedule(number + 1, late.sizes, run.threads, stopwatch)
                if schedule.scratch_bytes > roomier.scratch_bytes or schedule.shared_bytes > roomier.shared_bytes:
                    own = max(2 * schedule.scratch_bytes, roomier.scratch_bytes)
                    shared = max(2 * schedule.shared_bytes, roomier.shared_bytes)
                    workspace.use_scratch_of(roomier := Workspace(0, own, 0, run.threads, shared))
        finally:
            workspace.use_scratch_of(workspace)

    def _late_schedule(
        self, entry: int, sizes: Mapping[str, int], threads: int, stopwatch: Stopwatch | None
    ) -> Schedule:
        segment, known = self.program.segment(entry), self.program.late_schedules
        key = *self.sizes.items(), entry, threads, *map(sizes.__getitem__, segment.late_sizes)
        if stopwatch or not (found := known.get(key)):
            found = Schedule(self._tasks(evaluator(dict(sizes)), threads, entry, stopwatch))
            if len(known) >= min(_MAX_LATE_SCHEDULES, _MAX_LATE_BYTES // found.table.nbytes):
                known.clear()
            if not stopwatch:
                known[key] = found
        return found


class _Run(NamedTuple):
    """One call's state, from the lease of its workspace to its end."""

    plan: Plan
    workspace: Workspace
    threads: int
    team_size: int
    host: HostHandler | None

    def walk(self, schedule: Schedule, addresses: Sequence[int]) -> int | None:
        """Gives the number of the step that needs new sizes or addresses, or None at the end."""
        stops: list[int] = []

        def on_host(number: int) -> None:
            if isinstance(step := self.plan.steps[number], HostStep):
                self._call_host(step, schedule.size, schedule.addresses(number, self.workspace.slot_words))
            else:
                stops.append(number)

        if status := schedule.table.run(self.workspace, addresses, self.threads, on_host, self.team_size):
            raise self.plan.failure(status)
        return stops[0] if stops else None

    def _call_host(self, step: HostStep, size: Callable[[Size], int], addresses: list[int]) -> None:
        def array(address: int, tensor: Tensor) -> Array:
            shape, nbytes = list(map(size, tensor.shape)), size(tensor.nbytes)
            if not nbytes:
                return np.empty(shape, tensor.dtype.numpy)
            return np.ndarray(shape, tensor.dtype.numpy, memoryview((ctypes.c_char * nbytes).from_address(address)))

        step.run(self.host, list(map(array, addresses, step.operands + step.results)), size, np.ndarray.copy)
