"""Merges the plans of basic blocks, and the control steps between them, into one plan with one memory timeline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from graphkiln.compiler.plan_builder import typical_offsets
from graphkiln.ir import Graph, Tensor
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.ops.sources import Blob
from graphkiln.ir.symbolic import Shape, Size, Symbol
from graphkiln.memory.buffers import Lifetime, Location
from graphkiln.memory.frames import lay_out_frame
from graphkiln.runtime.plan import Code, KernelStep, Plan, ResizeStep, Step


@dataclass(eq=False)
class Frame:
    """A group of buffers outside the arena, addressed through a register.

    It holds a function's locals, or the buffers whose size depends on data.
    """

    register: int
    function: "Frame | None"  # the one in which it is made
    buffers: list[int] = field(default_factory=list)
    nbytes: Size = 0


class PlanMerger:
    """Collects blocks in order. Until `finish`, every buffer is an "arena" location, whatever frame it will lie in."""

    def __init__(self, parameter_count: int) -> None:
        self._parameter_count = parameter_count
        self._steps: list[Step] = []
        self.phase = self._registers = self._labels = 0
        self._buffers: list[Lifetime] = []
        self._in_arena: list[int] = []
        self._homes: dict[int, Location] = {}  # of the buffers in frames that are laid out
        self._frames: dict[int, Frame] = {}  # by register
        self._waiting: dict[Symbol, Frame] = {}
        self._function: Frame | None = None
        self._codes: dict[Code, int] = {}
        self._literals: dict[Blob, int] = {}
        self._tiles: list[Size] = []
        self._objects: dict[str, str] = {}
        self._errors: dict[str, tuple[str, str, str | None]] = {}

    def register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def label(self) -> int:
        self._labels += 1
        return self._labels - 1

    def buffer(self, nbytes: Size) -> Location:
        """It lives from the first step that names it to the last."""
        frames = (self._waiting[symbol] for symbol in symbols_in(nbytes) if symbol in self._waiting)
        own = (waiting for waiting in frames if waiting.function is self._function)
        # Frames are opened region by region, so a deeper one or else a later one is allocated last.
        frame = max(own, key=lambda opened: opened.register, default=self._function)
        (frame.buffers if frame else self._in_arena).append(len(self._buffers))
        self._buffers.append(Lifetime(nbytes, -1, -1))
        return Location("arena", len(self._buffers) - 1)

    def keep_alive(self, locations: Sequence[Location], phase: int | None = None) -> None:
        phase = self.phase if phase is None else phase
        for location in locations:
            if location.space == "arena":
                nbytes, first, last = self._buffers[location.number]
                self._buffers[location.number] = Lifetime(
                    nbytes, phase if first < 0 else min(first, phase), max(last, phase)
                )

    def add(self, kind: Any, locations: Sequence[Location], *fields: Any) -> None:
        """One step that runs no kernel, in a phase of its own."""
        self.keep_alive(locations)
        self._steps.append(kind(self.phase, tuple(locations), *fields))
        self.phase += 1

    def expect(self, region: Graph) -> None:
        """Opens a frame for each node of a region that defines sizes. Call it before any buffer needs them."""
        for node in region.nodes:
            if not (atoms := symbols_in(node.attrs.get("defines", ()))).issubset(self._waiting):
                self._waiting |= dict.fromkeys(atoms, self._new_frame())

    def resize(self, symbols: Shape, values: Shape = (), source: Sequence[Location] = ()) -> None:
        """Sets some symbols, to sizes or to the integer in `source`."""
        frame = next((self._waiting[symbol].register for symbol in symbols_in(symbols)), None)
        self.add(ResizeStep, source, symbols, values, frame, 0)

    @contextmanager
    def function(self) -> Iterator[Frame]:
        outer, frame = self._function, self._new_frame()
        self._function = frame
        yield frame
        self._function = outer
        self._lay_out(frame)

    def add_block(self, plan: Plan, callers: Sequence[Location]) -> None:
        """`callers` says where the block's parameters and outputs lie."""
        base, tiles, checks = self.phase, len(self._tiles), len(self._errors)
        arena = [self.buffer(lifetime.nbytes) for lifetime in plan.arena]
        for location, lifetime in zip(arena, plan.arena, strict=True):
            self._buffers[location.number] = Lifetime(lifetime.nbytes, base + lifetime.first, base + lifetime.last)
        literals = [self._literals.setdefault(blob, len(self._literals)) for blob in plan.literals]
        ranks = {rank: checks + number for number, rank in enumerate(sorted(map(int, plan.errors)))}

        def moved(location: Location) -> Location:
            space, number, offset = location
            if space in ("caller", "arena"):
                home = (callers if space == "caller" else arena)[number]
                return home._replace(offset=home.offset + offset)
            number = literals[number] if space == "literal" else ranks[number] if space == "check" else tiles + number
            return location._replace(number=number)

        for step in plan.steps:
            step = step._replace(phase=base + step.phase, locations=tuple(map(moved, step.locations)))
            if isinstance(step, KernelStep):
                code = self._codes.setdefault(plan.codes[step.code], len(self._codes))
                results = step.locations[plan.codes[step.code].operands :]
                is_callers = any(space == "caller" and number < self._parameter_count for space, number, _ in results)
                step = step._replace(code=code, writes_state=step.writes_state and is_callers)
            self.keep_alive(step.locations, step.phase)
            self._steps.append(step)
            self.phase = step.phase + 1
        self._tiles += plan.tiles
        self._objects |= plan.objects
        self._errors |= {str(ranks[int(rank)]): error for rank, error in plan.errors.items()}

    def finish(self, callers: Sequence[Tensor], call_depth: int) -> Plan:
        for frame in dict.fromkeys(self._waiting.values()):
            self._lay_out(frame)
        arena = tuple(self._lifetime(number) for number in self._in_arena)
        self._homes |= {number: Location("arena", position) for position, number in enumerate(self._in_arena)}

        def settled(location: Location) -> Location:
            if location.space == "after":
                return Location("pointer", location.number, self._frames[location.number].nbytes)
            home = self._homes[location.number] if location.space == "arena" else location._replace(offset=0)
            return home._replace(offset=home.offset + location.offset)

        def finished(step: Step) -> Step:
            if isinstance(step, ResizeStep) and step.frame is not None:
                step = step._replace(frame_bytes=self._frames[step.frame].nbytes)
            return step._replace(locations=tuple(map(settled, step.locations)))

        return Plan(
            callers=tuple(callers),
            objects=self._objects,
            codes=tuple(self._codes),
            steps=tuple(map(finished, self._steps)),
            arena=arena,
            offsets=typical_offsets(arena),
            tiles=tuple(self._tiles),
            literals=tuple(self._literals),
            errors=self._errors,
            registers=self._registers,
            call_depth=call_depth,
        )

    def _new_frame(self) -> Frame:
        frame = Frame(self.register(), self._function)
        self._frames[frame.register] = frame
        return frame

    def _lifetime(self, number: int) -> Lifetime:
        buffer = self._buffers[number]
        return buffer if buffer.first >= 0 else Lifetime(0, 0, 0)

    def _lay_out(self, frame: Frame) -> None:
        offsets, frame.nbytes = lay_out_frame(list(map(self._lifetime, frame.buffers)))
        for number, offset in zip(frame.buffers, offsets, strict=True):
            self._homes[number] = Location("pointer", frame.register, offset)
