"""Store-to-load forwarding, which also defers every write of state until nothing in the graph can fail."""

from graphkiln.ir import Graph, Node, located, ops
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import CONTROL
from graphkiln.ir.ops.effects import ASSIGN, CHECK, CHECKPOINT, LOAD


def commit_effects(graph: Graph) -> Graph:
    """Leaves each ref one load of its first value and one assign of its last.

    Every assign waits for the commit token, which joins all checks, host ops and control flow: a failed run changes
    nothing.
    """
    start = ops.update_state()
    loaded: dict[Node, Node] = {}
    written: dict[Node, tuple[Node, str | None]] = {}
    fallible: list[Node] = []

    def forward(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is LOAD:
            ref = inputs[0]
            return written[ref][0] if ref in written else loaded.setdefault(ref, LOAD(ref, start))
        if node.op is ASSIGN:
            written[inputs[0]] = inputs[1], node.source
            return start
        if node.op in (CHECK, *HOSTED) or node.op in CONTROL:
            copy = node.with_inputs(inputs)
            fallible.append(copy if node.op is CHECK else ops.item(copy, 0))
            return copy
        return None

    forwarded = graph.rewritten(forward)
    commit = ops.update_state(*fallible)
    assigns = []
    for ref, (value, source) in written.items():
        if value is not loaded.get(ref):
            with located(source):
                assigns.append(ASSIGN(ref, value, commit))
    checkpoints = (effect for effect in forwarded.effects if effect.op is CHECKPOINT)
    return Graph(graph.parameters, forwarded.outputs, [commit, *assigns, *checkpoints])
