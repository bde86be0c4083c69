"""Store-to-load forwarding, which also defers every write of state until nothing in the graph can fail."""

from graphkiln.ir import Graph, Node, located, ops
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import CONTROL
from graphkiln.ir.ops.effects import ASSIGN, CHECK, CHECKPOINT, LOAD
from graphkiln.ir.ops.updates import early_stores, store_behind


def commit_effects(graph: Graph) -> Graph:
    """Leaves each ref one load of its first value and one assign of its last.

    Every assign waits for the commit token, which joins all checks, host ops and control flow: a failed run changes
    nothing. Only a store of rows that are read back stays where `passes/state.py` put it.
    """
    start = ops.update_state()
    loaded: dict[Node, Node] = {}
    written: dict[Node, tuple[Node, str | None]] = {}
    fallible: list[Node] = []
    early = early_stores(graph)
    assigns: list[Node] = []

    def forward(node: Node, inputs: list[Node]) -> Node | None:
        if node in early:
            assigns.append(node.with_inputs(inputs))
            return assigns[-1]
        if store_behind(node):
            return None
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
    for ref, (value, source) in written.items():
        if value is not loaded.get(ref):
            with located(source):
                assigns.append(ASSIGN(ref, value, commit))
    checkpoints = (effect for effect in forwarded.effects if effect.op is CHECKPOINT)
    return Graph(graph.parameters, forwarded.outputs, [commit, *assigns, *checkpoints])
