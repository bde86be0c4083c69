"""Decomposes composite ops into primitives, by inlining their bodies."""

from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.regions import COMPOSITE, ITEM


def expand_composites(graph: Graph) -> Graph:
    results: dict[Node, list[Node]] = {}
    bodies: dict[Graph, Graph] = {}

    def expand(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is COMPOSITE:
            body = node.attrs["body"]
            if body not in bodies:
                bodies[body] = expand_composites(body)
            results[node] = bodies[body].inlined(inputs)
        elif node.op is ITEM and node.inputs[0] in results:
            position: int = node.attrs["position"]
            return results[node.inputs[0]][position]
        return None

    return graph.rewritten(expand)
