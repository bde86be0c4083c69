"""The CPU's say in fusion. Conversions of a contraction's operands are done while they are packed."""

from graphkiln.fusion.candidates import Candidate
from graphkiln.fusion.clusters import Cluster, Preferences
from graphkiln.fusion.roots import choose_roots, free_to_clone, is_in_memory
from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.maps import CAST, LT, RECOMPUTE, SELECT, is_widening_cast
from graphkiln.ir.ops.quantized import EXPANDING
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.sources import CONSTANT, IOTA
from graphkiln.ir.ops.views import BROADCAST, GATHER
from graphkiln.tile.stencils import is_stencil


def _weight_casts(graph: Graph) -> set[Node]:
    """Roundings of inputs that only contractions read, such as autocast's. Storing one would cost a pass of its own."""
    inputs: set[Node] = set()
    for node in graph.nodes:
        if is_in_memory(node) or ((node.op.source_index or node.op is RECOMPUTE) and node.inputs[0] in inputs):
            inputs.add(node)
    operands: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (user.op is CONTRACT or (user in operands and user.op is not CAST) for user in graph.users[node])
        if (node.op.source_index or node.op in (CAST, RECOMPUTE)) and all(readers):
            operands.add(node)
    return {node for node in operands if node.op is CAST and node.dtype.is_half and node.inputs[0] in inputs}


def _is_length_mask(node: Node) -> bool:
    """`position < length`, from which a kernel learns where a ragged batch ends."""
    return node.op is LT and node.inputs[0].op is IOTA and node.inputs[1].op in (BROADCAST, RECOMPUTE)


def _picked_operands(graph: Graph) -> set[Node]:
    """Rows and matrices that are gathered only for batched products, as an expert's are. They need no copy."""
    operands: set[Node] = set()
    for node in reversed(graph.nodes):
        is_masked = node.op is SELECT and _is_length_mask(node.inputs[0]) and node.inputs[2].op is CONSTANT
        picks_rows = node.op is GATHER and node.attrs["axes"][-1] == node.rank - 1 and node.rank == 3
        readers = (
            (x.op is CONTRACT and roles_of(x).batch) or (x in operands and x.op is not GATHER)
            for x in graph.users[node]
        )
        if (is_masked or picks_rows or node.op is RECOMPUTE or is_widening_cast(node)) and all(readers):
            operands.add(node)
    picked: set[Node] = set()
    for node in graph.nodes:
        if node in operands and (node.op is GATHER or not picked.isdisjoint(node.inputs)):
            picked.add(node)
    return picked.union(filter(_is_length_mask, graph.nodes))


class CpuPreferences(Preferences):
    def roots(self, graph: Graph) -> set[Node]:
        quantized = (node for node in graph.nodes if node.op in EXPANDING)
        return choose_roots(
            graph, (), free_to_clone(graph).union(quantized, _weight_casts(graph), _picked_operands(graph))
        )

    def admits(self, cluster: Cluster, candidate: Candidate) -> bool:
        """Beside another kind of reduction, windows could not share their loads."""
        if candidate.root.op.kind is not Kind.REDUCE:
            return True
        reductions = (member.root for member in cluster.candidates if member.root.op.kind is Kind.REDUCE)
        return all(is_stencil(root) == is_stencil(candidate.root) for root in reductions)
