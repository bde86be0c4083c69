"""Promotes half-precision arithmetic and sums to float32, and rounds each result once."""

from graphkiln.ir import DType, Graph, Kind, Node, Tensor, ops
from graphkiln.ir.ops.maps import BITCAST, CAST, COPY, SELECT
from graphkiln.ir.ops.reductions import CONTRACT

_COMPUTING = Kind.MAP, Kind.REDUCE, Kind.SCAN, Kind.SCATTER
_EXACT_WIDENINGS = {(narrow, DType.F32) for narrow in (DType.F16, DType.BF16, DType.I8)} | {
    (DType.U8, DType.I32),
    (DType.I8, DType.I32),
}


def _is_half(node: Node) -> bool:
    return isinstance(node.type, Tensor) and node.dtype.is_half


def widen_half_precision(graph: Graph) -> Graph:
    if not any(map(_is_half, graph.nodes)):
        return graph
    unrounded_sums: dict[Node, Node] = {}

    def widen(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is CAST and node.dtype is DType.F32:
            return unrounded_sums.get(node.inputs[0])
        moves_bits = node.op in (CAST, BITCAST, SELECT, COPY)
        computes = node.op.kind in _COMPUTING or (node.op is CONTRACT and "dtype" not in node.attrs)
        if moves_bits or not computes or not any(map(_is_half, inputs)):
            return None
        wide = node.op(*(ops.cast(operand, operand.dtype.widened) for operand in inputs), **node.attrs)
        if node.op.kind is Kind.REDUCE:
            unrounded_sums[node] = wide
        return ops.cast(wide, node.dtype)

    return graph.rewritten(widen)


def before_widening(node: Node) -> Node:
    return node.inputs[0] if node.op is CAST and (node.inputs[0].dtype, node.dtype) in _EXACT_WIDENINGS else node


def rounded(x: Node) -> Node:
    return ops.cast(ops.cast(x, DType.BF16), DType.F32) if x.dtype is DType.F32 else x
