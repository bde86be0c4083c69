"""A compiled graph, ready to run on addresses."""

import ctypes
import functools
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
from graphkiln.runtime.plan import HostStep, KernelStep, Plan
from graphkiln.runtime.table import Table
from graphkiln.runtime.threads import default_threads


@dataclass(frozen=True)
class Kernel:
    """One call of a generated function. Equal kernels share a name, and their code."""

    name: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]


class Program:
    """Immutable. Calls may overlap, since each leases its own arena."""

    def __init__(self, plan: Plan, objects: Mapping[str, bytes], threads: int) -> None:
        self.plan, self.threads = plan, threads
        self.workspaces = WorkspacePool()
        self._library = Library(objects) if objects else None
        self._literals = [np.frombuffer(blob.data, np.uint8).copy() for blob in plan.literals]
        self.addresses = Addresses(
            [self._library.address(code.name) for code in plan.codes] if self._library else [],
            [array.ctypes.data for array in self._literals],
        )

    @property
    def kernels(self) -> list[Kernel]:
        steps = (step for step in self.plan.steps if isinstance(step, KernelStep))
        return [Kernel(self.plan.codes[s.code].name, self.plan.codes[s.code].ops, s.sources) for s in steps]

    def bind(self, sizes: Mapping[str, int]) -> "BoundProgram":
        """New sizes need new offsets and a new task table, but no new code."""
        return BoundProgram(self, sizes)

    @functools.cached_property
    def typical_placement(self) -> tuple[list[Buffer], Placement]:
        buffers = [Buffer(hint_of(each.nbytes), each.first, each.last) for each in self.plan.arena]
        height = max(
            (offset + each.size for offset, each in zip(self.plan.offsets, buffers, strict=True)), default=0
        )
        return buffers, Placement(self.plan.offsets, height)

    @functools.cached_property
    def _stacking(self) -> Stacking:
        return Stacking(*self.typical_placement)

    def placement(self, nbytes: list[int]) -> Placement:
        buffers, typical = self.typical_placement
        return typical if nbytes == [each.size for each in buffers] else self._stacking.resize(nbytes)


class BoundProgram:
    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        self.program, self.sizes = program, dict(sizes)
        size = functools.cache(lambda each: evaluate(each, sizes))
        self._nbytes = [size(each.nbytes) for each in program.plan.arena]
        self.placement = program.placement(self._nbytes)
        self.arena_bytes = self.placement.height
        self.schedule = Schedule(
            program.plan, program.addresses, self.placement.offsets, sizes, program.threads
        )
        self._table = Table(self.schedule.tasks)

    @property
    def buffers(self) -> list[Buffer]:
        return [
            Buffer(n, each.first, each.last)
            for n, each in zip(self._nbytes, self.program.plan.arena, strict=True)
        ]

    @property
    def lower_bound_bytes(self) -> int:
        return lower_bound(self.buffers)

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        """`addresses` are those of the graph's parameters, then of its outputs."""
        program, threads = self.program, default_threads()
        if len(addresses) != program.plan.addresses:
            raise TypeError(f"The program takes {program.plan.addresses} addresses, not {len(addresses)}.")
        workspace = program.workspaces.lease(
            self.arena_bytes, self.schedule.scratch_bytes, len(addresses), threads
        )
        try:
            status = self._table.run(
                workspace, addresses, threads, lambda step: self._call_host(step, workspace, addresses, host)
            )
        finally:
            program.workspaces.release(workspace)
        if status:
            error, message = program.plan.errors[str(FIRST_CHECK_CODE - status)]
            raise CHECK_ERRORS[error](message)

    def _call_host(
        self, number: int, workspace: Workspace, addresses: Sequence[int], host: HostHandler | None
    ) -> None:
        step, size = self.program.plan.steps[number], self.schedule.size
        assert isinstance(step, HostStep) and host, "the graph has host ops, but no handler was given"

        def array(location: Location, tensor: Tensor) -> Array:
            shape, nbytes = [size(each) for each in tensor.shape], size(tensor.nbytes)
            if not nbytes:
                return np.empty(shape, tensor.dtype.numpy)
            base = workspace.arena_address if location.space == "arena" else 0
            address = (
                addresses[location.number]
                if location.space == "caller"
                else base + self.schedule.argument(location).offset
            )
            return np.frombuffer((ctypes.c_char * nbytes).from_address(address), tensor.dtype.numpy).reshape(
                shape
            )

        arrays = list(map(array, step.locations, step.operands + step.results))
        count = len(step.operands)
        # The handler gets copies: it may change or keep its operands, and the arena outlives neither.
        host(
            step.call,
            [each.copy() for each in arrays[:count]],
            [size(each) for each in step.sizes],
            arrays[count:],
        )
