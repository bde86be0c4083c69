"""Lays out the operands of a contraction so that the CPU's kernel reads them where they lie."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.ops.maps import CAST, COPY, SUB
from graphkiln.ir.ops.packed import packed
from graphkiln.ir.ops.reductions import CONTRACT, Roles, roles_of
from graphkiln.ir.ops.views import BROADCAST
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.constants import constant_nodes

_MANY_USES = 6
_LARGEST_SHARED_BYTES = 4 << 20
_NARROWEST = 3  # columns, or terms of the sum; anything less runs as a reduction


class OperandFormat(Protocol):
    """How a microkernel reads its operands."""

    @property
    def left(self) -> DType: ...
    @property
    def columns(self) -> int: ...
    @property
    def group(self) -> int: ...


# From the types of the left operand, the right one and the result.
Formats = Callable[[DType, DType, DType], OperandFormat]


def _is_wide(node: Node, roles: Roles) -> bool:
    fastest = next((letter for letter in reversed(node.attrs["result"]) if roles.sizes[letter] != 1), None)
    narrowest = min(hint_of(roles.extent(each)) for each in (roles.columns, roles.summed))
    return bool(fastest and fastest in roles.columns and narrowest >= _NARROWEST)


def _ordered(x: Node, term: str, order: str) -> Node:
    return ops.transpose(x, [term.index(letter) for letter in order])


def _matrices(x: Node, term: str, roles: Roles, rows: str, columns: str) -> Node:
    groups = roles.batch, rows, columns
    return ops.reshape(_ordered(x, term, "".join(groups)), list(map(roles.extent, groups)))


def _column_side(node: Node) -> int | None:
    """Which operand holds the columns, in a float contraction that runs on register tiles."""
    if (
        node.op is not CONTRACT
        or not node.dtype.is_float
        or not _is_wide(node, roles := roles_of(node))
        or not roles.rows
    ):
        return None
    return int(roles.columns[0] in node.attrs["right"])


def pack_weights(graph: Graph, weights: Collection[Node], formats: Formats) -> Graph:
    """Packs what is constant, and what many contractions would each pack, such as the weight of a recurrence."""
    constants = constant_nodes(graph, weights) if weights else set()
    sides = {node: side for node in graph.nodes if (side := _column_side(node)) is not None and node not in constants}
    readings = {node: (node.inputs[side], node.attrs["left"], node.attrs["right"]) for node, side in sides.items()}
    uses = Counter(readings.values())
    chosen = {}
    for node, side in sides.items():
        if not constants.isdisjoint(node.inputs):
            chosen[node] = int(node.inputs[1] in constants)
        elif uses[readings[node]] >= _MANY_USES and hint_of(node.inputs[side].tensor.nbytes) <= _LARGEST_SHARED_BYTES:
            chosen[node] = side

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node not in chosen:
            return None
        roles, side, terms = roles_of(node), chosen[node], (node.attrs["left"], node.attrs["right"])
        x, weight, other, own = inputs[1 - side], inputs[side], terms[1 - side], terms[side]
        summed = "".join(letter for letter in other if letter in roles.summed)
        if roles.columns[0] in own:
            order = roles.batch + summed + roles.columns
            read = formats(x.dtype, weight.dtype, node.dtype)
            panels = packed(_matrices(weight, own, roles, summed, roles.columns), read.columns, read.group)
            weight = ops.reshape(panels, [roles.sizes[letter] for letter in order])
        else:
            order = roles.batch + roles.rows + summed
            weight = COPY(_ordered(weight, own, order))
        return CONTRACT(x, weight, **{**node.attrs, "left": other, "right": order})

    return graph.rewritten(rewrite) if chosen else graph


class _Quantized(NamedTuple):
    """`values - zero`, both int32. The values fit in `dtype`, and the zero is the same all along the sum."""

    values: Node
    zero: Node
    dtype: DType
    term: str

    @staticmethod
    def of(operand: Node, term: str, summed: str) -> "_Quantized | None":
        values, zero = operand.inputs if operand.op is SUB else (operand, ops.constant(0, operand.dtype))
        zero = zero.inputs[0] if zero.op is BROADCAST else zero
        is_steady = all(size == 1 for letter, size in zip(term, zero.shape, strict=False) if letter in summed)
        if values.op is not CAST or values.inputs[0].dtype not in (DType.U8, DType.I8) or not is_steady:
            return None
        return _Quantized(values, zero, values.inputs[0].dtype, term) if values.shape == operand.shape else None

    def as_matrices(self, dtype: DType, roles: Roles, outer: str) -> tuple[Node, Node]:
        """`[batch, outer, summed]` and its zero, moved into the range of another type."""
        shift = 0 if dtype is DType.I16 else int(dtype.lowest) - int(self.dtype.lowest)
        values = _matrices(self.values + shift, self.term, roles, outer, roles.summed)
        if not self.zero.rank:
            return values, self.zero + shift
        once = roles._replace(sizes=roles.sizes | dict.fromkeys(roles.summed, 1))
        zero = ops.broadcast(self.zero + shift, [once.sizes[letter] for letter in self.term])
        return values, _matrices(zero, self.term, once, outer, roles.summed)


def pack_integer_products(graph: Graph, formats: Formats) -> Graph:
    """Multiplies 8-bit operands as they are, and corrects for their zero points afterwards."""
    read = formats(DType.U8, DType.I8, DType.I32)

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not CONTRACT or node.dtype is not DType.I32 or not _is_wide(node, roles := roles_of(node)):
            return None
        terms = node.attrs["left"], node.attrs["right"]
        operands = [_Quantized.of(x, term, roles.summed) for x, term in zip(inputs, terms, strict=True)]
        left, right = operands if roles.columns[0] in terms[1] else operands[::-1]
        if not left or not right:
            return None
        a, a_zero = left.as_matrices(read.left, roles, roles.rows)
        b, b_zero = right.as_matrices(DType.I8, roles, roles.columns)
        rows = COPY(ops.cast(a, read.left))
        columns = packed(ops.transpose(ops.cast(b, DType.I8), [0, 2, 1]), read.columns, read.group)
        total = CONTRACT(rows, columns, left="bmk", right="bkn", result="bmn", dtype=DType.I32)
        a_sums = ops.reduce("add", ops.cast(rows, DType.I32), [2], keep_axes=True)
        b_sums = ops.transpose(ops.reduce("add", b - b_zero, [2], keep_axes=True), [0, 2, 1])
        total = total - a_sums * (ops.transpose(b_zero, [0, 2, 1]) if b_zero.rank else b_zero) - a_zero * b_sums
        order = roles.batch + roles.rows + roles.columns
        return _ordered(ops.reshape(total, [roles.sizes[letter] for letter in order]), order, node.attrs["result"])

    has_any = any(node.op is CONTRACT and node.dtype is DType.I32 for node in graph.nodes)
    return graph.rewritten(rewrite) if has_any else graph
