"""The execution plan: a compiled graph's steps, buffers and kernels, as plain data with symbolic sizes.

Steps are grouped into phases. The steps of one phase are independent, so they may run at the same time.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from graphkiln.ir import Tensor
from graphkiln.ir.interpreter import HostHandler
from graphkiln.ir.ops.chunks import chunk_count, in_chunk
from graphkiln.ir.ops.collectives import PREFIX
from graphkiln.ir.ops.effects import CHECK_ERRORS
from graphkiln.ir.ops.sources import Blob
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import Shape, Size, hint_of, symbols_of
from graphkiln.ir.text import printable
from graphkiln.memory.buffers import Lifetime, Location
from graphkiln.memory.offsets import Buffer, Placement
from graphkiln.memory.problem import round_up

# A run's status is zero, or this less the rank of a check that failed. So the highest is the earliest failure.
FIRST_CHECK_CODE = 1 << 40
Evaluator = Callable[[Size], int]  # gives the value of a symbolic size


class Code(NamedTuple):
    """One generated function, with its cost and its grid of `units`. Its sizes are in its own symbols."""

    name: str
    symbols: tuple[str, ...]
    operands: int  # A step's other locations are its results.
    units: Size
    scratch_bytes: Size
    cycles: Size
    ops: tuple[str, ...]
    flops: Size
    bytes_moved: Size
    body: str  # its graph's JSON
    blocking: tuple[Any, ...] = ()  # the target's figures for a kernel whose blocks each call chooses

    def to_json(self, sizes: Mapping[str, int]) -> str:
        """All that it takes to run the kernel on its own."""
        return json.dumps({"name": self.name, "sizes": dict(sizes), "body": json.loads(self.body)})


class KernelStep(NamedTuple):
    """Launches the plan's code of that number on the buffers at `locations`."""

    phase: int
    locations: tuple[Location, ...]
    code: int
    sizes: tuple[Size, ...]
    tiles: Size | None  # set in a tile group, which is all of its phase
    splits_rows: bool  # Its group can also run on some of a tile's rows.
    writes_state: bool
    sources: tuple[str, ...]  # the costliest first
    result_sources: tuple[str | None, ...]
    loop: Size  # the index of the chunk loop that it is in, or zero


