"""QDQ fusion: turns a product or convolution of dequantised operands into an integer one and a scaling."""

from typing import NamedTuple

from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.library.indexing import along
from graphkiln.ir.library.quantized import centred
from graphkiln.ir.library.spatial.convolution import Geometry
from graphkiln.ir.library.spatial.integer_convolution import integer_convolution
from graphkiln.ir.ops.maps import CAST, MUL, SUB
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.regions import ITEM, is_composite
from graphkiln.ir.ops.views import RESHAPE, TRANSPOSE, without_broadcast
from graphkiln.ir.symbolic import Size, at_most, product

_DEEPEST = 1 << 15  # This many products of two differences of bytes stay within 32 bits.


class _Dequantized(NamedTuple):
    """`(codes - zero) * scale`. The last two are scalars, or have the codes' rank."""

    codes: Node
    zero: Node | None
    scale: Node

    def varies_along(self) -> set[int]:
        return {axis for x in (self.zero, self.scale) if x for axis, size in enumerate(x.shape) if size != 1}


def _sums_exactly(depth: Size) -> bool:
    return at_most(depth, _DEEPEST)


def _through_view(view: Node, found: _Dequantized) -> _Dequantized | None:
    def moved(x: Node) -> Node:
        return view.op(x, **view.attrs) if x.rank else x

    if view.op is TRANSPOSE or not any(x.rank for x in (found.zero, found.scale) if x):
        return _Dequantized(view.op(found.codes, **view.attrs), found.zero and moved(found.zero), moved(found.scale))
    return None


def _dequantized(node: Node) -> _Dequantized | None:
    if node.op in (RESHAPE, TRANSPOSE):
        return (found := _dequantized(node.inputs[0])) and _through_view(node, found)
    if node.op is not MUL or node.dtype is not DType.F32 or (whole := node.inputs[0]).op is not CAST:
        return None
    difference = whole.inputs[0]
    wide, zero = difference, None
    if difference.op is SUB:
        wide, zero = difference.inputs[0], without_broadcast(difference.inputs[1])
    if wide.op is not CAST or wide.dtype is not DType.I32 or wide.shape != node.shape:
        return None
    codes = wide.inputs[0]
    if zero and (zero.op is not CAST or (zero := zero.inputs[0]).dtype is not codes.dtype):
        return None
    return _Dequantized(codes, zero, without_broadcast(node.inputs[1])) if codes.dtype in (DType.U8, DType.I8) else None


def _convolution(call: Node, x: _Dequantized, weight: _Dequantized) -> Node | None:
    if x.varies_along() or weight.varies_along() - {0} or not _sums_exactly(product(weight.codes.shape[1:])):
        return None
    *_, geometry, counts = call.attrs["settings"]

    def flat(parameter: Node) -> Node:
        return ops.reshape(parameter, () if parameter.numel == 1 else (parameter.numel,))

    zeros = flat(x.zero or ops.constant(0, x.codes.dtype)), weight.zero and flat(weight.zero)
    totals = integer_convolution(x.codes, weight.codes, *zeros, Geometry(*geometry), counts)
    return ops.cast(totals, DType.F32) * along(flat(x.scale) * flat(weight.scale), 1, totals.rank)


def _product(node: Node, a: _Dequantized, b: _Dequantized) -> Node | None:
    result, scale, roles = node.attrs["result"], ops.constant(1, DType.F32), roles_of(node)
    if not _sums_exactly(roles.extent(roles.summed)):
        return None
    for operand, term in ((a, node.attrs["left"]), (b, node.attrs["right"])):
        letters = [term[axis] for axis in sorted(operand.varies_along())]
        if len(letters) > 1 or not set(letters) <= set(result):
            return None
        shape = [operand.scale.numel if letter in letters else 1 for letter in result]
        scale = scale * ops.reshape(operand.scale, shape)
    return ops.cast(CONTRACT(centred(a.codes, a.zero), centred(b.codes, b.zero), **node.attrs), DType.F32) * scale


def fuse_quantized_layers(graph: Graph) -> Graph:
    """The integer sum is exact, so the result is nearer the true one than the sum of floats that it replaces."""

    def fuse(node: Node, inputs: list[Node]) -> Node | None:
        is_convolution = node.op is ITEM and is_composite(inputs[0], "convolution")
        if not is_convolution and node.op is not CONTRACT:
            return None
        a, b = map(_dequantized, inputs[0].inputs if is_convolution else inputs)
        if not a or not b:
            return None
        return _convolution(inputs[0], a, b) if is_convolution else _product(node, a, b)

    has_bytes = any(node.op is CAST and node.inputs[0].dtype in (DType.U8, DType.I8) for node in graph.nodes)
    return graph.rewritten(fuse) if has_bytes else graph
