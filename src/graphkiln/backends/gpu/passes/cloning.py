"""Producer duplication: a cheap expression is recomputed in each consumer, since memory costs more than arithmetic."""

import math
from collections.abc import Collection

from graphkiln.fusion.roots import accumulates, free_to_clone
from graphkiln.ir import Graph, Kind, Node, Tensor
from graphkiln.ir.ops.effects import ASSIGN
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.lifetimes import data_inputs

_DEAREST = 40  # instructions for each element
_LONGEST_RECIPE = 24
_LAUNCH_INSTRUCTIONS = 30e6  # A small value is computed again under a broadcast, while that costs less than a launch.


def _evaluations(graph: Graph, free: Collection[Node]) -> dict[Node, float]:
    """How many times one user would compute a clone of each node, over all its elements."""
    counts: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        own: float = hint_of(node.numel) if isinstance(node.type, Tensor) else 0
        if node in free or node.op.source_index:
            own = max(own, counts.get(node, 0))
        for position, operand in enumerate(data_inputs(node)):
            is_reread = node.op.kind is Kind.CONTRACT or (node.op is GATHER and position == 0)
            counts[operand] = max(counts.get(operand, 0), math.inf if is_reread else own)
    return counts


def cheaper_to_clone(graph: Graph, roots: Collection[Node]) -> set[Node]:
    """`roots` are computed once, whatever they cost."""
    free, ends = free_to_clone(graph), [*graph.outputs, *(x.inputs[1] for x in graph.effects if x.op is ASSIGN)]
    stored, evaluations = {*roots, *map(without_reshapes, ends)}, _evaluations(graph, free)
    recipes: dict[Node, frozenset[Node]] = {}

    def is_worth_cloning(node: Node, recipe: frozenset[Node]) -> bool:
        cost, count = sum(member.op.cost for member in recipe), hint_of(node.numel)
        if cost > _DEAREST or len(recipe) > _LONGEST_RECIPE or (uses := evaluations.get(node, 0)) == math.inf:
            return False
        if uses > 2 * count:
            return cost * uses <= _LAUNCH_INSTRUCTIONS
        inputs = {operand for member in recipe for operand in data_inputs(member)} - recipe
        leaves = [operand for operand in inputs if 2 * hint_of(operand.numel) >= count]
        return sum(leaf.dtype.itemsize for leaf in leaves) <= node.dtype.itemsize

    for node in graph.nodes:
        is_plain = (
            (node.op.kind is Kind.MAP and node.op is not COPY) or node.op.source_index or node.op in (CONCAT, PLACE)
        )
        if (
            isinstance(node.type, Tensor)
            and (is_plain or node in free)
            and node not in stored
            and not accumulates(node)
        ):
            recipe = frozenset([node]).union(*(recipes.get(operand, ()) for operand in data_inputs(node)))
            if node in free or is_worth_cloning(node, recipe):
                recipes[node] = recipe
    return free.union(recipes)
