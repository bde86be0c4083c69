"""A compiled graph, ready to run on addresses."""

import ctypes
import functools
import statistics
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Tensor
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.ops.effects import CHECK_ERRORS
from graphkiln.ir.symbolic import evaluate, hint_of
from graphkiln.memory.buffers import Location
from graphkiln.memory.offsets import Buffer, Placement, Stacking, lower_bound
from graphkiln.runtime.arena import Workspace, WorkspacePool
from graphkiln.runtime.binding import FIRST_CHECK_CODE, Addresses, Schedule
from graphkiln.runtime.loader import Library
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, aligned
from graphkiln.runtime.profiler import Stopwatch, is_profiling
from graphkiln.runtime.table import Table
from graphkiln.runtime.threads import default_threads

_PROFILED_RUNS_KEPT = 101
_workspaces = WorkspacePool()  # Programs that take turns, such as a forward and its backward, share one arena.


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code. Equal kernels share a name. `seconds` is None until it is profiled."""

    name: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]
    flops: int  # of its contractions
    bytes_moved: int  # its operands and results, each once, less those that stay in scratch
    seconds: float | None


class Program:
    """Immutable. Calls may overlap, since each leases its own arena."""

    def __init__(self, plan: Plan, objects: Mapping[str, bytes]) -> None:
        self.plan = plan
        self._load(objects)

    def _load(self, objects: Mapping[str, bytes]) -> None:
        plan = self.plan
        self._library = Library(objects) if objects else None
        self._literals = [np.frombuffer(blob.data, np.uint8).copy() for blob in plan.literals]
        self.addresses = Addresses(
            [self._library.address(code.name) for code in plan.codes] if self._library else [],
            [array.ctypes.data for array in self._literals],
        )
        weakref.finalize(self, _workspaces.clear)

    def bind(self, sizes: Mapping[str, int]) -> "BoundProgram":
        """New sizes need new offsets and a new task table, but no new code."""
        return BoundProgram(self, sizes)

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
        self.program, self._size = program, functools.cache(lambda each: evaluate(each, sizes))
        self._nbytes = [self._size(each.nbytes) for each in program.plan.arena]
        placement = program.placement(self._nbytes)
        self.arena_bytes, self.scratch_bytes = placement.height, program.plan.scratch_bytes(self._size)
        self.workspace_bytes = self.arena_bytes + program.plan.threads * self.scratch_bytes
        self._profiles: deque[list[float]] = deque(maxlen=_PROFILED_RUNS_KEPT)
        self._prepare(placement.offsets)

    def _prepare(self, offsets: Sequence[int]) -> None:
        self._schedule = Schedule(self.program.plan, self.program.addresses, offsets, self._size)
        self._table = Table(self._schedule.tasks)

    def _timed_steps(self) -> list[list[KernelStep]]:
        """The kernels behind each figure of a profile."""
        return [steps for _, steps in self._schedule.pieces]

    @property
    def lower_bound_bytes(self) -> int:
        lifetimes = zip(self._nbytes, self.program.plan.arena, strict=True)
        return lower_bound([Buffer(nbytes, each.first, each.last) for nbytes, each in lifetimes])

    @property
    def kernels(self) -> list[Kernel]:
        pieces = self._timed_steps()
        medians = map(statistics.median, zip(*self._profiles, strict=True)) if self._profiles else [None] * len(pieces)
        return [self._kernel(steps, seconds) for steps, seconds in zip(pieces, medians, strict=True) if steps]

    def _kernel(self, steps: list[KernelStep], seconds: float | None) -> Kernel:
        plan = self.program.plan
        codes = [plan.codes[step.code] for step in steps]
        flops = moved = 0
        for code, step in zip(codes, steps, strict=True):
            sizes = plan.sizes_of(step, self._size)
            in_scratch = sum(self._size(plan.tiles[each.number]) for each in step.locations if each.space == "tile")
            flops, moved = flops + evaluate(code.flops, sizes), moved + evaluate(code.bytes_moved, sizes) - in_scratch
        name, ops = "+".join(code.name for code in codes), tuple(op for code in codes for op in code.ops)
        return Kernel(
            name, ops, tuple(sorted({each for step in steps for each in step.sources})), flops, moved, seconds
        )

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        """`addresses` are those of the graph's parameters, then of its outputs."""
        plan, threads = self.program.plan, default_threads()
        if len(addresses) != len(plan.callers):
            raise TypeError(f"The program takes {len(plan.callers)} addresses, not {len(addresses)}.")
        stopwatch = Stopwatch([piece for piece, _ in self._schedule.pieces]) if is_profiling() else None
        table = stopwatch.table if stopwatch else self._table
        workspace = _workspaces.lease(self.arena_bytes, self.scratch_bytes, len(addresses), threads)
        try:
            status = table.run(workspace, addresses, threads, lambda n: self._call_host(n, workspace, addresses, host))
        finally:
            _workspaces.release(workspace)
        if status:
            error, message = plan.errors[str(FIRST_CHECK_CODE - status)]
            raise CHECK_ERRORS[error](message)
        if stopwatch:
            self._profiles.append(stopwatch.seconds())

    def _call_host(self, number: int, workspace: Workspace, addresses: Sequence[int], host: HostHandler | None) -> None:
        step = self.program.plan.steps[number]
        assert isinstance(step, HostStep) and host, "the graph has host ops, but no handler was given"

        def array(location: Location, tensor: Tensor) -> Array:
            shape, nbytes = [self._size(each) for each in tensor.shape], self._size(tensor.nbytes)
            if not nbytes:
                return np.empty(shape, tensor.dtype.numpy)
            if location.space == "caller":
                address = addresses[location.number]
            else:
                address = self._schedule.argument(location).offset + workspace.arena_address * (
                    location.space == "arena"
                )
            return np.ndarray(shape, tensor.dtype.numpy, memoryview((ctypes.c_char * nbytes).from_address(address)))

        arrays, count = list(map(array, step.locations, step.operands + step.results)), len(step.operands)
        # The handler gets copies, since it may change or keep its operands.
        host(step.call, [each.copy() for each in arrays[:count]], list(map(self._size, step.sizes)), arrays[count:])
