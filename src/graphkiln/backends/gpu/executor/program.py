"""Runs a plan on a GPU: the host follows control flow, and launches each trace of kernels as a CUDA graph."""

import ctypes
import dataclasses
import functools
import itertools
import json
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT
from graphkiln.backends.gpu.codegen.launches import launch_name
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor import contexts
from graphkiln.backends.gpu.executor.arguments import LARGEST_SCALAR
from graphkiln.backends.gpu.executor.contexts import ExecutionContext
from graphkiln.backends.gpu.executor.library import tensor_at
from graphkiln.backends.gpu.executor.runs import Run, StepList
from graphkiln.backends.gpu.executor.unroller import FIRST_CALLER, NUMBER, Place, Position, Unroller
from graphkiln.ir import Tensor
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.ops.views import strides_of
from graphkiln.ir.serialization import from_json
from graphkiln.memory.problem import round_up
from graphkiln.runtime.observers import Lap, on_pause
from graphkiln.runtime.plan import HostStep, JumpStep, KernelStep, OutputStep, Plan, ResizeStep, Step, is_collective
from graphkiln.runtime.profiling import is_profiling
from graphkiln.runtime.program import BoundProgram, Kernel, Program, evaluator
from graphkiln.runtime.resizing import LateSizes, new_frame

_MOST_TRACES = 1024
Laps = list[Lap] | None  # None unless the call is being profiled


class GpuProgram(Program):
    """With no `index`, it runs on host memory in Triton's interpreter."""

    def __init__(self, plan: Plan, objects: Mapping[str, bytes], gpu: Gpu, index: int | None) -> None:
        super().__init__(plan)
        self.gpu, self.index = gpu, index
        self.is_straight = all(isinstance(step, KernelStep) for step in plan.steps)
        # Only kernels know of the mailbox, and a collective touches nothing of the caller's.
        self.uses_mailbox = all(isinstance(step, KernelStep) or is_collective(step) for step in plan.steps)
        # What control flow points to may be written through a register.
        results = (x for step in plan.steps for x in step.locations[_operand_count(plan, step) :])
        self.written = {FIRST_CALLER + result.number for result in results if result.space == "caller"}
        launches = {name: json.loads(text) for name, text in objects.items()}
        self.launches = {name: {**launch, **from_json(launch["symbolic"])} for name, launch in launches.items()}
        blobs = [blob.data.ljust(round_up(len(blob.data))) for blob in self.plan.literals]
        self.literal_offsets = [0, *itertools.accumulate(map(len, blobs))]
        data = torch.frombuffer(bytearray(b"".join(blobs) or 1), dtype=torch.uint8)
        self._device_literals = data.to("cpu" if self.index is None else self.index, copy=True)
        self.literals_address = self._device_literals.data_ptr()
        weakref.finalize(self, contexts.drop_idle_arenas).atexit = False

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        return BoundGpuProgram(self, sizes)


def _operand_count(plan: Plan, step: Step) -> int:
    if isinstance(step, KernelStep):
        return plan.codes[step.code].operands
    if isinstance(step, HostStep):
        return len(step.operands)
    return len(step.locations) if isinstance(step, JumpStep | ResizeStep) else 0


