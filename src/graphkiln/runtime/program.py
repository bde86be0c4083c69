"""A compiled graph, ready to run on addresses."""

import copy
import ctypes
import functools
import statistics
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from graphkiln.backends.cpu.executor.binding import FIRST_CHECK_CODE, Schedule, Tasks
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.executor.pacing import Pace
from graphkiln.backends.cpu.executor.profiler import Stopwatch, is_profiling
from graphkiln.backends.cpu.executor.template import Addresses, Template, launched_together
from graphkiln.ir import Tensor
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.ops.collectives import SETTLE
from graphkiln.ir.sources import name_of, op_of, place_of
from graphkiln.ir.symbolic import Size, evaluate, hint_of
from graphkiln.ir.text import to_text
from graphkiln.memory.buffers import Location
from graphkiln.memory.offsets import Buffer, Placement, Stacking, lower_bound
from graphkiln.runtime.arena import Workspace, WorkspacePool
from graphkiln.runtime.cores import default_threads
from graphkiln.runtime.listing import Listing
from graphkiln.runtime.observers import Lap, is_observed, run_observed
from graphkiln.runtime.origin import Origin
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, ResizeStep, aligned, is_collective
from graphkiln.runtime.recorder import record
from graphkiln.runtime.resizing import LateSizes, segment_from

Allocate = Callable[[Mapping[str, int]], Sequence[int]]
_PROFILED_RUNS_KEPT = 101
_MAX_LATE_SCHEDULES = 2048
_MAX_LATE_BYTES = 32 << 20
_workspaces = WorkspacePool()  # Programs that take turns, such as a forward and its backward, share one arena.


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code. Equal kernels share a name. `seconds` is None until it is profiled.

    Once it is, the figures of a launch in a loop cover all trips.
    """

    name: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]  # its lines, the costliest first
    flops: int  # of its contractions
    bytes_moved: int  # its operands and results, each once, less those that stay in scratch
    seconds: float | None
    gpu: int | None = None  # the index of the one that runs it
    names: tuple[str, ...] = ()  # of the user's ops

    @property
    def title(self) -> str:
        """The user's ops, or for a kernel that has none, the IR's."""
        called = list(map(op_of, self.names))
        return ", ".join(dict.fromkeys(called or sorted(self.ops, key=lambda op: op != "contract"))) or "copy"


class Program:
    """Immutable. Calls may overlap, since each leases its own arena."""

    def __init__(self, plan: Plan, objects: Mapping[str, bytes]) -> None:
        self.plan, self.late_sizes, self.has_late_outputs = plan, plan.late_sizes, plan.has_late_outputs
        self.segment = functools.cache(functools.partial(segment_from, plan))
        self.late_schedules: dict[Hashable, tuple[Schedule, int]] = {}  # each with the scratch that it needs
        self.origin: Origin | None = None  # The driver sets it.
        self.failure_record: Path | None = None
        self._load(objects)

    @functools.cached_property
    def title(self) -> str:
        count = sum(isinstance(step, KernelStep) for step in self.plan.steps)
        return f"graphkiln: {count} kernel{'s' * (count != 1)}"

    def function_addresses(self) -> dict[str, int]:
        return dict(zip((code.name for code in self.plan.codes), self.addresses.functions, strict=True))

    def _load(self, objects: Mapping[str, bytes]) -> None:
        plan = self.plan
        self._library = Library(objects) if objects else None
        self._literals = [np.frombuffer(blob.data, np.uint8).copy() for blob in plan.literals]
        self.addresses = Addresses(
            [self._library.address(code.name) for code in plan.codes] if self._library else [],
            [array.ctypes.data for array in self._literals],
        )
        weakref.finalize(self, _workspaces.clear)

    def settle(self, host: HostHandler | None) -> None:
        """After a failure, waits for the collectives that still work in the run's memory."""
        if host and any(map(is_collective, self.plan.steps)):
            host(SETTLE, (), (), ())

    def bind(self, sizes: Mapping[str, int]) -> "BoundProgram":
        """New sizes need new offsets and a new task table, but no new code."""
        return BoundProgram(self, sizes)

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.plan, self.addresses)

    @functools.cached_property
    def _without_repeats(self) -> Plan:
        return self.plan.without_repeats()

    def scratch_bytes(self, size: Callable[[Size], int]) -> int:
        return self._without_repeats.scratch_bytes(size)

    @functools.cached_property
    def typical_placement(self) -> tuple[list[Buffer], Placement]:
        buffers = [Buffer(hint_of(each.nbytes), each.first, each.last) for each in self.plan.arena]
        ends = (offset + each.size for offset, each in zip(self.plan.offsets, buffers, strict=True))
        return buffers, Placement(self.plan.offsets, aligned(max(ends, default=0)))

    @functools.cached_property
    def _stacking(self) -> Stacking:
        return Stacking(*self.typical_placement)

    def placement(self, nbytes: list[int]) -> Placement:
        buffers, typical = self.typical_placement
        return typical if nbytes == [each.size for each in buffers] else self._stacking.resize(nbytes)


