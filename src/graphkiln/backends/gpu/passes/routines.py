"""Hands products and sorts to a vendor's library, and finds the memory from which it reads each operand."""

from collections.abc import Callable
from typing import NamedTuple

from graphkiln.fusion.roots import free_to_clone
from graphkiln.ir import DType, Graph, Node, Tensor, ops
from graphkiln.ir.ops.maps import ADD, CAST, COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import BUCKET, CONTRACT, roles_of
from graphkiln.ir.ops.target_ops import (
    LIBRARY,
    narrowed,
    narrowest_type,
)
from graphkiln.ir.ops.views import BROADCAST, RESHAPE, flatten, source_index, strides_of
from graphkiln.ir.symbolic import Shape, Size, Symbol, at_most, divides, dot, of_atom, substitute, symbols_of


def _matrix_product(contraction: Node, dtype: DType, bias: Node | None = None) -> Node:
    roles, result = roles_of(contraction), contraction.attrs["result"]
    sides = list(zip(contraction.inputs, (contraction.attrs["left"], contraction.attrs["right"]), strict=True))
    if not set(roles.rows) <= set(sides[0][1]) or not set(roles.columns) <= set(sides[1][1]):
        sides.reverse()
    wanted = (roles.batch, roles.rows, roles.summed), (roles.batch, roles.summed, roles.columns)
    operands = [
        ops.reshape(
            ops.transpose(narrowed(x, dtype), list(map(own.index, "".join(parts)))), [*map(roles.extent, parts)]
        )
        for (x, own), parts in zip(sides, wanted, strict=True)
    ]
    letters = roles.batch + roles.rows + roles.columns
    made = Tensor(dtype, tuple(map(roles.extent, roles[:3])))
    product = LIBRARY(*operands, *filter(None, [bias]), routine="matmul", settings=(), result=made)
    return ops.transpose(ops.reshape(product, [roles.sizes[x] for x in letters]), list(map(letters.index, result)))


class _Call(NamedTuple):
    """What one call of the library would compute: a contraction, perhaps plus a bias, in its operands' type."""

    result: Node
    bias: Node | None


def _bias_of(addend: Node, contraction: Node, dtype: DType) -> Node | None:
    roles = roles_of(contraction)
    is_matrix = contraction.rank == 2 and len(roles.rows) == len(roles.columns) == 1
    if is_matrix and addend.op is BROADCAST and addend.inputs[0].shape == (1, contraction.shape[1]):
        return addend.inputs[0] if narrowest_type(addend.inputs) is dtype else None
    return None


def possible_calls(graph: Graph) -> dict[Node, _Call]:
    """By contraction. A half-precision product goes to the library only with the cast that rounds it."""
    outputs, calls = set(graph.outputs), {}

    def only_user(node: Node, op: object) -> Node | None:
        users = graph.users[node]
        return users[0] if len(users) == 1 and node not in outputs and users[0].op is op else None

    for node in graph.nodes:
        if node.op is not CONTRACT or not node.dtype.is_float:
            continue
        dtype, total = narrowest_type(node.inputs), only_user(node, ADD)
        bias = _bias_of(total.inputs[1], node, dtype) if total and dtype.is_half else None
        result = total if total and bias else node
        if not dtype.is_half:
            calls[node] = _Call(result, bias)
        elif (cast := only_user(only_user(result, RESHAPE) or result, CAST)) and cast.dtype is dtype:
            calls[node] = _Call(cast, bias)
    return calls


def select_routines(graph: Graph, is_wanted: Callable[[Node], bool]) -> Graph:
    """Sorts always go to the library, and so do the contractions that it can take and that are wanted there."""
    calls = {call.result: (node, call.bias) for node, call in possible_calls(graph).items() if is_wanted(node)}
    new = {node: node for node in graph.parameters}

    def select(node: Node, inputs: list[Node]) -> Node:
        new[node] = node.with_inputs(inputs)
        if node.op is BUCKET:
            new[node] = LIBRARY(*inputs, routine="bucket", settings=(), result=node.tensor)
        elif node in calls:
            contraction, bias = calls[node]
            product = _matrix_product(new[contraction], node.dtype, bias and narrowed(new[bias], node.dtype))
            new[node] = ops.reshape(product, node.shape)
        return new[node]

    return graph.rewritten(select)


def strided_view(node: Node) -> tuple[Node, Shape, Size] | None:
    """What lies behind a node's views, with the strides and offset that give the node, if any do."""
    axes = [Symbol(f"axis{number}", limit=size) for number, size in enumerate(node.shape)]
    start = index = tuple(0 if axis.limit == 1 else of_atom(axis) for axis in axes)
    while node.op.source_index or node.op is RECOMPUTE:
        node, index = node.inputs[0], index if node.op is RECOMPUTE else source_index(node, index)
    position, origin = flatten(index, node.shape), dict.fromkeys(axes, 0)
    offset = substitute(position, origin)
    strides = tuple(substitute(position, origin | {axis: 1}) - offset for axis in axes)
    is_linear = position == offset + dot(start, strides) and symbols_of(offset).isdisjoint(axes)
    return (node, strides, offset) if is_linear and all(at_most(0, stride) for stride in strides) else None


def _suits_routine(routine: str, operand: Node, strides: Shape, offset: Size) -> bool:
    if routine.startswith("attention") and operand.dtype.is_half:
        return strides[-1] == 1 and all(step != 0 and divides(8, step) for step in strides[:-1]) and divides(8, offset)
    if routine == "matmul":
        return 1 in strides[-2:] or 1 in operand.shape[-2:]
    return all(n == 1 or a == b for n, a, b in zip(operand.shape, strides, strides_of(operand.shape), strict=True))


def put_operands_in_memory(graph: Graph) -> Graph:
    """The last pass. A call reads stored values through strides, and has a copy made of any other operand."""
    if not any(node.op is LIBRARY for node in graph.nodes):
        return graph
    cloned = free_to_clone(graph)
    new = {node: node for node in graph.parameters}
    copies: dict[Node, Node] = {}

    def resolve(node: Node, inputs: list[Node]) -> Node:
        if node.op is not LIBRARY or "views" in node.attrs:
            new[node] = node.with_inputs(inputs)
            return new[node]
        bases, views = [], []
        for operand in node.inputs:
            view = strided_view(operand)
            if view and view[0] not in cloned and _suits_routine(node.attrs["routine"], operand, *view[1:]):
                bases.append(new[view[0]])
                views.append((operand.shape, *view[1:]))
            else:
                bases.append(copies.get(operand) or copies.setdefault(operand, COPY(new[operand])))
                views.append((operand.shape, strides_of(operand.shape), 0))
        new[node] = LIBRARY(*bases, **{**node.attrs, "views": tuple(views)})
        return new[node]

    return graph.rewritten(resolve)