class BoundGpuProgram(BoundProgram):
    """Each address must lie in the same kind of memory, the host's or the GPU's, at every call."""

    program: GpuProgram

    def __init__(self, program: GpuProgram, sizes: Mapping[str, int]) -> None:
        super().__init__(program, sizes)
        self.unroller = Unroller(self.program.plan, self._offsets, self.program.literal_offsets)
        self.traces: dict[Hashable, tuple[Run | None, Position]] = {}
        self.frame_bases: dict[Hashable, int] = {}
        self.on_host: dict[int, bool] = {}
        self._shortcuts: dict[ExecutionContext, tuple[Run, Callable[[Sequence[int]], Any]]] = {}

    @functools.cached_property
    def launches(self) -> list[list[KernelStep]]:
        return self.program.plan.kernels_by_phase()

    def kernel(self, steps: list[KernelStep], seconds: float | None = None, runs: int = 1) -> Kernel:
        kernel = super().kernel(steps, seconds, runs)
        return dataclasses.replace(kernel, name=launch_name(kernel.name.split("+")), gpu=self.program.index)

    def read(self, address: int, nbytes: int) -> Array:
        context, copied = contexts.lease(self.program.index), np.empty(nbytes, np.uint8)
        try:
            with context.driver_context:
                context.copy(copied.ctypes.data, address, nbytes, context.caller_stream)
                context.wait_for_caller_stream()
        finally:
            contexts.release(context)
        return copied

    def execute(self, addresses: Sequence[int], host: HostHandler | None = None) -> Sequence[Lap]:
        program, laps = self.program, list[Lap]() if is_profiling() else None
        if program.has_late_outputs or len(addresses) != len(program.plan.callers):
            self._check_addresses(addresses)
        context = contexts.lease(program.index)
        try:
            with context.driver_context:
                bases = [context.arena_address(self.arena_bytes), program.literals_address, *addresses]
                run, arrays = self._shortcuts.get(context, (None, None))
                if run and arrays and not functools.reduce(operator.or_, arrays(bases)) % POINTER_ALIGNMENT:
                    _raise_for(run(bases, laps), program.plan)
                else:
                    self._walk(_Invocation(self, context, bases, laps), host)
        except BaseException:
            program.settle(host)
            raise
        finally:
            contexts.release(context)
        if not laps:
            return ()
        positions = {steps[0].phase: number for number, steps in enumerate(self.launches) if steps}
        laps, seconds = [lap._replace(launch=positions[lap.launch]) for lap in laps], [0.0] * len(self.launches)
        for launch, start, stop in laps:
            seconds[launch] += (stop - start) / 1e9
        self._profiles.append(seconds)
        return laps

    def _walk(self, call: "_Invocation", host: HostHandler | None) -> None:
        steps, at = self.program.plan.steps, self.unroller.start
        while True:
            run, at = call.trace(at)
            if run:
                _raise_for(run(call.bases, call.laps), self.program.plan)
            if at.step == len(steps):
                break
            if isinstance(steps[at.step], JumpStep) and steps[at.step].locations and (callback := on_pause.get()):
                callback()
            if isinstance(steps[at.step], OutputStep):
                assert self.allocate
                call.add_callers(self.allocate(call.late.sizes))
            at = call.do_step(at, host)
        call.copy_back()
        if run and self.program.is_straight and not call.copies:
            self._shortcuts[call.context] = run, operator.itemgetter(0, 0, *call.arrays)


def _raise_for(status: int, plan: Plan) -> None:
    if status:
        raise plan.failure(status)


