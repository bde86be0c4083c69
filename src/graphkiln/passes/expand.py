"""Decomposes composite ops into primitives, by inlining their bodies."""

import functools
from collections.abc import Callable

from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.regions import COMPOSITE, ITEM


def replace_composites(graph: Graph, results_of: Callable[[Node, list[Node]], list[Node] | None]) -> Graph:
    """`results_of` takes a composite and its new inputs, and gives what replaces its results, or None to keep it."""
    results: dict[Node, list[Node]] = {}

    def replace(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is COMPOSITE and (found := results_of(node, inputs)) is not None:
            results[node] = found
        elif node.op is ITEM and node.inputs[0] in results:
            position: int = node.attrs["position"]
            return results[node.inputs[0]][position]
        return None

    return graph.rewritten(replace)


def expand_composites(graph: Graph) -> Graph:
    expanded = functools.cache(expand_composites)
    return replace_composites(graph, lambda node, inputs: expanded(node.attrs["body"]).inlined(inputs))
