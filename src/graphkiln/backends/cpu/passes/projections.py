"""Merges projections of one input by constant weights, such as attention's three, into one wider contraction."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphkiln.ir import Graph, Kind, Node, ops
from graphkiln.ir.ops.maps import ADD
from graphkiln.ir.ops.quantized import DECODE, DEQUANTIZE, NIBBLES
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.views import RESHAPE, without_broadcast
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.weights.constants import constant_nodes

_MOST_ROWS = 256  # With more, each projection is long beside a barrier and the wait for its first weights.


class _Projection(NamedTuple):
    product: Node
    bias: Node | None
    result: Node


def _projection(graph: Graph, node: Node, constants: set[Node]) -> _Projection | None:
    if node.op is not CONTRACT or not node.dtype.is_float or [x in constants for x in node.inputs] != [False, True]:
        return None
    if node.inputs[1].op is DECODE:
        return None
    left, right, result = (node.attrs[side] for side in ("left", "right", "result"))
    if [letter for letter in result if letter in right] != [result[-1:]] or result[-1] in left:
        return None
    end, width = node, node.shape[-1]
    while len(users := graph.users[end]) == 1 and users[0].op is RESHAPE and users[0].shape[-1:] == (width,):
        end = users[0]
    if len(users) == 1 and users[0].op is ADD:
        for operand in users[0].inputs:
            bias = without_broadcast(operand)
            if bias in constants and bias.numel == width and bias.shape[-1:] == (width,):
                return _Projection(node, bias, users[0])
    return _Projection(node, None, node)


def _has_epilogue(graph: Graph, node: Node) -> bool:
    return any(x.op.kind is Kind.MAP or (x.op is RESHAPE and _has_epilogue(graph, x)) for x in graph.users[node])


def _joined(weights: Sequence[Node], axis: int) -> Node:
    """Quantised weights stay so."""
    first = weights[0]
    if first.op in (DEQUANTIZE, NIBBLES):
        operands = zip(*(weight.inputs for weight in weights), strict=True)
        return first.op(*(_joined(parts, axis) for parts in operands), **first.attrs)
    return ops.concat(weights, axis)


def _storage(weight: Node) -> object:
    is_quantized = weight.op in (DEQUANTIZE, NIBBLES)
    return (*weight.attrs.values(), *map(_storage, weight.inputs)) if is_quantized else weight.dtype


def merge_projections(graph: Graph, weights: Collection[Node]) -> Graph:
    """Leaves alone those whose activation or residual would no longer fuse."""
    if not weights:
        return graph
    constants = constant_nodes(graph, weights)
    groups: dict[object, list[_Projection]] = {}
    for node in graph.nodes:
        found = _projection(graph, node, constants)
        is_short = found and hint_of(node.numel) <= _MOST_ROWS * hint_of(node.shape[-1])
        if found and is_short and not _has_epilogue(graph, found.result):
            key = node.inputs[0], _storage(node.inputs[1]), *node.attrs.values(), not found.bias
            groups.setdefault(key, []).append(found)
    groups_by_first = {group[0].product: group for group in groups.values() if len(group) > 1}
    slices: dict[Node, Node] = {}

    def merge(node: Node, inputs: list[Node]) -> Node | None:
        if group := groups_by_first.get(node):
            axis = node.attrs["right"].index(node.attrs["result"][-1])
            whole = CONTRACT(inputs[0], _joined([x.product.inputs[1] for x in group], axis), **node.attrs)
            if biases := [ops.reshape(x.bias, x.bias.shape[-1:]) for x in group if x.bias]:
                whole += ops.concat(biases, 0)
            start = 0 * node.numel
            for projection in group:
                width = projection.product.shape[-1]
                slices[projection.result] = ops.reshape(ops.narrow(whole, -1, start, width), projection.result.shape)
                start += width
        return slices.get(node)

    return graph.rewritten(merge) if groups_by_first else graph
