"""Buffer assignment for a fused graph: each value's location and live range, with in-place reuse of dead operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphkiln.ir import Graph, Node, Tensor
from graphkiln.ir.ops.chunks import CHUNKS, PREVIOUS, chunk_count, in_first_chunk, index_among, loop_of
from graphkiln.ir.ops.collectives import WAIT, is_call
from graphkiln.ir.ops.control import types_of
from graphkiln.ir.ops.effects import ASSIGN, HOST, LOAD, UPDATE_STATE
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.sources import LITERAL, Blob
from graphkiln.ir.ops.views import JOIN, without_reshapes
from graphkiln.ir.symbolic import Size, Symbol, ceil_divide, hint_of, minimum, symbols_of

_SMALL_BYTES = 1 << 17
_ALIGNMENT = 64


class Location(NamedTuple):
    """Where a kernel's argument lies: an address space, a number in that space, and a byte offset.

    The "caller" space holds the graph's parameters, then its outputs. A "tile" buffer is per-thread scratch for one
    slice of a value inside a tile group. Its offset is how many bytes smaller the value is in a short chunk than in the
    first.

    Four spaces come only from control flow: a "pointer" is the address in a register, a "register" is the register
    itself, and a "number" is just its offset. "after" is the end of the frame that a register points to, until linking
    ends.
    """

    space: Literal["caller", "literal", "arena", "tile", "check", "pointer", "register", "number", "after"]
    number: int
    offset: Size = 0  # in bytes, for one part of a joined buffer


class Lifetime(NamedTuple):
    """An arena buffer's size, and the first and last phase in which it is live."""

    nbytes: Size
    first: int
    last: int


@dataclass
class Step:
    """A kernel or host op in the schedule. Steps of one phase may run concurrently, and a barrier ends each phase."""

    node: Node
    phase: int
    writes_state: bool = False
    locations: list[Location] = field(default_factory=list)  # of its operands and its results


@dataclass
class Buffers:
    """The result of buffer assignment: the steps, and the buffers that their locations refer to by number."""

    steps: list[Step]
    arena: list[Lifetime] = field(default_factory=list)
    tiles: list[Size] = field(default_factory=list)  # the bytes of each whole value
    literals: list[Blob] = field(default_factory=list)


def aligned(nbytes: Size) -> Size:
    return ceil_divide(nbytes, _ALIGNMENT) * _ALIGNMENT


def _results(node: Node) -> list[tuple[int, Tensor | None]]:
    """A kernel's check has no tensor; a host op's token is no result at all."""
    assert isinstance(node.type, tuple)
    results = [(position, result if isinstance(result, Tensor) else None) for position, result in enumerate(node.type)]
    return results[1:] if node.op is HOST else results


def tile_group_of(node: Node) -> tuple[int, Size | None] | None:
    """A kernel's group number and tile count. A group with no tiles holds independent kernels that launch as one."""
    return node.attrs.get("region")


def _loop_of(kernel: Node) -> Symbol | None:
    return index_among(symbols_of(kernel.attrs.get("loop", 0)))


def _arena_bytes(step: Step, tensor: Tensor) -> Size:
    """In a chunk loop, those of the first chunk, if there is one."""
    loop = _loop_of(step.node)
    return tensor.nbytes if loop is None else in_first_chunk(tensor.nbytes) * minimum(chunk_count(loop), 1)


def _phases(graph: Graph) -> list[Step]:
    """Small independent kernels share a phase with their neighbours; two large ones would hold twice the memory."""
    steps: list[Step] = []
    ready: dict[Node, int] = {}  # the first phase in which something may use the node
    phase, has_large, previous = 0, False, None
    for node in graph.nodes:
        if node.op is UPDATE_STATE:
            ready[node] = max((ready[operand] for operand in node.inputs), default=0)
        elif node.op in (KERNEL, HOST):
            moved = [*types_of(node.inputs[1:]), *(tensor for _, tensor in _results(node) if tensor)]
            is_large = any(hint_of(tensor.nbytes) > _SMALL_BYTES for tensor in moved)
            continues_group = previous and tile_group_of(node) and tile_group_of(node) == tile_group_of(previous)
            is_alone = any(task and (task.op is HOST or tile_group_of(task)) for task in (node, previous))
            is_alone |= bool(previous and _loop_of(previous) != _loop_of(node))
            if not continues_group and (is_alone or ready[node.inputs[0]] > phase or (is_large and has_large)):
                phase, has_large = phase + 1, False
            has_large |= is_large
            steps.append(Step(node, phase))
            ready[node], previous = phase + 1, node
    return steps


Result = tuple[Node, int]
Overwrites = Mapping[Graph, Sequence[tuple[int, int]]]  # for each kernel body: (output, input) argument numbers


def _result_behind(value: Node) -> Result:
    part = without_reshapes(value)
    return part.inputs[0], part.attrs["position"]


