"""Where each value of a fused graph lives, and for how long."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphkiln.ir import Graph, Node, Tensor
from graphkiln.ir.ops.effects import ASSIGN, HOST, LOAD, UPDATE_STATE
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.sources import LITERAL, Blob
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import Size, hint_of

_SMALL_BYTES = 1 << 17


class Location(NamedTuple):
    """The caller's addresses are the graph's parameters, then its outputs. A tile buffer holds one slice."""

    space: Literal["caller", "literal", "arena", "tile", "check"]
    number: int


class Lifetime(NamedTuple):
    nbytes: Size
    first: int
    last: int


@dataclass
class Step:
    """A kernel or host op. Steps of one phase may overlap, and a barrier ends each phase."""

    node: Node
    phase: int
    writes_state: bool = False
    locations: list[Location] = field(default_factory=list)  # of its operands, then its results


@dataclass
class Buffers:
    steps: list[Step]
    arena: list[Lifetime] = field(default_factory=list)
    tiles: list[Size] = field(default_factory=list)  # the bytes of each whole value
    literals: list[Blob] = field(default_factory=list)


def _results(node: Node) -> list[tuple[int, Tensor | None]]:
    """A kernel's check has no tensor; a host op's token is no result at all."""
    assert isinstance(node.type, tuple)
    results = [(position, each if isinstance(each, Tensor) else None) for position, each in enumerate(node.type)]
    return results[1:] if node.op is HOST else results


def region_of(node: Node) -> tuple[int, Size] | None:
    return node.attrs.get("region")


def _phases(graph: Graph) -> list[Step]:
    """Small independent kernels share a phase with their neighbours; two large ones would hold twice the memory."""
    steps: list[Step] = []
    ready: dict[Node, int] = {}  # the first phase in which something may use the node
    phase, has_large, previous = 0, False, None
    for node in graph.nodes:
        if node.op is UPDATE_STATE:
            ready[node] = max((ready[each] for each in node.inputs), default=0)
        elif node.op in (KERNEL, HOST):
            moved = [
                *(each.tensor for each in node.inputs[1:]),
                *(tensor for _, tensor in _results(node) if tensor),
            ]
            is_large = any(hint_of(tensor.nbytes) > _SMALL_BYTES for tensor in moved)
            continues_region = previous and region_of(node) and region_of(node) == region_of(previous)
            is_alone = any(each and (each.op is HOST or region_of(each)) for each in (node, previous))
            if not continues_region and (is_alone or ready[node.inputs[0]] > phase or (is_large and has_large)):
                phase, has_large = phase + 1, False
            has_large |= is_large
            steps.append(Step(node, phase))
            ready[node], previous = phase + 1, node
    return steps


def assign_buffers(graph: Graph) -> Buffers:
    buffers = Buffers(_phases(graph))
    steps = {step.node: step for step in buffers.steps}
    caller = {node: Location("caller", number) for number, node in enumerate(graph.parameters)}
    homes: dict[tuple[Node, int], Location] = {}

    def result_behind(value: Node) -> tuple[Node, int]:
        part = without_reshapes(value)
        return part.inputs[0], part.attrs["position"]

    for number, output in enumerate(graph.outputs, len(graph.parameters)):
        homes[result_behind(output)] = Location("caller", number)
    for effect in graph.effects:
        if effect.op is ASSIGN:
            result = result_behind(effect.inputs[1])
            homes[result] = caller[effect.inputs[0]]
            steps[result[0]].writes_state = True
    readers: dict[tuple[Node, int], list[Step]] = {}
    for step in buffers.steps:
        for operand in step.node.inputs[1:]:
            if without_reshapes(operand).op is ITEM:
                readers.setdefault(result_behind(operand), []).append(step)

    def locate(value: Node) -> Location:
        source = without_reshapes(value)
        if source.op is ITEM:
            return homes[result_behind(source)]
        if source.op is LITERAL and source not in caller:
            caller[source] = Location("literal", len(buffers.literals))
            buffers.literals.append(source.attrs["blob"])
        return caller[source.inputs[0] if source.op is LOAD else source]

    def allocate(step: Step, tensor: Tensor, users: list[Step]) -> Location:
        region = region_of(step.node)
        if region and all(region_of(user.node) == region for user in users):
            buffers.tiles.append(tensor.nbytes)
            return Location("tile", len(buffers.tiles) - 1)
        buffers.arena.append(Lifetime(tensor.nbytes, step.phase, max(user.phase for user in (step, *users))))
        return Location("arena", len(buffers.arena) - 1)

    for step in buffers.steps:
        step.locations = [locate(operand) for operand in step.node.inputs[1:]]
        ranks = iter(step.node.attrs.get("check_ranks", ()))
        for position, tensor in _results(step.node):
            result = step.node, position
            if result not in homes:
                homes[result] = (
                    allocate(step, tensor, readers.get(result, [])) if tensor else Location("check", next(ranks))
                )
            step.locations.append(homes[result])
    return buffers
