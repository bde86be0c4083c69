"""The interface of a compiled graph, which each backend implements: bind it to sizes, then run it on addresses."""

import copy
import functools
import itertools
import statistics
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.locations import name_of, op_of, place_of
from graphkiln.ir.ops.collectives import SETTLE
from graphkiln.ir.symbolic import Size, evaluate, hint_of
from graphkiln.ir.text import to_text
from graphkiln.memory.buffers import Location
from graphkiln.memory.offsets import Buffer, Placement, Stacking, lower_bound
from graphkiln.runtime.listing import Listing
from graphkiln.runtime.observers import Lap, is_observed, run_observed
from graphkiln.runtime.origin import Origin
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, is_collective
from graphkiln.runtime.recorder import record

Allocate = Callable[[Mapping[str, int]], Sequence[int]]
_PROFILED_RUNS_KEPT = 101


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code. Equal kernels share a name. `seconds` is None until it is profiled.

    The figures of a launch in a chunk loop cover all trips. In any other loop they do once it is profiled.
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


class Replay(NamedTuple):
    """What the schedule model gives a launch on some number of threads."""

    seconds: float
    busy_threads: float  # on average


class Program(ABC):
    """A plan whose code is loaded. It is immutable, and calls may overlap, since each leases its own arena."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.late_sizes, self.has_late_outputs = plan, plan.late_sizes, plan.has_late_outputs
        self.origin: Origin | None = None  # The driver sets it.
        self.failure_record: Path | None = None
        self._typical_placement = functools.cache(plan.typical_placement)

    @abstractmethod
    def bind(self, sizes: Mapping[str, int]) -> "BoundProgram":
        """New sizes need new offsets and a new schedule, but no new code."""

    @functools.cached_property
    def title(self) -> str:
        count = sum(isinstance(step, KernelStep) for step in self.plan.steps)
        return f"graphkiln: {count} kernel{'s' * (count != 1)}"

    def function_addresses(self) -> dict[str, int]:
        """Where each kernel's code lies, if the target can tell."""
        return {}

    def check_address_count(self, addresses: Sequence[int]) -> None:
        if len(addresses) != len(self.plan.callers):
            raise TypeError(f"The program takes {len(self.plan.callers)} addresses, not {len(addresses)}.")

    def settle(self, host: HostHandler | None) -> None:
        """After a failure, waits for the collectives that still work in the run's memory."""
        if host and any(map(is_collective, self.plan.steps)):
            host(SETTLE, (), (), ())

    @functools.cached_property
    def _stacking(self) -> Stacking:
        return Stacking(*self._typical_placement())

    def placement(self, nbytes: list[int]) -> Placement:
        buffers, typical = self._typical_placement()
        return typical if nbytes == [buffer.size for buffer in buffers] else self._stacking.resize(nbytes)


class BoundProgram(ABC):
    """A program at concrete sizes, with its buffers placed. It runs on raw addresses."""

    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        self.program, self.sizes = program, {**program.late_sizes, **sizes}
        self._size = evaluator(self.sizes)
        self._nbytes = [self._size(lifetime.nbytes) for lifetime in program.plan.arena]
        placement = program.placement(self._nbytes)
        self.arena_bytes = self.workspace_bytes = placement.height  # A backend adds its scratch to the second.
        self._profiles: deque[list[float]] = deque(maxlen=_PROFILED_RUNS_KEPT)
        self.host_profiles: deque[Counter[str]] = deque(maxlen=_PROFILED_RUNS_KEPT)  # nanoseconds, by call
        self.allocate: Allocate | None = None
        self._offsets = placement.offsets

    @property
    @abstractmethod
    def launches(self) -> list[list[KernelStep]]:
        """The kernels behind each figure of a profile."""

    def _launch_counts(self) -> list[int]:
        """How often a run repeats each of `launches`."""
        return [1] * len(self.launches)

    @property
    def lower_bound_bytes(self) -> int:
        lifetimes = zip(self._nbytes, self.program.plan.arena, strict=True)
        return lower_bound([Buffer(nbytes, lifetime.first, lifetime.last) for nbytes, lifetime in lifetimes])

    @property
    def kernels(self) -> list[Kernel]:
        figures = itertools.zip_longest(self.launches, self._median_seconds(), self._launch_counts())
        return [self.kernel(steps, seconds, runs) for steps, seconds, runs in figures if steps]

    def _median_seconds(self) -> list[float]:
        return [statistics.median(times) for times in zip(*self._profiles, strict=True)]

    def replayed(self, threads: int) -> list[Replay]:
        """For each of `kernels`. It is empty unless they were profiled on a CPU."""
        return []

    @property
    def host_steps(self) -> list[HostStep]:
        return [step for step in self.program.plan.steps if isinstance(step, HostStep)]

    @property
    def host_seconds(self) -> dict[str, float]:
        """The median of each profiled host step, by its call. Steps that make equal calls share their time."""
        calls = Counter(step.call for step in self.host_steps if self.host_profiles)
        return {call: statistics.median(x[call] for x in self.host_profiles) / 1e9 / n for call, n in calls.items()}

    def kernel(self, steps: list[KernelStep], seconds: float | None = None, runs: int = 1) -> Kernel:
        plan = self.program.plan
        codes = [plan.codes[step.code] for step in steps]
        flops = moved = 0
        for code, step in zip(codes, steps, strict=True):
            sizes = plan.sizes_of(step, self._size)
            in_scratch = sum(self._size(plan.tiles[number]) for space, number, _ in step.locations if space == "tile")
            flops, moved = flops + evaluate(code.flops, sizes), moved + evaluate(code.bytes_moved, sizes) - in_scratch
        name, ops = "+".join(code.name for code in codes), tuple(op for code in codes for op in code.ops)
        by_work = sorted(steps, key=lambda step: -hint_of(plan.codes[step.code].flops))
        sources = [source for step in by_work for source in step.sources]
        places, names = (tuple(dict.fromkeys(filter(None, map(part, sources)))) for part in (place_of, name_of))
        return Kernel(name, ops, places, flops * runs, moved * runs, seconds, names=names)

    def listing(self) -> Listing:
        return Listing(self.program.plan, self._size, self._offsets)

    @abstractmethod
    def read(self, address: int, nbytes: int) -> Array:
        """A copy of some of the caller's memory, as bytes."""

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
        places = [(listing.place(Location("caller", number)), address) for number, address in enumerate(addresses)]
        lines = [f"{address:#018x}  {name}" for name, address in (*self.program.function_addresses().items(), *places)]
        files = {**listing.files(), "addresses.txt": "\n".join(lines)}
        return files | ({"graph.ir": to_text(origin.graph())} if origin else {})

    @abstractmethod
    def execute(self, addresses: Sequence[int], host: HostHandler | None = None) -> Sequence[Lap]:
        """A run that no observer sees. It has laps only while it is being timed."""

    def _check_addresses(self, addresses: Sequence[int]) -> None:
        if not self.program.has_late_outputs:
            self.program.check_address_count(addresses)
        elif not self.allocate:
            raise TypeError("Data decides the size of an output, so the run must be `allocating`.")


def evaluator(sizes: Mapping[str, int]) -> Callable[[Size], int]:
    return functools.cache(lambda size: evaluate(size, sizes))
