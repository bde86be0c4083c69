"""Target-specific ops: fused attention and vendor library calls. Instruction selection makes them, never a frontend."""

from collections.abc import Iterable
from typing import Any

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Node, Op
from graphkiln.ir.ops.maps import CAST, RECOMPUTE
from graphkiln.ir.symbolic import Size, product
from graphkiln.ir.types import Tensor, Type


def _by_position(x: Tensor, dtype: DType, features: Tensor | None = None) -> Tensor:
    batch, heads, length, _ = x.shape
    return Tensor(dtype, (batch, length, heads, (features or x).shape[3]))


def _statistic(query: Tensor) -> Tensor:
    return Tensor(DType.F32, (*query.shape[:3], 1))


def _infer_attend(query: Tensor, key: Tensor, value: Tensor, *_: Type, dtype: DType, **__: Any) -> Type:
    return _by_position(query, dtype, value), _statistic(query), _statistic(query)


def _infer_query_gradient(query: Tensor, *_: Type, dtype: DType, **__: Any) -> Type:
    return _by_position(query, dtype), _statistic(query)


def _infer_key_gradient(query: Tensor, key: Tensor, value: Tensor, *_: Type, dtype: DType, **__: Any) -> Type:
    return _by_position(key, dtype), _by_position(value, dtype)


# Each takes the query, key, value, mask, dropout factors and scale, and how many leading keys the mask allows each
# query (for the keys' gradient, trailing queries each key). A scalar mask, factor or count stands for none.
# Results in `dtype` are (batch, length, heads, features). The first gives the output, shift and factor.
ATTEND = Op("attend", Kind.CONTRACT, _infer_attend, None)
# Also takes the output's gradient, the shift, the factor and the output. Also gives each row's gradient times output.
ATTEND_QUERY_GRADIENT = Op("attend_query_gradient", Kind.CONTRACT, _infer_query_gradient, None)
# Takes those products in place of the output, and gives the gradients of the key and the value.
ATTEND_KEY_GRADIENT = Op("attend_key_gradient", Kind.CONTRACT, _infer_key_gradient, None)
# A vendor's routine, with one result or several.
# Once `views` is set, it holds the shape, strides and offset at which each operand is read.
LIBRARY = Op("library", Kind.CONTRACT, lambda *operands, routine, settings, result, views=(): result, None)
_ATTENTION_PRODUCTS = {ATTEND: 2, ATTEND_QUERY_GRADIENT: 3, ATTEND_KEY_GRADIENT: 4}


def flops_of(node: Node) -> Size:
    """Two for each multiply-add, with no credit for what masks and padding skip."""
    if products := _ATTENTION_PRODUCTS.get(node.op):
        query, key = node.inputs[:2]
        return 2 * products * query.numel * key.shape[2]
    if node.op is not LIBRARY or (routine := node.attrs["routine"]) == "bucket":
        return 0
    first, second = (shape for shape, *_ in node.attrs["views"][:2])
    if products := {"attention": 2, "attention_backward": 5}.get(routine):
        return 2 * products * product([*first, second[2]])
    if routine == "matmul":
        return 2 * node.numel * product(first[-1:])
    output = node.shape if routine == "convolution" else first
    return 2 * product(output) * product((node.shape if routine == "convolution_weight_gradient" else second)[1:])


def _stored_type(node: Node) -> DType:
    while node.op.source_index or node.op is RECOMPUTE:
        node = node.inputs[0]
    return node.inputs[0].dtype if node.op is CAST and node.inputs[0].dtype.is_half else node.dtype


def narrowest_type(operands: Iterable[Node]) -> DType:
    """The half-precision type that all the operands were widened from, or else their own."""
    first, *others = operands
    return _stored_type(first) if all(_stored_type(x) is _stored_type(first) for x in others) else first.dtype


def narrowed(node: Node, dtype: DType) -> Node:
    """For a node whose `narrowest_type` is `dtype`: the same views of what was widened."""
    views = []
    while node.dtype is not dtype and node.op is not CAST:
        views.append(node)
        node = node.inputs[0]
    node = node if node.dtype is dtype else node.inputs[0]
    for view in reversed(views):
        node = view.op(node, *view.inputs[1:], **view.attrs)
    return node
