"""Loop-invariant code motion for packing: the weights that a loop multiplies by are packed once, before it."""

from graphkiln.backends.cpu.passes.narrow_operands import narrow_operands
from graphkiln.backends.cpu.passes.packing import Formats, pack_weights
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.control import LOOP
from graphkiln.ir.ops.packed import PANELS
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.expand import expand_composites
from graphkiln.passes.lifetimes import typical_bytes
from graphkiln.passes.precision import widen_half_precision
from graphkiln.passes.simplify import simplify
from graphkiln.passes.weights.constants import split_constants

_FEWEST_TRIPS = 4
_MOST_BYTES = 16 << 20  # of copies, which live as long as the loop


def pack_before_loops(graph: Graph, formats: Formats) -> Graph:
    def hoist(loop: Node, inputs: list[Node]) -> Node | None:
        if loop.op is not LOOP or ((trips := loop.attrs["trips"]) is not None and hint_of(trips) < _FEWEST_TRIPS):
            return None
        body = simplify(
            narrow_operands(simplify(widen_half_precision(expand_composites(loop.attrs["regions"][0]))), formats)
        )
        varying = loop.attrs["carries"] + loop.attrs["sequences"]
        given = dict(zip(body.parameters, inputs[1:], strict=True))
        weights = [parameter for parameter in body.parameters[varying:] if isinstance(parameter.numel, int)]
        once, kept, rest = split_constants(pack_weights(body, weights, formats), weights)
        if all(node.op is not PANELS for node in rest.nodes) or sum(map(typical_bytes, once.outputs)) > _MOST_BYTES:
            return None
        fixed = len(kept) + len(once.outputs)
        given |= zip(rest.parameters[len(kept) : fixed], once.inlined([given[x] for x in weights]), strict=True)
        body = Graph([*rest.parameters[fixed:], *rest.parameters[:fixed]], rest.outputs, rest.effects)
        return LOOP(inputs[0], *map(given.__getitem__, body.parameters), **{**loop.attrs, "regions": (body,)})

    return graph.rewritten(hoist) if any(node.op is LOOP for node in graph.nodes) else graph
