"""Half precision is for storage: arithmetic and sums run in float32, and round once."""

from graphkiln.ir import DType, Graph, Kind, Node, Tensor, ops
from graphkiln.ir.ops.maps import BITCAST, CAST, COPY, RECOMPUTE, SELECT
from graphkiln.ir.ops.reductions import CONTRACT, REPAIR
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE
from graphkiln.passes.packing import Formats

_COMPUTING = Kind.MAP, Kind.REDUCE, Kind.SCAN, Kind.SCATTER
_WIDENED = {DType.F16: DType.F32, DType.BF16: DType.F32, DType.U8: DType.I32, DType.I8: DType.I32}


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


def _before_widening(node: Node) -> Node:
    return node.inputs[0] if node.op is CAST and _WIDENED.get(node.inputs[0].dtype) is node.dtype else node


def _moved_operands(node: Node) -> int:
    """How many of its leading inputs the op only moves."""
    if node.op in (PLACE, CONCAT):
        return len(node.inputs)
    return int(bool(node.op.source_index) or node.op in (COPY, RECOMPUTE, GATHER))


def _narrowed(values: list[Node]) -> list[Node] | None:
    """The same numbers, if all come from one narrow type or are constants that it holds."""
    narrow = list(map(_before_widening, values))
    dtypes = {value.dtype for value in narrow if value.op is not CONSTANT}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is values[0].dtype:
        return None
    if any(value.op is CONSTANT and dtype.scalar(value.attrs["value"]) != value.attrs["value"] for value in narrow):
        return None
    return [ops.constant(x.attrs["value"], dtype, x.shape) if x.op is CONSTANT else x for x in narrow]


def narrow_operands(graph: Graph, formats: Formats) -> Graph:
    """Moves halves and bytes before they are widened, and lets contractions read halves as they are."""

    def narrow(node: Node, inputs: list[Node]) -> Node | None:
        if (count := _moved_operands(node)) and (moved := _narrowed(inputs[:count])):
            return ops.cast(node.op(*moved, *inputs[count:], **node.attrs), node.dtype)
        if node.op not in (CONTRACT, REPAIR) or not any(
            map(_is_half, operands := list(map(_before_widening, inputs[-2:])))
        ):
            return None
        # A dot instruction gains as much as a fast convolution algorithm, whose transforms would have to stay wide.
        if node.op is CONTRACT or formats(operands[0].dtype, operands[1].dtype, node.dtype).group > 1:
            return CONTRACT(*operands, **{**node.attrs, "dtype": node.dtype})
        return None

    return graph.rewritten(narrow) if any(_before_widening(node) is not node for node in graph.nodes) else graph
