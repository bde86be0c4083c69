"""Pads a large product's rows to whole 16-byte vectors, without which tensor cores are several times slower.

The usual case is a vocabulary of odd size. The padding is carried through the maps that follow, such as a
cross-entropy and its gradient, so that nothing is copied. Sums over a padded axis take the identity in its place.
"""

import functools

from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT
from graphkiln.ir import Graph, Kind, Node, ops
from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.maps import CAST, COPY
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE, identity_of, roles_of
from graphkiln.ir.ops.sources import CONSTANT, IOTA, RANDOM
from graphkiln.ir.ops.target_ops import narrowed, narrowest_type
from graphkiln.ir.ops.views import BROADCAST, RESHAPE, with_axis
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of

_MULTIPLE = 64  # Rows then start at whole cache lines too.
_NARROWEST = 512
_FEWEST_MULTIPLY_ADDS = 1 << 28


def _padded_size(size: Size) -> Size:
    return ceil_divide(size, _MULTIPLE) * _MULTIPLE


def _is_misaligned(node: Node) -> bool:
    if node.op is not CONTRACT or not node.dtype.is_float or not node.rank or not isinstance(node.shape[-1], int):
        return False
    roles, width = roles_of(node), node.shape[-1]
    is_large = width >= _NARROWEST and hint_of(node.numel * roles.extent(roles.summed)) >= _FEWEST_MULTIPLY_ADDS
    is_odd = width * narrowest_type(node.inputs).itemsize % POINTER_ALIGNMENT
    return is_large and bool(is_odd) and node.attrs["result"][-1] in roles.columns


def _with_zeros(x: Node, axis: int) -> Node:
    nothing = (0,) * x.rank
    return ops.pad(x, nothing, with_axis(nothing, axis, _padded_size(x.shape[axis]) - x.shape[axis]))


def _is_elementwise(node: Node) -> bool:
    return node.op.kind is Kind.MAP and node.op not in (CHECK, RANDOM, COPY) and any(x.rank for x in node.inputs)


class _Padder:
    def __init__(self) -> None:
        self._padded: dict[Node, Node] = {}  # by the slice of it that stands for the unpadded value
        self._widened = functools.cache(self._widen)

    def _widen(self, x: Node) -> Node:
        """With any values in the padding. A mask, such as a comparison with the label, is just computed wider."""
        if x in self._padded or not x.rank:
            return self._padded.get(x, x)
        shape = with_axis(x.shape, x.rank - 1, _padded_size(x.shape[-1]))
        if x.op is BROADCAST:
            (source,) = x.inputs
            return ops.broadcast(source if source.shape[-1] == 1 else self._widened(source), shape)
        if x.op in (IOTA, CONSTANT):
            return x.op(**{**x.attrs, "shape": shape})
        if _is_elementwise(x) and all(y.op in (IOTA, BROADCAST) or not y.rank for y in x.inputs):
            return x.op(*map(self._widened, x.inputs), **x.attrs)
        if x.op is CAST and x.dtype.itemsize > x.inputs[0].dtype.itemsize:
            return ops.cast(self._widened(x.inputs[0]), x.dtype)
        return COPY(_with_zeros(x, x.rank - 1)) if x.numel == x.shape[-1] else _with_zeros(x, x.rank - 1)

    def _filled(self, x: Node, width: Size, fill: Scalar) -> Node:
        """The fill goes in before any rounding, so that the value is stored as narrow as before."""
        if x.op is RESHAPE or (x.op is CAST and x.inputs[0].dtype.is_float and fill == 0):
            return x.with_inputs([self._filled(x.inputs[0], width, fill)])
        return ops.select(ops.cast(ops.iota(x.shape, -1), DType.I32) < hint_of(width), x, fill)

    def _contraction(self, node: Node, inputs: list[Node]) -> Node | None:
        terms = node.attrs["left"], node.attrs["right"]
        letters = {term[-1] for x, term in zip(inputs, terms, strict=True) if x in self._padded}
        letters = letters or ({node.attrs["result"][-1]} if _is_misaligned(node) else set())
        if len(letters) != 1:
            return None
        (letter,), dtype, operands = letters, narrowest_type(node.inputs), []
        for x, term in zip(inputs, terms, strict=True):
            if x in self._padded:
                x = self._filled(self._padded[x], x.shape[-1], 0)
            elif letter in term:
                x = ops.cast(COPY(_with_zeros(narrowed(x, dtype), term.index(letter))), x.dtype)
            operands.append(x)
        result = CONTRACT(*operands, **node.attrs)
        if (axis := node.attrs["result"].find(letter)) < 0:
            return result
        return self._sliced(result, node) if axis == node.rank - 1 else ops.narrow(result, axis, 0, node.shape[axis])

    def _sliced(self, padded: Node, like: Node) -> Node:
        self._padded[narrow := ops.narrow(padded, -1, 0, like.shape[-1])] = padded
        return narrow

    def rule(self, node: Node, inputs: list[Node]) -> Node | None:
        if node.op is CONTRACT and len(inputs) == 2:
            return self._contraction(node, inputs)
        if not any(x in self._padded for x in inputs):
            return None
        if _is_elementwise(node):
            return self._sliced(node.op(*map(self._widened, inputs), **node.attrs), node)
        x, width = self._padded.get(inputs[0]), inputs[0].shape[-1:]
        if x and node.op is RESHAPE and node.shape[-1:] == width:
            return self._sliced(ops.reshape(x, (*node.shape[:-1], x.shape[-1])), node)
        if x and node.op is REDUCE and x.rank - 1 in node.attrs["axes"]:
            return node.with_inputs([self._filled(x, width[0], identity_of(node.attrs["combiner"], x.dtype))])
        return self._sliced(REDUCE(x, **node.attrs), node) if x and node.op is REDUCE else None


def pad_products(graph: Graph) -> Graph:
    return graph.rewritten(_Padder().rule) if any(map(_is_misaligned, graph.nodes)) else graph
