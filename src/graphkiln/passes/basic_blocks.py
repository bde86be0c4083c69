"""Splits a region at its control flow into basic blocks, which later stages compile as separate graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import Graph, Node, Ref, Tensor, ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.graph import reachable
from graphkiln.ir.ops.chunks import CHUNKS, chunk_loops
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import CONTROL, LOOP
from graphkiln.ir.ops.effects import ASSIGN, CHECK, LOAD
from graphkiln.ir.ops.maps import RECOMPUTE
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.updates import UPDATED
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import Symbol
from graphkiln.passes.lifetimes import data_inputs, typical_bytes


class Block(NamedTuple):
    """One basic block. Its graph gives the values that were asked for, then the live-out values in `keeps`."""

    graph: Graph
    reads: list[Node]  # the region's node behind each parameter
    keeps: list[Node]  # what later blocks and control flow read


def with_carries_as_refs(body: Graph, carried: Sequence[int]) -> Graph:
    """A loop's body that updates the numbered carries in place, and so gives only its other results."""
    effects, parameters = ops.Effects(), list(body.parameters)
    for number in carried:
        parameters[number] = ops.parameter("carry", Ref(parameters[number].tensor))
    arguments = [effects.load(parameter) if isinstance(parameter.type, Ref) else parameter for parameter in parameters]
    ends = Graph(body.parameters, [*body.outputs, *body.effects]).inlined(arguments)
    for number in carried:
        effects.assign(parameters[number], ends[number])
    outputs = [end for number, end in enumerate(ends[: len(body.outputs)]) if number not in carried]
    return Graph(parameters, outputs, [*ends[len(body.outputs) :], *effects.tokens()])


def _is_cloned(node: Node) -> bool:
    """Views and constants are made again in each block that uses them."""
    return (
        bool(node.op.source_index) or node.op in (LOAD, RECOMPUTE, UPDATED) or not (node.inputs or node.op is PARAMETER)
    )


def _is_given(node: Node) -> bool:
    return node.op is PARAMETER or (node.op is ITEM and node.inputs[0].op in CONTROL)


def _operands(node: Node) -> tuple[Node, ...]:
    """Each result of an op with several stays in that op's block."""
    return node.inputs if node.op is ITEM and isinstance(node.type, Tensor) else data_inputs(node)


def read_in_place(control: Node) -> tuple[Node, ...]:
    """The operands that it only reads. A loop's carries need buffers of their own."""
    return control.inputs[1 + (control.attrs["carries"] if control.op is LOOP else 0) :]


class Blocks:
    """Assigns each node of a graph to a basic block. The graph must have been through `commit_effects`.

    Block `k` runs before `controls[k]`. The last block follows them all, and holds every assign.
    """

    def __init__(self, graph: Graph) -> None:
        self.controls = [node for node in graph.nodes if node.op in CONTROL]
        self._effects: list[list[Node]] = [[] for _ in range(len(self.controls) + 1)]
        self._keeps: list[list[Node]] = [[] for _ in self._effects]
        self._homes: dict[Node, int] = {}
        self._place(graph, self._positions(graph))

    def _positions(self, graph: Graph) -> dict[Node, int]:
        """Each node's block in program order, and never before the definition of a size that it needs."""
        defined: dict[Symbol, int] = {}
        for number, control in enumerate(self.controls):
            defined |= dict.fromkeys(symbols_in(control.attrs.get("defines", ())), number + 1)
        positions: dict[Node, int] = {}
        passed = 0
        for node in graph.nodes:
            sizes = symbols_in((node.type, *node.attrs.values())) if defined else ()
            after = [*(defined.get(size, 0) for size in sizes), *map(positions.__getitem__, node.inputs)]
            is_part = node.op is ITEM and not _is_given(node)
            positions[node] = passed if node.op in CONTROL else max(after if is_part else [passed, *after])
            passed += node.op in CONTROL
        return positions

    def _place(self, graph: Graph, positions: dict[Node, int]) -> None:
        """A value waits for its first user, with whose work it may fuse, unless computing it gives back memory."""
        last = len(self.controls)
        first_use = dict.fromkeys(graph.outputs, last)
        last_use, loops = dict(first_use), chunk_loops(graph)

        def use(node: Node, first: int, final: int) -> None:
            first_use[node] = min(first_use.get(node, first), first)
            last_use[node] = max(last_use.get(node, final), final)

        for node in reversed(graph.nodes):
            if node.op in CONTROL:
                for operand in node.inputs[1:]:
                    use(operand, positions[node], positions[node])
                for operand in map(without_reshapes, read_in_place(node)):
                    if not _is_cloned(operand):
                        use(operand, positions[node], positions[node] + 1)
            elif node.op in (CHECK, ASSIGN, *HOSTED):
                home = self._homes[node] = last if node.op is ASSIGN else positions[node]
                self._effects[home].append(node)
            elif node not in first_use or _is_given(node):
                continue
            elif _is_cloned(node) or node in loops:
                for operand in data_inputs(node):
                    use(operand, first_use[node], last_use[node])
            else:
                stays = node.op in (ITEM, CHUNKS) or isinstance(node.type, tuple) or _frees_memory(node)
                home = self._homes[node] = min(first_use[node], positions[node]) if stays else first_use[node]
                if last_use[node] > home:
                    self._keeps[home].append(node)
            for operand in _operands(node) if node in self._homes else ():
                use(operand, self._homes[node], self._homes[node])

    def is_stored_before(self, number: int, node: Node) -> bool:
        """Whether a value lies in memory once the blocks and control flow before block `number` have run."""
        return _is_given(node) or self._homes.get(node, number) < number

    def keeps(self, number: int) -> list[Node]:
        return self._keeps[number][::-1]

    def block(self, number: int, wanted: Sequence[Node]) -> Block:
        keeps, effects = self.keeps(number), self._effects[number][::-1]

        def needs(node: Node) -> tuple[Node, ...]:
            refs = node.inputs[:1] if node.op in (LOAD, ASSIGN) else ()
            return () if self.is_stored_before(number, node) else (*refs, *_operands(node))

        start = ops.update_state()
        new: dict[Node, Node] = {}
        reads: list[Node] = []
        fallible = []
        for node in sorted(reachable([*wanted, *keeps, *effects], needs), key=lambda node: node.serial):
            if self.is_stored_before(number, node):
                new[node] = ops.parameter(f"x{len(reads)}", node.type)
                reads.append(node)
            elif node.op is RECOMPUTE:
                new[node] = ops.recompute(value := new[node.inputs[0]], new.get(node.inputs[1], value))
            elif node.op is not ASSIGN:
                new[node] = node.with_inputs([new.get(operand, start) for operand in node.inputs])
                if node.op in (CHECK, *HOSTED):
                    fallible.append(new[node] if node.op is CHECK else ops.item(new[node], 0))
        commit = ops.update_state(*fallible)
        writes = (effect for effect in effects if effect.op is ASSIGN)
        assigns = [node.with_inputs([*(new[x] for x in node.inputs[:2]), commit]) for node in writes]
        graph = Graph([new[value] for value in reads], [new[value] for value in (*wanted, *keeps)], [commit, *assigns])
        return Block(graph, reads, keeps)


def _frees_memory(node: Node) -> bool:
    def behind_views(value: Node) -> Node:
        while _is_cloned(value) and value.inputs:
            value = value.inputs[0]
        return value

    computed = {value for value in map(behind_views, data_inputs(node)) if value.inputs}
    return sum(map(typical_bytes, computed)) > typical_bytes(node)
