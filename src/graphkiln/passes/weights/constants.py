"""Constant folding of weights: splits off the part of a graph that depends only on them, so that it runs once."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkiln.ir import Graph, Node, Tensor, ops
from graphkiln.ir.attributes import map_sizes
from graphkiln.ir.graph import COMPUTED_KINDS
from graphkiln.ir.ops.maps import is_widening_cast
from graphkiln.ir.ops.packed import PANELS
from graphkiln.ir.ops.quantized import EXPANDING
from graphkiln.ir.ops.regions import COMPOSITE, ITEM
from graphkiln.ir.ops.sources import LITERAL
from graphkiln.ir.ops.views import BROADCAST, RESHAPE, is_axis_symbol
from graphkiln.ir.symbolic import Expr, Size, hint_of

_LARGEST_TABLE_BYTES = 1 << 20  # Past this, index arithmetic is quicker to repeat than to read.


class Split(NamedTuple):
    """`once` takes the weights. `rest` takes the weights in `kept`, the outputs of `once`, then the other inputs."""

    once: Graph
    kept: tuple[int, ...]
    rest: Graph


def _has_sizes(node: Node) -> bool:
    def without_sizes(size: Expr) -> Size:
        return size if all(map(is_axis_symbol, size.symbols)) else 0

    described = node.type, *node.attrs.values()
    return bool(map_sizes(described, without_sizes) != described)


def constant_nodes(graph: Graph, weights: Collection[Node]) -> set[Node]:
    constants = set(weights)
    for node in graph.nodes:
        is_pure = node.op in (LITERAL, COMPOSITE, ITEM) or (
            node.op.kind in COMPUTED_KINDS and isinstance(node.type, Tensor)
        )
        if is_pure and constants.issuperset(node.inputs) and not _has_sizes(node):
            constants.add(node)
    return constants


def _is_better_unfolded(node: Node) -> bool:
    """Reading through it costs nothing, or saves memory."""
    return not node.inputs or is_widening_cast(node) or node.op in (RESHAPE, BROADCAST, PANELS, *EXPANDING)


def split_constants(graph: Graph, weights: Sequence[Node], also_once: Sequence[Node] = ()) -> Split:
    """The graph holds only primitives. `also_once` are constants to put after the other outputs of `once`."""
    constants, learned = constant_nodes(graph, weights), set(weights)
    for node in graph.nodes:
        if not learned.isdisjoint(node.inputs):
            learned.add(node)
    needed, folded = {*graph.outputs, *graph.effects}, {}
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        is_worthwhile = node in constants and (node in learned or hint_of(node.tensor.nbytes) <= _LARGEST_TABLE_BYTES)
        if is_worthwhile and not _is_better_unfolded(node):
            folded[node] = ops.parameter("folded", node.type)
        else:
            needed.update(node.inputs)
    rest = graph.rewritten(lambda node, inputs: folded.get(node))
    kept = tuple(number for number, weight in enumerate(weights) if weight in needed)
    fixed = set(weights)
    parameters = [*(weights[n] for n in kept), *folded.values(), *(x for x in graph.parameters if x not in fixed)]
    return Split(Graph(weights, [*folded, *also_once]), kept, Graph(parameters, rest.outputs, rest.effects))
