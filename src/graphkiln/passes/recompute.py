"""Rebuilds cheap values where they are needed again, so that they need not live through the gap."""

from graphkiln.ir import Graph, Kind, Node, Tensor, located, ops
from graphkiln.ir.ops.maps import RECOMPUTE
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.symbolic import hint_of

LONG_GAP = 8  # in contractions; a residual connection spans fewer, and the way to the backward pass more
_SMALLEST_BYTES = 1 << 16
_DEAREST = 56  # vector instructions for each element
_DEEPEST = 32
_DEEPEST_SCORES = 128
_MOST_VISITS = 3  # What every layer reads, such as a mask, is kept.


def contraction_clock(graph: Graph) -> dict[Node, int]:
    """How many contractions come before each node."""
    times, now = {}, 0
    for node in graph.nodes:
        times[node] = now
        now += node.op.kind is Kind.CONTRACT
    return times


def _operands(node: Node) -> tuple[Node, ...]:
    return node.inputs[:1] if node.op is RECOMPUTE else node.inputs


def _is_large(node: Node) -> bool:
    return isinstance(node.type, Tensor) and hint_of(node.tensor.nbytes) >= _SMALLEST_BYTES


def _is_scores(node: Node) -> bool:
    """A shallow batched product that is larger than its operands, as in attention. Rebuilt, it stays in scratch."""
    if node.op is not CONTRACT or not (roles := roles_of(node)).batch:
        return False
    is_larger = all(hint_of(each.numel) < hint_of(node.numel) for each in node.inputs)
    return is_larger and hint_of(roles.extent(roles.summed)) <= _DEEPEST_SCORES


def _worth_rebuilding(graph: Graph, times: dict[Node, int]) -> set[Node]:
    """Maps and views that follow cheaply from small values, inputs, and values that stay alive anyway."""
    last_use = dict(times)
    for node in reversed(graph.nodes):
        # Using a view uses what it shows.
        needed = last_use[node] if node.op.source_index else times[node]
        for operand in _operands(node):
            last_use[operand] = max(last_use[operand], needed)
    outputs = set(graph.outputs)
    recipes: dict[Node, frozenset[Node]] = {}

    def is_at_hand(node: Node) -> bool:
        if node.op.source_index:
            return node in recipes
        is_input = node.op.kind is Kind.SOURCE or node.op.kind is Kind.STATE
        stays = last_use[node] - times[node] >= LONG_GAP or node in outputs
        return node in recipes or is_input or stays or not _is_large(node)

    for node in graph.nodes:
        is_cheap_kind = node.op.source_index or ((node.op.kind is Kind.MAP or _is_scores(node)) and _is_large(node))
        if is_cheap_kind and node not in outputs and all(map(is_at_hand, node.inputs)):
            recipe = frozenset([node]).union(*(recipes.get(each, ()) for each in node.inputs))
            if (
                len(recipe) <= _DEEPEST
                and sum(each.op is CONTRACT for each in recipe) <= 1
                and sum(each.op.cost for each in recipe) <= _DEAREST
            ):
                recipes[node] = recipe
    computed = {node for node, recipe in recipes.items() if any(not each.op.source_index for each in recipe)}
    shared = {node for node in computed if len({times[user] // LONG_GAP for user in graph.users[node]}) > _MOST_VISITS}
    return computed - shared.union(*(recipes[node] for node in shared))


def recompute_cheap_values(graph: Graph) -> Graph:
    times = contraction_clock(graph)
    rebuildable = _worth_rebuilding(graph, times)
    if not rebuildable:
        return graph
    new = {node: node for node in graph.parameters}
    latest: dict[Node, tuple[Node, int]] = {}  # each value's newest copy, and when that was last used

    def rebuilt(node: Node, now: int) -> Node:
        copy, used = latest.get(node, (new[node], times[node]))
        if now - used >= LONG_GAP:
            with located(node.source):
                if node in rebuildable:
                    copy = node.with_inputs([rebuilt(each, now) for each in node.inputs])
                elif _is_large(node):
                    copy = ops.recompute(new[node], new[node])
        latest[node] = copy, now
        return copy

    for node in graph.nodes:
        if node not in new:
            inputs = [rebuilt(each, times[node]) if each in rebuildable else new[each] for each in node.inputs]
            new[node] = node.with_inputs(inputs)
    return Graph(graph.parameters, [new[each] for each in graph.outputs], [new[each] for each in graph.effects])