class BoundProgram:
    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        self.program, self.sizes = program, {**program.late_sizes, **sizes}
        self._size = _evaluator(self.sizes)
        self._nbytes = [self._size(each.nbytes) for each in program.plan.arena]
        placement = program.placement(self._nbytes)
        self.arena_bytes, self.scratch_bytes = placement.height, program.scratch_bytes(self._size)
        self.workspace_bytes = self.arena_bytes + program.plan.threads * self.scratch_bytes
        self._profiles: deque[list[float]] = deque(maxlen=_PROFILED_RUNS_KEPT)
        self.host_profiles: deque[Counter[str]] = deque(maxlen=_PROFILED_RUNS_KEPT)  # nanoseconds, by call
        self._runs: list[int] = []  # of each launch, in the latest profile
        self.allocate: Allocate | None = None
        self._offsets = placement.offsets
        self._prepare()

    def _prepare(self) -> None:
        self._schedule, self._pace = Schedule(self._tasks(self._size)), Pace()
        self._idle_stopwatches: list[tuple[Stopwatch, Schedule]] = []

    def _tasks(self, size: Callable[[Size], int], entry: int = 0, stopwatch: Stopwatch | None = None) -> Tasks:
        return Tasks(self.program.template, self._offsets, size, self.program.segment(entry), stopwatch)

    @functools.cached_property
    def launches(self) -> list[list[KernelStep]]:
        """The kernels behind each figure of a profile."""
        return list(launched_together(self.program.plan).values())

    @property
    def lower_bound_bytes(self) -> int:
        lifetimes = zip(self._nbytes, self.program.plan.arena, strict=True)
        return lower_bound([Buffer(nbytes, each.first, each.last) for nbytes, each in lifetimes])

    @property
    def kernels(self) -> list[Kernel]:
        pieces = self.launches
        medians = map(statistics.median, zip(*self._profiles, strict=True)) if self._profiles else [None] * len(pieces)
        figures = zip(pieces, medians, self._runs or [1] * len(pieces), strict=True)
        kernels = ((self.kernel(steps, seconds), runs) for steps, seconds, runs in figures if steps)
        return [replace(each, flops=each.flops * runs, bytes_moved=each.bytes_moved * runs) for each, runs in kernels]

    @property
    def host_steps(self) -> list[HostStep]:
        return [each for each in self.program.plan.steps if isinstance(each, HostStep)]

    @property
    def host_seconds(self) -> dict[str, float]:
        """The median of each profiled host step, by its call. Steps that make equal calls share their time."""
        calls = Counter(each.call for each in self.host_steps if self.host_profiles)
        return {call: statistics.median(x[call] for x in self.host_profiles) / 1e9 / n for call, n in calls.items()}

    def kernel(self, steps: list[KernelStep], seconds: float | None = None) -> Kernel:
        plan = self.program.plan
        codes = [plan.codes[step.code] for step in steps]
        flops = moved = 0
        for code, step in zip(codes, steps, strict=True):
            sizes = plan.sizes_of(step, self._size)
            in_scratch = sum(self._size(plan.tiles[each.number]) for each in step.locations if each.space == "tile")
            flops, moved = flops + evaluate(code.flops, sizes), moved + evaluate(code.bytes_moved, sizes) - in_scratch
        name, ops = "+".join(code.name for code in codes), tuple(op for code in codes for op in code.ops)
        by_work = sorted(steps, key=lambda step: -hint_of(plan.codes[step.code].flops))
        sources = [each for step in by_work for each in step.sources]
        places, names = (tuple(dict.fromkeys(filter(None, map(part, sources)))) for part in (place_of, name_of))
        return Kernel(name, ops, places, flops, moved, seconds, names=names)

    def listing(self) -> Listing:
        return Listing(self.program.plan, self._size, self._offsets)

    def read(self, address: int, nbytes: int) -> Array:
        """A copy of some of the caller's memory, as bytes."""
        copied = np.empty(nbytes, np.uint8)
        ctypes.memmove(copied.ctypes.data, address, nbytes)
        return copied

    def allocating(self, allocate: Allocate | None) -> Self:
        """For a program with late outputs, a copy whose `run` takes only the addresses of the parameters.

        `allocate` gets the value of every symbol, and gives the addresses of the outputs.
        """
        bound = copy.copy(self)
        bound.allocate = allocate
        return bound

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        """`addresses` are those of the graph's parameters, then of its outputs."""
        try:
            if is_observed():
                run_observed(self, addresses, host)
            else:
                self.execute(addresses, host)
        except FloatingPointError:  # A watchpoint tells all that there is to know.
            raise
        except Exception as error:
            files = functools.partial(self._failure_files, addresses)
            self.program.failure_record = record(error, files, self.program.failure_record)
            raise

    def _failure_files(self, addresses: Sequence[int]) -> dict[str, str]:
        listing, origin = self.listing(), self.program.origin
        places = [(listing.place(Location("caller", number)), each) for number, each in enumerate(addresses)]
        lines = [f"{address:#018x}  {name}" for name, address in (*self.program.function_addresses().items(), *places)]
        files = {**listing.files(), "addresses.txt": "\n".join(lines)}
        return files | ({"graph.ir": to_text(origin.graph())} if origin else {})

    def execute(self, addresses: Sequence[int], host: HostHandler | None = None) -> Sequence[Lap]:
        """A run that no observer sees. It has laps only while it is being timed."""
        program, plan, threads = self.program, self.program.plan, 1 if self._pace.is_alone else default_threads()
        if program.has_late_outputs and not self.allocate:
            raise TypeError("Data decides the size of an output, so the run must be `allocating`.")
        if len(addresses) != len(plan.callers) and not program.has_late_outputs:
            raise TypeError(f"The program takes {len(plan.callers)} addresses, not {len(addresses)}.")
        stopwatch, schedule = self._timed_schedule() if is_profiling() else (None, self._schedule)
        workspace = _workspaces.lease(self.arena_bytes, self.scratch_bytes, program.template.registers.slots, threads)
        try:
            run = _Run(plan, workspace, threads, host)
            if program.late_sizes:
                self._run_in_segments(run, schedule, list(addresses), stopwatch)
            else:
                start = time.perf_counter()
                run.walk(schedule, addresses)
                self._pace.note(time.perf_counter() - start)
        except BaseException:
            program.settle(host)
            raise
        finally:
            _workspaces.release(workspace)
        if not stopwatch:
            return ()
        self._profiles.append(list(map(stopwatch.seconds, launches := list(launched_together(plan)))))
        self._runs[:] = map(stopwatch.runs, launches)
        laps = stopwatch.laps(launches)
        stopwatch.reset()
        self._idle_stopwatches.append((stopwatch, schedule))
        return laps

    def _timed_schedule(self) -> tuple[Stopwatch, Schedule]:
        """Making one takes longer than a small program runs, and calls that overlap need one each."""
        with suppress(IndexError):
            return self._idle_stopwatches.pop()
        stopwatch = Stopwatch(len(self.program.plan.steps))
        return stopwatch, Schedule(self._tasks(self._size, 0, stopwatch))

    def _run_in_segments(self, run: "_Run", schedule: Schedule, given: list[int], stopwatch: Stopwatch | None) -> None:
        plan, workspace, registers, late = (
            run.plan,
            run.workspace,
            self.program.template.registers,
            LateSizes(self.sizes),
        )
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
                    if len(addresses := [*given, *self.allocate(late.sizes)]) != len(plan.callers):
                        raise TypeError(f"The program takes {len(plan.callers)} addresses, not {len(addresses)}.")
                schedule, scratch_bytes = self._late_schedule(number + 1, late.sizes, stopwatch)
                if scratch_bytes > roomier.scratch_bytes:
                    workspace.use_scratch_of(roomier := Workspace(0, 2 * scratch_bytes, 0, workspace.threads))
        finally:
            workspace.use_scratch_of(workspace)

    def _late_schedule(self, entry: int, sizes: Mapping[str, int], stopwatch: Stopwatch | None) -> tuple[Schedule, int]:
        segment, known = self.program.segment(entry), self.program.late_schedules
        key = *self.sizes.items(), entry, *map(sizes.__getitem__, segment.late_sizes)
        if stopwatch or not (found := known.get(key)):
            size = _evaluator(dict(sizes))
            found = Schedule(self._tasks(size, entry, stopwatch)), self.program.scratch_bytes(size)
            if len(known) >= min(_MAX_LATE_SCHEDULES, _MAX_LATE_BYTES // found[0].table.nbytes):
                known.clear()
            if not stopwatch:
                known[key] = found
        return found


def _evaluator(sizes: Mapping[str, int]) -> Callable[[Size], int]:
    return functools.cache(lambda each: evaluate(each, sizes))


class _Run(NamedTuple):
    plan: Plan
    workspace: Workspace
    threads: int
    host: HostHandler | None

    def walk(self, schedule: Schedule, addresses: Sequence[int]) -> int | None:
        """Gives the number of the step that needs new sizes or addresses, or None at the end."""
        stops: list[int] = []

        def on_host(number: int) -> None:
            if isinstance(step := self.plan.steps[number], HostStep):
                self._call_host(step, schedule.size, schedule.addresses(number, self.workspace.slot_words))
            else:
                stops.append(number)

        if status := schedule.table.run(self.workspace, addresses, self.threads, on_host):
            raise self.plan.failure(FIRST_CHECK_CODE - status)
        return stops[0] if stops else None

    def _call_host(self, step: HostStep, size: Callable[[Size], int], addresses: list[int]) -> None:
        assert self.host, "the graph has host ops, but no handler was given"

        def array(address: int, tensor: Tensor) -> Array:
            shape, nbytes = list(map(size, tensor.shape)), size(tensor.nbytes)
            if not nbytes:
                return np.empty(shape, tensor.dtype.numpy)
            return np.ndarray(shape, tensor.dtype.numpy, memoryview((ctypes.c_char * nbytes).from_address(address)))

        arrays, count = list(map(array, addresses, step.operands + step.results)), len(step.operands)
        # Any other handler gets copies, since it may change or keep its operands.
        operands = arrays[:count] if is_collective(step) else [each.copy() for each in arrays[:count]]
        self.host(step.call, operands, list(map(size, step.sizes)), arrays[count:])