class HostStep(NamedTuple):
    """Returns to Python to run an op that has no kernel, such as a fallback or a collective."""

    phase: int
    locations: tuple[Location, ...]
    call: str
    sizes: tuple[Size, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    name: str
    sources: tuple[str, ...]

    def run(self, host: HostHandler | None, views: list[Any], size: Evaluator, copy: Callable[[Any], Any]) -> None:
        """`views` are the arrays or tensors at its locations."""
        assert host, "the graph has host ops, but no handler was given"
        operands, results = views[: len(self.operands)], views[len(self.operands) :]
        # Any other handler gets copies, since it may change or keep its operands.
        host(self.call, operands if is_collective(self) else [*map(copy, operands)], [*map(size, self.sizes)], results)


# Control flow. Each of these steps is a phase of its own. Registers hold addresses and counts, and belong to the host.


class LabelStep(NamedTuple):
    phase: int
    locations: tuple[Location, ...]  # none
    label: int


class JumpStep(NamedTuple):
    """A jump, which is conditional if it has a location.

    It then ends the run if a check has failed, and otherwise picks a label by the int64 that lies there, or in that
    "register". Any value out of range picks the last.
    """

    phase: int
    locations: tuple[Location, ...]  # one or none
    labels: tuple[int, ...]


class MoveStep(NamedTuple):
    """Sets each register to a location's address, all at once."""

    phase: int
    locations: tuple[Location, ...]
    registers: tuple[int, ...]


class CallStep(NamedTuple):
    """Saves all registers, does as a move, and jumps to a function."""

    phase: int
    locations: tuple[Location, ...]
    registers: tuple[int, ...]
    label: int


class ReturnStep(NamedTuple):
    """Brings back the registers and sizes of the latest call, and goes on after it."""

    phase: int
    locations: tuple[Location, ...]  # none
    label: int  # its function's


class ResizeStep(NamedTuple):
    """Ends the run if a check has failed. Otherwise it sets symbols, and points a register to a new frame.

    That register's previous frame stays valid until the next time. A step with no symbols follows a call that resizes.
    """

    phase: int
    locations: tuple[Location, ...]  # the int64 that is the one symbol's value, or none
    symbols: Shape
    values: Shape  # if there is no location
    frame: int | None
    frame_bytes: Size  # at the new sizes


class OutputStep(NamedTuple):
    """Ends the run if a check has failed, and otherwise asks the caller for the outputs' addresses."""

    phase: int
    locations: tuple[Location, ...]  # none


Step = KernelStep | HostStep | LabelStep | JumpStep | MoveStep | CallStep | ReturnStep | ResizeStep | OutputStep
_STEP_KINDS = {kind.__name__: kind for kind in get_args(Step)}


def is_collective(step: Step) -> bool:
    return isinstance(step, HostStep) and step.call.startswith(PREFIX)


def typical_buffers(arena: Sequence[Lifetime]) -> list[Buffer]:
    return [Buffer(hint_of(nbytes), first, last) for nbytes, first, last in arena]


class Plan(NamedTuple):
    """All that a target needs to run a graph, except the object code. It is what the disk cache stores."""

    callers: tuple[Tensor, ...]  # what lies at each address that the caller passes
    objects: dict[str, str]  # the cache key of each function's object code
    codes: tuple[Code, ...]
    steps: tuple[Step, ...]
    arena: tuple[Lifetime, ...]
    offsets: tuple[int, ...]  # for typical sizes
    tiles: tuple[Size, ...]
    literals: tuple[Blob, ...]
    errors: dict[str, tuple[str, str, str | None]]  # type, message and source, by the check's rank
    registers: int = 0
    call_depth: int = 0  # the most calls that can be unfinished at once
    names: tuple[str, ...] = ()  # of the parameters, which come first among the callers

    def failure(self, status: int) -> Exception:
        kind, message, source = self.errors[str(FIRST_CHECK_CODE - status)]
        error = CHECK_ERRORS[kind](message)
        if source:
            error.add_note(f"at {printable(source)}")
        return error

    @property
    def late_sizes(self) -> dict[str, int]:
        """The symbols that the run itself sets, with their typical values."""
        resizes = (step for step in self.steps if isinstance(step, ResizeStep))
        return {str(symbol): hint_of(symbol) for step in resizes for symbol in step.symbols}

    @property
    def has_late_outputs(self) -> bool:
        return any(isinstance(step, OutputStep) for step in self.steps)

    def typical_placement(self) -> tuple[list[Buffer], Placement]:
        buffers = typical_buffers(self.arena)
        ends = (offset + buffer.size for offset, buffer in zip(self.offsets, buffers, strict=True))
        return buffers, Placement(self.offsets, round_up(max(ends, default=0)))

    def repeating(self, flag: Location) -> "Plan":
        """The plan, run again and again for as long as it leaves the int64 at `flag` nonzero."""
        top = 1 + max((step.label for step in self.steps if isinstance(step, LabelStep)), default=-1)
        body, end = [step._replace(phase=step.phase + 1) for step in self.steps], self.steps[-1].phase + 2
        steps = LabelStep(0, (), top), *body, JumpStep(end, (flag,), (top + 1, top)), LabelStep(end + 1, (), top + 1)
        arena = tuple(Lifetime(nbytes, first + 1, last + 1) for nbytes, first, last in self.arena)
        return self._replace(steps=steps, arena=arena)

    def chunk_loops(self) -> dict[int, tuple[Size, range]]:
        """The count and the steps of each loop, by its first step."""
        indices = (step.loop if isinstance(step, KernelStep) else 0 for step in self.steps)
        loops, first = {}, 0
        for index, members in itertools.groupby(indices):
            stop = first + len(list(members))
            for symbol in symbols_of(index):
                loops[first] = chunk_count(symbol), range(first, stop)
            first = stop
        return loops

    def kernels_by_phase(self) -> list[list[KernelStep]]:
        phases = itertools.groupby(self.steps, lambda step: step.phase)
        return [[step for step in members if isinstance(step, KernelStep)] for _, members in phases]

    def sizes_of(self, step: KernelStep, size: Evaluator, chunk: int = 0) -> dict[str, int]:
        return dict(zip(self.codes[step.code].symbols, map(in_chunk(size, chunk), step.sizes), strict=True))

    def slices(self, steps: Sequence[KernelStep], size: Evaluator) -> dict[Location, int]:
        """The bytes of one tile's part of each value that stays inside a tile group. `size` knows the chunk."""
        return {
            location: (size(self.tiles[location.number]) + size(location.offset)) // max(size(step.tiles), 1)
            for step in steps
            if step.tiles is not None
            for location in step.locations
            if location.space == "tile"
        }

    def to_bytes(self) -> bytes:
        tagged_steps: Any = [(type(step).__name__, *step) for step in self.steps]
        return to_json(self._replace(steps=tagged_steps)).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Plan":
        def step(kind: str, phase: int, locations: Any, *rest: Any) -> Any:
            return _STEP_KINDS[kind](phase, tuple(map(Location._make, locations)), *rest)

        plan = Plan._make(from_json(data.decode()))
        return plan._replace(
            codes=tuple(map(Code._make, plan.codes)),
            steps=tuple(itertools.starmap(step, plan.steps)),
            arena=tuple(map(Lifetime._make, plan.arena)),
        )
