"""Rematerialisation (activation checkpointing): recomputes values near their late uses, to shorten live ranges."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import filterfalse

from graphkiln.ir import DType, Graph, Kind, Node, located, ops
from graphkiln.ir.graph import reachable
from graphkiln.ir.ops.effects import CHECKPOINT
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.views import view_chain
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.lifetimes import LONG_GAP, Clock, data_inputs, is_large, long_sizes, typical_bytes

_DEAREST = 56  # vector instructions for each element
_LONGEST_RECIPE = 32
_DEEPEST_SCORES = 128
_MOST_VISITS = 3  # What every layer reads, such as a mask, is kept.


def _is_given(node: Node) -> bool:
    return node.op.kind is Kind.SOURCE or node.op.kind is Kind.STATE


def _is_scores(node: Node) -> bool:
    """A shallow batched product that is larger than its operands, as in attention. Rebuilt, it stays in scratch."""
    if node.op is not CONTRACT or not (roles := roles_of(node)).batch:
        return False
    is_larger = all(hint_of(operand.numel) < hint_of(node.numel) for operand in node.inputs)
    return is_larger and hint_of(roles.extent(roles.summed)) <= _DEEPEST_SCORES


def _instructions(node: Node) -> float:
    if node.op is CONTRACT:
        roles = roles_of(node)
        return hint_of(node.numel * roles.extent(roles.summed))
    return node.op.cost * max(hint_of(value.numel) for value in (node, *data_inputs(node)))


class Recomputation:
    """Always rematerialises cheap values and the user's checkpoints. `apply` takes further values to drop."""

    def __init__(self, graph: Graph) -> None:
        marks = [effect for effect in graph.effects if effect.op is CHECKPOINT]
        self._graph = Graph(graph.parameters, graph.outputs, [node for node in graph.effects if node not in marks])
        self._clock, self._outputs = Clock(self._graph), set(graph.outputs)
        self._size = long_sizes(graph)
        edges = {view_chain(mark.inputs[0])[-1] for mark in marks}
        ends = {view_chain(mark.inputs[0])[-1] for mark in marks if mark.attrs["is_output"]}
        self._checkpointed = self._sources_of(ends, edges) - edges
        self._saved = {node for node in self._graph.nodes if self._clock.lives_long(node)}
        self._saved |= self._half_precision_sources()
        self._cheap = self._nearly_free() - edges
        self._kept = {
            node
            for node in self._graph.nodes
            if is_large(node, self._size) and node in self._saved and not (_is_given(node) or node.op.source_index)
        } - (self._cheap | self._checkpointed | self._outputs)

    def droppable(self) -> list[Node]:
        """What still lives long, cheapest to rebuild for each byte first.

        Among equals the order is spread over the graph, so that what stays cuts it into even segments.
        """
        seen: Counter[float] = Counter()
        ranks = {}
        for node in filter(self._kept.__contains__, self._graph.nodes):
            price = float(f"{sum(map(_instructions, self._sources_of([node], self._kept))) / typical_bytes(node):.1g}")
            ranks[node] = price, f"{seen[price]:032b}"[::-1]
            seen[price] += 1
        return sorted(ranks, key=ranks.__getitem__)

    def _sources_of(self, values: Iterable[Node], kept: Collection[Node]) -> set[Node]:
        """The values, and the large ones that they come from, back to those that are at hand."""

        def is_at_hand(node: Node) -> bool:
            return node in kept or node in self._outputs or _is_given(node) or not is_large(node, self._size)

        return set(reachable(values, lambda node: filterfalse(is_at_hand, data_inputs(node))))

    def _half_precision_sources(self) -> set[Node]:
        """Where a saved float32 value is a map of one half-precision tensor, saving that takes half the memory."""
        sources: dict[Node, Node] = {}
        for node in self._graph.nodes:
            if (node.op.kind is Kind.MAP or node.op.source_index) and is_large(node, self._size):
                large = [x for x in node.inputs if is_large(view_chain(x)[-1], self._size)]
                if len(large) != 1 or node.dtype is not DType.F32 or node.numel != large[0].numel:
                    continue
                if source := view_chain(large[0])[-1] if large[0].dtype.is_half else sources.get(large[0]):
                    sources[node] = source
        return {source for node, source in sources.items() if node in self._saved}

    def _nearly_free(self) -> set[Node]:
        """Short recipes on small values, inputs, and values that stay alive anyway."""
        graph, times = self._graph, self._clock.times
        recipes: dict[Node, frozenset[Node]] = {}

        def is_at_hand(node: Node) -> bool:
            if node.op.source_index or node in recipes:
                return node in recipes
            return _is_given(node) or node in self._saved or node in self._outputs or not is_large(node, self._size)

        for node in graph.nodes:
            is_cheap_kind = node.op.source_index or (
                (node.op.kind is Kind.MAP or _is_scores(node)) and is_large(node, self._size)
            )
            if is_cheap_kind and node not in self._outputs and all(map(is_at_hand, node.inputs)):
                recipe = frozenset([node]).union(*(recipes.get(operand, ()) for operand in node.inputs))
                is_short = len(recipe) <= _LONGEST_RECIPE and sum(step.op is CONTRACT for step in recipe) <= 1
                if is_short and sum(step.op.cost for step in recipe) <= _DEAREST:
                    recipes[node] = recipe
        computed = {node for node, recipe in recipes.items() if any(not step.op.source_index for step in recipe)}
        shared = [n for n in computed if len({times[user] // LONG_GAP for user in graph.users[n]}) > _MOST_VISITS]
        return computed.difference(*(recipes[node] for node in shared))

    def apply(self, drop: Collection[Node] = ()) -> Graph:
        graph, times = self._graph, self._clock.times
        costly = self._checkpointed | self._sources_of(drop, self._kept.difference(drop))
        rebuildable = self._cheap | costly
        for node in graph.nodes:
            if node.op.source_index and node.inputs[0] in rebuildable:
                rebuildable.add(node)
        new = {node: node for node in graph.parameters}
        latest: dict[Node, Node] = {}  # each value's newest copy
        used = dict(times)

        def is_stale(node: Node, now: int) -> bool:
            is_settled = node in latest and node in costly and node not in self._cheap and not node.op.source_index
            return now - used[node] >= LONG_GAP and not is_settled

        def current(value: Node, now: int) -> Node:
            pending = [value]
            while pending:
                node = pending[-1]
                rebuilds = node in rebuildable and is_stale(node, now)
                if rebuilds and (waiting := [operand for operand in node.inputs if used[operand] != now]):
                    pending += waiting
                    continue
                with located(node.source):
                    if rebuilds:
                        latest[node] = node.with_inputs([latest.get(x) or new[x] for x in node.inputs])
                    elif is_stale(node, now) and is_large(node, self._size):
                        latest[node] = ops.recompute(new[node], new[node])
                used[pending.pop()] = now
            return latest.get(value) or new[value]

        for node in graph.nodes:
            if node not in new:
                # A view makes nothing, so it waits for its own user to ask.
                asks = not node.op.source_index
                inputs = [current(x, times[node]) if asks and x in rebuildable else new[x] for x in node.inputs]
                if not asks and node in rebuildable:
                    used[node] = times[view_chain(node)[-1]]
                new[node] = node.with_inputs(inputs)
        return graph.with_results(new)