class _Assignment:
    """Gives each result a location, step by step in execution order."""

    def __init__(self, graph: Graph, overwrites: Overwrites) -> None:
        self.buffers = Buffers(_phases(graph))
        self._overwrites = overwrites
        self._steps = {step.node: step for step in self.buffers.steps}
        self._loop_starts = {_loop_of(step.node): step.phase for step in reversed(self.buffers.steps)}
        self._loop_ends = {_loop_of(step.node): step.phase for step in self.buffers.steps}
        self._carried: dict[tuple[Symbol, int], Location] = {}
        self._sources = {node: Location("caller", number) for number, node in enumerate(graph.parameters)}
        self._homes: dict[Result, Location] = {}
        self._readers: dict[Result, list[Step]] = {}
        for number, output in enumerate(graph.outputs, len(graph.parameters)):
            self._homes[_result_behind(output)] = Location("caller", number)
        for effect in graph.effects:
            if effect.op is ASSIGN:
                result = _result_behind(effect.inputs[1])
                self._homes[result] = self._sources[effect.inputs[0]]
                self._steps[result[0]].writes_state = True
        for step in self.buffers.steps:
            for operand in map(without_reshapes, step.node.inputs[1:]):
                for value in operand.inputs if operand.op in (JOIN, CHUNKS) else [operand] * (operand.op is ITEM):
                    self._readers.setdefault(_result_behind(value), []).append(step)
        for node in graph.nodes:
            if node.op is JOIN:
                self._join(node)
            elif node.op is CHUNKS:
                self._join_chunks(node)

    def _last_phase(self, maker: Step, reader: Step) -> int:
        """What a chunk loop reads from outside, it reads again for each chunk."""
        loop = _loop_of(reader.node)
        return reader.phase if loop in (None, _loop_of(maker.node)) else self._loop_ends[loop]

    def _join_chunks(self, node: Node) -> None:
        part, loop = _result_behind(node.inputs[0]), loop_of(node)
        maker = self._steps[part[0]]
        last = max(self._last_phase(maker, step) for step in self._readers[part])
        home = self._carried[loop, node.attrs["number"]] = Location("arena", len(self.buffers.arena))
        self.buffers.arena.append(Lifetime(node.tensor.nbytes, self._loop_starts[loop], last))
        self._sources[node] = home
        self._homes[part] = home._replace(offset=node.attrs["offset"] * node.dtype.itemsize)

    def _join(self, node: Node) -> None:
        parts = list(map(_result_behind, node.inputs))
        first = min(self._steps[maker].phase for maker, _ in parts)
        last = max(self._last_phase(self._steps[part[0]], step) for part in parts for step in self._readers[part])
        home = self._sources[node] = Location("arena", len(self.buffers.arena))
        self.buffers.arena.append(Lifetime(node.tensor.nbytes, first, last))
        for part, value in zip(parts, node.inputs, strict=True):
            self._homes[part] = home
            home = home._replace(offset=home.offset + value.tensor.nbytes)

    def place(self, step: Step) -> None:
        step.locations = [self._locate(without_reshapes(operand)) for operand in step.node.inputs[1:]]
        ranks = iter(step.node.attrs.get("check_ranks", ()))
        for position, tensor in _results(step.node):
            result = step.node, position
            if result not in self._homes:
                users = self._readers.get(result, [])
                self._homes[result] = self._allocate(step, tensor, users) if tensor else Location("check", next(ranks))
            step.locations.append(self._homes[result])

    def _locate(self, value: Node) -> Location:
        if value.op is ITEM:
            return self._homes[_result_behind(value)]
        if value.op is PREVIOUS:
            return self._carried[loop_of(value), value.attrs["number"]]
        if value.op is LITERAL and value not in self._sources:
            self._sources[value] = Location("literal", len(self.buffers.literals))
            self.buffers.literals.append(value.attrs["blob"])
        return self._sources[value.inputs[0] if value.op is LOAD else value]

    def _allocate(self, step: Step, tensor: Tensor, users: list[Step]) -> Location:
        group, arena, nbytes = tile_group_of(step.node), self.buffers.arena, in_first_chunk(tensor.nbytes)
        if group and group[1] is not None and all(tile_group_of(user.node) == group for user in users):
            if reused := self._dying_input(step, "tile", tensor):
                return reused
            self.buffers.tiles.append(nbytes)
            return Location("tile", len(self.buffers.tiles) - 1, tensor.nbytes - nbytes)
        last = max(self._last_phase(step, user) for user in (step, *users))
        if reused := step.locations[0] if is_call(step.node, WAIT) else self._dying_input(step, "arena", tensor):
            arena[reused.number] = arena[reused.number]._replace(last=last)
            return reused
        arena.append(Lifetime(_arena_bytes(step, tensor), step.phase, last))
        return Location("arena", len(arena) - 1)

    def _dying_input(self, step: Step, space: str, tensor: Tensor) -> Location | None:
        """An operand that the step's next result can overwrite, since nothing reads it afterwards."""
        operands = step.node.inputs[1:]
        for output, number in self._overwrites[step.node.attrs["body"]] if step.node.op is KERNEL else ():
            home = step.locations[number]
            if output != len(step.locations) or home.space != space or step.locations.count(home) > 1:
                continue
            if space == "arena" and self.buffers.arena[home.number].nbytes != _arena_bytes(step, tensor):
                continue  # It is one part of a joined buffer.
            if without_reshapes(operands[number]).op is ITEM:
                result = _result_behind(operands[number])
                maker = self._steps[result[0]]
                if _loop_of(maker.node) != _loop_of(step.node):
                    continue  # The next chunk reads it again.
                # Only a tile group's own slices are ordered within one phase.
                others = (reader for reader in self._readers[result] if reader is not step)
                if all(x.node.serial < step.node.serial if space == "tile" else x.phase < step.phase for x in others):
                    return home
        return None


def assign_buffers(graph: Graph, overwrites: Overwrites) -> Buffers:
    assignment = _Assignment(graph, overwrites)
    for step in assignment.buffers.steps:
        assignment.place(step)
    return assignment.buffers
