"""Weight prepacking: stores a contraction's operand as the panels that its microkernel reads, ahead of time."""

from collections import Counter
from collections.abc import Collection
from typing import Protocol

from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.packed import packed
from graphkiln.ir.ops.quantized import DECODE
from graphkiln.ir.ops.reductions import CONTRACT, Roles, roles_of
from graphkiln.ir.ops.views import transpose_by_letters
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.weights.constants import constant_nodes

_MANY_USES = 6
_LARGEST_SHARED_BYTES = 4 << 20
_NARROWEST = 3  # columns, or terms of the sum; anything less runs as a reduction


class OperandFormat(Protocol):
    """How a microkernel reads its operands."""

    @property
    def left(self) -> DType: ...
    @property
    def right(self) -> DType: ...
    @property
    def columns(self) -> int: ...
    @property
    def group(self) -> int: ...


class Formats(Protocol):
    def __call__(self, left: DType, right: DType, total: DType, *, scaled: bool = False) -> OperandFormat:
        """For prepacked weights."""


def is_wide(node: Node, roles: Roles) -> bool:
    fastest = next((letter for letter in reversed(node.attrs["result"]) if roles.sizes[letter] != 1), None)
    narrowest = min(hint_of(roles.extent(letters)) for letters in (roles.columns, roles.summed))
    return bool(fastest and fastest in roles.columns and narrowest >= _NARROWEST)


def _matrices(x: Node, term: str, roles: Roles, rows: str, columns: str) -> Node:
    groups = roles.batch, rows, columns
    return ops.reshape(transpose_by_letters(x, term, "".join(groups)), list(map(roles.extent, groups)))


def _column_side(node: Node) -> int | None:
    """Which operand holds the columns, in a contraction that runs on register tiles."""
    if (
        node.op is not CONTRACT
        or not (node.dtype.is_float or "dtype" in node.attrs)
        or "block" in node.attrs
        or not is_wide(node, roles := roles_of(node))
        or not roles.rows
    ):
        return None
    return int(roles.columns[0] in node.attrs["right"])


def _in_panels(decoded: Node, width: int) -> Node:
    """The weights stay narrow, and each call expands them from memory that it reads in order."""
    stored = (
        ops.reshape(packed(ops.reshape(x, (1, *x.shape)), width), x.shape) if x.rank else x for x in decoded.inputs
    )
    return decoded.with_inputs(list(stored))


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
        if weight.op is DECODE:
            width = formats(x.dtype, weight.dtype, node.dtype).columns
            return node.with_inputs([*inputs[:side], _in_panels(weight, width), *inputs[side + 1 :]])
        if roles.columns[0] in own:
            order = roles.batch + summed + roles.columns
            read = formats(x.dtype, weight.dtype, node.dtype)
            panels = packed(_matrices(weight, own, roles, summed, roles.columns), read.columns, read.group)
            weight = ops.reshape(panels, [roles.sizes[letter] for letter in order])
        else:
            order = roles.batch + roles.rows + summed
            weight = COPY(transpose_by_letters(weight, own, order))
        return CONTRACT(x, weight, **{**node.attrs, "left": other, "right": order})

    return graph.rewritten(rewrite) if chosen else graph
