"""Folding, sound simplification and CSE, to a fixed point."""

from graphkiln.ir import Graph
from graphkiln.passes import algebra, folding, views
from graphkiln.passes.rewriter import rewrite

RULES = [*folding.RULES, *algebra.RULES, *views.RULES]


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, RULES)
