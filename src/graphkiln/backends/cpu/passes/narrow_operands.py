"""Keeps 8-bit and 16-bit values narrow on their way into a contraction, whose microkernel reads them as they are."""

from graphkiln.backends.cpu.passes.packing import Formats
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.ops.maps import COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import CONTRACT, REPAIR
from graphkiln.ir.ops.regions import COMPOSITE
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, without_reshapes
from graphkiln.ir.symbolic import at_most
from graphkiln.passes.precision import before_widening, rounded

_KEY_POSITIONS = {"attention": 1, "attention_backward": 2}  # among the operands
_MOST_UNROUNDED_KEYS = 16  # So short a sum gains no speed, and too little of its rounding cancels.


def _with_rounded_contractions(composite: Node, inputs: list[Node]) -> Node:
    body = composite.attrs["body"].rewritten(
        lambda node, operands: node.with_inputs(list(map(rounded, operands))) if node.op is CONTRACT else None
    )
    return COMPOSITE(*inputs, **{**composite.attrs, "body": body})


def round_attention_probabilities(graph: Graph, formats: Formats) -> Graph:
    """Attention on bfloat16 rounds its probabilities and their gradients, as eager's does, where that is quicker."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not COMPOSITE or (keys := _KEY_POSITIONS.get(node.attrs["name"])) is None:
            return None
        dtypes = {before_widening(without_reshapes(operand)).dtype for operand in inputs[: keys + 2]}
        if dtypes != {DType.BF16} or at_most(inputs[keys].shape[2], _MOST_UNROUNDED_KEYS):
            return None
        return _with_rounded_contractions(node, inputs)

    is_quicker = formats(DType.BF16, DType.BF16, DType.F32).group > 1
    return graph.rewritten(rewrite) if is_quicker and _widens_any(graph) else graph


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
    if any(value.op is CONSTANT and not dtype.holds(value.attrs["value"]) for value in narrow):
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

    return graph.rewritten(narrow) if _widens_any(graph) else graph


def _widens_any(graph: Graph) -> bool:
    return any(before_widening(node) is not node for node in graph.nodes)
