"""Constant folding, including ops on empty tensors and gathers with constant indices."""

import numpy as np

from graphkiln.ir import Kind, Node, Tensor, ops
from graphkiln.ir.dtypes import Scalar
from graphkiln.ir.graph import COMPUTED_KINDS
from graphkiln.ir.interpreter import run_node
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.quantized import EXPANDING
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE, REPAIR, SEGMENT_REDUCE, identity_of
from graphkiln.ir.ops.sources import CONSTANT, LITERAL, RANDOM
from graphkiln.ir.ops.views import GATHER
from graphkiln.ir.symbolic import Size, maximum, minimum
from graphkiln.passes.rewriter import Rules

RULES = Rules()
_LARGEST_LITERAL = 1024


def constant_of(node: Node) -> Scalar | None:
    return node.attrs["value"] if node.op is CONSTANT else None


@RULES.on(*COMPUTED_KINDS)
def empty_result(node: Node) -> Node | None:
    if node.op is not CONSTANT and isinstance(node.type, Tensor) and node.numel == 0:
        return ops.constant(0, node.dtype, node.shape)
    return None


@RULES.on(REDUCE, SEGMENT_REDUCE, CONTRACT, GATHER)
def empty_operand(node: Node) -> Node | None:
    if node.inputs[0].numel != 0:
        return None
    return ops.constant(identity_of(node.attrs.get("combiner", "add"), node.dtype), node.dtype, node.shape)


@RULES.on(CHECK)
def check_that_holds(node: Node) -> Node | None:
    (condition,) = node.inputs
    return ops.update_state() if constant_of(condition) or condition.numel == 0 else None


@RULES.on(Kind.VIEW)
def view_of_constant(node: Node) -> Node | None:
    data = node.inputs[:1] if node.op is GATHER else node.inputs
    is_uniform = all(operand.op is CONSTANT for operand in data) and len({repr(constant_of(x)) for x in data}) == 1
    if is_uniform and node.op not in (REPAIR, *EXPANDING):
        return ops.constant(data[0].attrs["value"], node.dtype, node.shape)
    return None


def _is_small(node: Node) -> bool:
    return isinstance(node.numel, int) and node.numel <= _LARGEST_LITERAL


@RULES.on(*COMPUTED_KINDS)
def fold_constants(node: Node) -> Node | None:
    if not node.inputs or not node.op.reference or any(x.op not in (CONSTANT, LITERAL) for x in node.inputs):
        return None
    if node.op is RANDOM or not all(map(_is_small, (node, *node.inputs))):
        return None
    if any(getattr(size, "symbols", None) for name in ("index", "starts") for size in node.attrs.get(name, ())):
        return None
    with np.errstate(all="ignore"):
        return ops.literal(run_node(node, [run_node(operand, [], {}) for operand in node.inputs], {}))


@RULES.on(LITERAL)
def uniform_literal(node: Node) -> Node | None:
    data, width = node.attrs["blob"].data, node.dtype.itemsize
    if not data or data != data[:width] * (len(data) // width):
        return None
    value = np.frombuffer(data[:width], node.dtype.numpy).astype(node.dtype.widened.numpy).item()
    # A Python float does not keep a NaN's payload, which a bitcast can see.
    return None if value != value else ops.constant(value, node.dtype, node.shape)


@RULES.on(GATHER)
def constant_index_to_attribute(node: Node) -> Node | None:
    x, *indices = node.inputs
    if any(index.op is not CONSTANT for index in indices):
        return None

    def index_map(*at: Size) -> list[Size]:
        fixed = (index.attrs["value"] for index in indices)
        return [
            maximum(0, minimum(next(fixed), size - 1)) if axis is None else at[axis]
            for axis, size in zip(node.attrs["axes"], x.shape, strict=True)
        ]

    return ops.remap(x, node.shape, index_map)
