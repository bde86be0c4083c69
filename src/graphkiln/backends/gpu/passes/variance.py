"""One-pass variance over columns, as in a batch norm: both sums then fuse into whatever makes the values.

The sum of `(x - m) ** 2` is `sum(x * x) - 2 * m * sum(x) + n * m * m`. That cancels, so the sums are float64. A
bfloat16 square has 16 bits, so float32 adds a block's share exactly wherever the terms are alike enough to cancel.
"""

from graphkiln.backends.gpu.device import Gpu
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.ops.maps import MUL, SUB, is_widening_cast
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE
from graphkiln.ir.ops.target_ops import narrowest_type
from graphkiln.ir.ops.views import BROADCAST, RESHAPE


def _stored(x: Node) -> Node:
    while x.op is RESHAPE or is_widening_cast(x):
        x = x.inputs[0]
    return x


def _summed(node: Node) -> Node | None:
    is_sum = node.op is BLOCK_REDUCE and node.attrs["block"] == ALL_ROWS and node.dtype is DType.F32
    return _stored(node.inputs[0]) if is_sum else None


def _deviation(node: Node) -> Node | None:
    """For a sum of squared differences from one centre for each column, the difference."""
    if not (square := _summed(node)) or square.op is not MUL or square.inputs[0] is not square.inputs[1]:
        return None
    difference, columns = square.inputs[0], node.shape[1]
    if (
        difference.op is not SUB
        or not difference.inputs[0].rank
        or (centre := difference.inputs[1]).op is not BROADCAST
    ):
        return None
    return difference if centre.inputs[0].numel == centre.inputs[0].shape[-1] == centre.shape[-1] == columns else None


def sum_squares_in_one_pass(graph: Graph, gpu: Gpu) -> Graph:
    found = {node: difference.inputs for node in graph.nodes if (difference := _deviation(node))}
    values = {_stored(x) for x, _ in found.values()}
    values = {x for x in values if gpu.has_fast_float64 or x.dtype is DType.BF16}
    new = {node: node for node in graph.parameters}
    sums: dict[tuple[Node | None, object], tuple[Node, Node]] = {}

    def both_sums(matrix: Node) -> tuple[Node, Node]:
        x = matrix if narrowest_type([matrix]) is DType.BF16 else ops.cast(matrix, DType.F64)
        first, second = (BLOCK_REDUCE(terms, combiner="add", block=ALL_ROWS, dtype=DType.F64) for terms in (x, x * x))
        return first, second

    def rewritten(node: Node, inputs: list[Node]) -> Node | None:
        if _summed(node) in values:
            sums[_summed(node), node.shape] = pair = both_sums(inputs[0])
            return ops.cast(pair[0], DType.F32)
        if node not in found or not (known := sums.get((_stored(found[node][0]), node.shape))):
            return None
        centre = ops.cast(ops.reshape(new[found[node][1].inputs[0]], node.shape), DType.F64)
        total = known[1] - centre * (2 * known[0] - size_as(inputs[0].shape[0], DType.F64) * centre)
        return ops.cast(ops.elementwise("max", total, 0), DType.F32)

    def rule(node: Node, inputs: list[Node]) -> Node:
        new[node] = rewritten(node, inputs) or node.with_inputs(inputs)
        return new[node]

    return graph.rewritten(rule) if values else graph
