"""Code sinking: a weight's gradient waits until the gradient of its layer's input has been used.

Its other operand is often recomputed, such as an activation's or a norm's result. In this order that joins the kernel
of the same layer's gradient, which reads the same saved tensor. The weight's last reader also precedes its update.
"""

from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.maps import ADD
from graphkiln.passes.lifetimes import Clock

_FURTHEST = 6  # contractions, since both operands stay in memory meanwhile


def sink_weight_gradients(graph: Graph) -> Graph:
    clock, depths = Clock(graph), dict[Node, int]()
    for node in graph.nodes:
        depths[node] = (node.op.kind is Kind.CONTRACT) + max(map(depths.__getitem__, node.inputs), default=0)

    def is_final(node: Node) -> bool:
        return not any(user in clock.urgent for user in graph.users[node])

    def accumulates(node: Node) -> bool:
        return any(user.op is ADD for user in graph.users[node])

    def must_follow(node: Node, first: Node) -> bool:
        if node.op.kind is not Kind.CONTRACT:
            return bool(node.attrs.get("defines"))  # It may not wait, since no edge ties a size to its users.
        return depths[node] > depths[first] or clock.times[node] - clock.times[first] > _FURTHEST

    new = {node: node for node in graph.parameters}
    waiting: list[Node] = []

    def copy(node: Node) -> None:
        new[node] = node.with_inputs([new[operand] for operand in node.inputs])

    for node in graph.nodes:
        is_product = node.op.kind is Kind.CONTRACT
        if waiting and must_follow(node, waiting[0]):
            for delayed in waiting:
                copy(delayed)
            waiting = []
        if node not in new:
            if (is_product and is_final(node) and not accumulates(node)) or not all(x in new for x in node.inputs):
                waiting.append(node)
            else:
                copy(node)
    for delayed in waiting:
        copy(delayed)
    return graph.with_results(new)
