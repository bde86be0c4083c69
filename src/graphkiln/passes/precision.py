"""Half precision is for storage: arithmetic and sums run in float32, and round once."""

from graphkiln.ir import DType, Graph, Kind, Node, Tensor, ops
from graphkiln.ir.ops.maps import BITCAST, CAST, COPY, RECOMPUTE, SELECT
from graphkiln.ir.ops.reductions import CONTRACT, REPAIR
from graphkiln.ir.ops.regions import COMPOSITE
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, without_reshapes
from graphkiln.passes.packing import Formats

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
        if (
            moves_bits
            or not (node.op.kind in _COMPUTING or (node.op is CONTRACT and "dtype" not in node.attrs))
            or not any(map(_is_half, inputs))
        ):
            return None
        wide = node.op(*(ops.cast(each, each.dtype.widened) for each in inputs), **node.attrs)
        if node.op.kind is Kind.REDUCE:
            unrounded_sums[node] = wide
        return ops.cast(wide, node.dtype)

    return graph.rewritten(widen)


def before_widening(node: Node) -> Node:
    return node.inputs[0] if node.op is CAST and (node.inputs[0].dtype, node.dtype) in _EXACT_WIDENINGS else node


def rounded(x: Node) -> Node:
    return ops.cast(ops.cast(x, DType.BF16), DType.F32) if x.dtype is DType.F32 else x


def _with_rounded_contractions(composite: Node, inputs: list[Node]) -> Node:
    body = composite.attrs["body"].rewritten(
        lambda node, operands: node.with_inputs(list(map(rounded, operands))) if node.op is CONTRACT else None
    )
    return COMPOSITE(*inputs, **{**composite.attrs, "body": body})


def round_attention_probabilities(graph: Graph, formats: Formats) -> Graph:
    """Attention on bfloat16 rounds its probabilities and their gradients, as eager's does, where that is quicker."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        is_attention = node.op is COMPOSITE and node.attrs["name"] in ("attention", "attention_backward")
        if not is_attention or any(
            before_widening(x).dtype is not DType.BF16 for x in map(without_reshapes, inputs[:3])
        ):
            return None
        return _with_rounded_contractions(node, inputs)

    is_quicker = formats(DType.BF16, DType.BF16, DType.F32).group > 1
    return graph.rewritten(rewrite) if is_quicker and any(map(_is_half, graph.nodes)) else graph


def _moved_operands(node: Node) -> int:
    """How many of its leading inputs the op only moves."""
    if node.op in (PLACE, CONCAT):
        return len(node.inputs)
    return int(bool(node.op.source_index) or node.op in (COPY, RECOMPUTE, GATHER))


def _narrowed(values: list[Node]) -> list[Node] | None:
    """The same numbers, if all come from one narrow type or are constants that it holds."""
    narrow = list(map(before_widening, values))
    dtypes = {value.dtype for value in narrow if value.op is not CONSTANT}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is values[0].dtype:
        return None
    if any(value.op is CONSTANT and dtype.scalar(value.attrs["value"]) != value.attrs["value"] for value in narrow):
        return None
    return [ops.constant(x.attrs["value"], dtype, x.shape) if x.op is CONSTANT else x for x in narrow]


def narrow_operands(graph: Graph, formats: Formats) -> Graph:
    """Moves halves and bytes before they are widened, and lets contractions of floats read them as they are."""

    def narrow(node: Node, inputs: list[Node]) -> Node | None:
        if (count := _moved_operands(node)) and (moved := _narrowed(inputs[:count])):
            return ops.cast(node.op(*moved, *inputs[count:], **node.attrs), node.dtype)
        operands = list(map(before_widening, inputs[-2:]))
        if node.op not in (CONTRACT, REPAIR) or not node.dtype.is_float or operands == inputs[-2:]:
            return None
        # A dot instruction gains as much as a fast convolution algorithm, whose transforms would have to stay wide.
        if node.op is CONTRACT or formats(operands[0].dtype, operands[1].dtype, node.dtype).group > 1:
            return CONTRACT(*operands, **{**node.attrs, "dtype": node.dtype})
        return None

    return graph.rewritten(narrow) if any(before_widening(node) is not node for node in graph.nodes) else graph