class _Invocation:
    """The state of one call that cannot take the fast path: a first call, or one with control flow or host steps.

    Memory that kernels cannot use where it lies, on the host or unaligned, is copied to the device and back.
    """

    def __init__(self, bound: BoundGpuProgram, context: ExecutionContext, bases: list[int], laps: Laps) -> None:
        self.context, self.late, self.laps = context, LateSizes(bound.sizes), laps
        self.arrays: list[int] = []  # the bases that must be aligned
        self.copies: dict[int, tuple[int, torch.Tensor]] = {}
        self._bound, self._plan, self._given = bound, bound.program.plan, FIRST_CALLER
        self._size = evaluator(dict(self.late.sizes))
        self._scalars: dict[int, int] = {}
        self._frames: dict[int, torch.Tensor] = {}
        self.bases = bases[:FIRST_CALLER] + [0] * (len(self._plan.callers) + len(bound.frame_bases))
        self.add_callers(bases[FIRST_CALLER:])

    def add_callers(self, addresses: Sequence[int]) -> None:
        context, on_host = self.context, self._bound.on_host
        for base, address in enumerate(addresses, self._given):
            tensor, self.bases[base] = self._plan.callers[base - FIRST_CALLER], address
            if not (nbytes := self._size(tensor.nbytes)):
                continue
            if base not in on_host:
                on_host[base] = not context.is_on_device(address, nbytes)
            if on_host[base] and nbytes <= LARGEST_SCALAR and self._bound.program.uses_mailbox:
                self._scalars[base] = nbytes
            elif on_host[base] or (tensor.numel != 1 and address % POINTER_ALIGNMENT):
                self.copies[base] = address, (copy := context.empty(nbytes))
                self.bases[base] = copy.data_ptr()
                context.copy(self.bases[base], address, nbytes, context.caller_stream)
            elif tensor.numel != 1:
                self.arrays.append(base)
        self._given += len(addresses)

    def copy_back(self) -> None:
        context, program = self.context, self._bound.program
        for base, (address, copy) in self.copies.items():
            if base in program.written:
                context.copy(address, copy.data_ptr(), len(copy), context.caller_stream)
        if any(map(self._bound.on_host.get, self.copies)):
            context.wait_for_caller_stream()

    def trace(self, at: Position) -> tuple[Run | None, Position]:
        bound, key = self._bound, (self.context, at, *self.late.sizes.values())
        if not (found := bound.traces.get(key)):
            blocks, end = bound.unroller.trace(at, self._size)
            steps = StepList(self._plan, bound.program.launches, self._size, self.context, self._scalars)
            for block in blocks:
                steps.add_block(block)
            if len(bound.traces) >= _MOST_TRACES:
                bound.traces.clear()
            found = bound.traces[key] = Run(steps) if blocks else None, end
        return found

    def do_step(self, at: Position, host: HostHandler | None) -> Position:
        """Does what the unroller cannot. A step that it only stopped at is left to the next trace."""
        step, following = self._plan.steps[at.step], at._replace(step=at.step + 1)
        places = [self._bound.unroller.place(location, at, self._size) for location in step.locations]
        match step:
            case HostStep():
                self._run_host_op(step, places, host)
            case JumpStep() if places:
                return self._bound.unroller.jumped(at, self._read(places[0]))
            case ResizeStep():
                return self._resize(step, places, following)
            case _ if not isinstance(step, OutputStep):
                return at
        return following

    def _read(self, place: Place) -> int:
        return place.offset if place.base == NUMBER else self.context.read_word(self.bases[place.base] + place.offset)

    def _resize(self, step: ResizeStep, places: list[Place], at: Position) -> Position:
        words = [ctypes.c_int64(self._read(place)) for place in places]
        self.late.resize(step._replace(frame=None), len(at.calls), list(map(ctypes.addressof, words)))
        self._size = evaluator(dict(self.late.sizes))
        if step.frame is None:
            return at
        # A register's previous frame stays valid, so two bases take turns.
        known, first = self._bound.frame_bases, FIRST_CALLER + len(self._plan.callers)
        turns = [known.setdefault((len(at.calls), step.frame, turn), first + len(known)) for turn in range(2)]
        base = turns[at.registers[step.frame].base == turns[0]]
        self._frames[base] = new_frame(self.context.empty, self._size(step.frame_bytes))
        self.bases += [0] * (base + 1 - len(self.bases))
        self.bases[base] = self._frames[base].data_ptr()
        return at.with_registers({step.frame: Place(base, 0)})

    def _run_host_op(self, step: HostStep, places: list[Place], host: HostHandler | None) -> None:
        def view(place: Place, tensor: Tensor) -> torch.Tensor:
            shape, strides = (list(map(self._size, sizes)) for sizes in (tensor.shape, strides_of(tensor.shape)))
            return tensor_at(self.bases[place.base] + place.offset, tensor.dtype, shape, strides, self.context.device)

        step.run(host, list(map(view, places, step.operands + step.results)), self._size, torch.Tensor.clone)
