"""Layout assignment: chooses the order of axes in memory for every intermediate.

Tensors are row-major, so a layout is a choice of where transposes stand. Values that are connected by elementwise ops,
transposes, slices and concatenations form a family with one layout. The family's producers and consumers vote for it,
weighted by their sizes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from graphkiln.ir import Graph, Kind, Node, Tensor, ops
from graphkiln.ir.ops.effects import CHECK, CHECKPOINT
from graphkiln.ir.ops.maps import COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.sources import RANDOM
from graphkiln.ir.ops.views import BROADCAST, CONCAT, PLACE, REMAP, TRANSPOSE, axis_symbol, source_index
from graphkiln.ir.symbolic import hint_of, symbols_of

Order = tuple[int, ...]
_FIXED_VOTE = 4
_CONTRACTION_VOTE = 1  # It can write any order, but was written with one in mind.


def _is_slice(node: Node) -> bool:
    if node.op is not REMAP or node.rank != node.inputs[0].rank:
        return False
    axes = [axis_symbol(axis) for axis in range(node.rank)]
    return all(
        symbols_of(index).intersection(axes) <= {axis} for index, axis in zip(node.attrs["index"], axes, strict=True)
    )


def _is_member(node: Node) -> bool:
    if not isinstance(node.type, Tensor) or node.rank < 2:
        return False
    is_map = node.op.kind is Kind.MAP and node.op not in (RANDOM, COPY) and bool(node.inputs)
    return is_map or node.op in (TRANSPOSE, CONTRACT, CONCAT, PLACE) or _is_slice(node)


def _linked_inputs(node: Node) -> list[Node]:
    return [] if node.op is CONTRACT else [operand for operand in node.inputs if operand.rank]


def _reordered(node: Node, inputs: list[Node], order: Order) -> Node:
    """The member's transpose, computed from transposed operands."""

    def permuted(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axis] for axis in order)

    if node.op is CONTRACT:
        return CONTRACT(*inputs, **{**node.attrs, "result": "".join(permuted(node.attrs["result"]))})
    operands = [ops.transpose(operand, order) if operand.rank else operand for operand in inputs]
    if node.op is REMAP:
        back = ops.inverse_order(order)
        return ops.remap(
            operands[0], permuted(node.shape), lambda *at: permuted(source_index(node, tuple(at[i] for i in back)))
        )
    if node.op is CONCAT:
        return ops.concat(operands, order.index(node.attrs["axis"]))
    attrs = {name: permuted(per_axis) for name, per_axis in node.attrs.items()} if node.op is PLACE else node.attrs
    return node.op(*operands, **attrs)


def _family(graph: Graph, first: Node) -> dict[Node, Order]:
    """For each member, the axis of `first` that each of its own axes stands for."""
    labels = {first: tuple(range(first.rank))}
    pending = [first]
    while pending:
        node = pending.pop()
        own = labels[node]
        found = []
        for operand in filter(_is_member, _linked_inputs(node)):
            order = ops.inverse_order(node.attrs["order"]) if node.op is TRANSPOSE else range(node.rank)
            found.append((operand, order))
        for user in graph.users[node]:
            if _is_member(user) and user.op is not CONTRACT:
                found.append((user, user.attrs["order"] if user.op is TRANSPOSE else range(node.rank)))
        for other, order in found:
            if other not in labels:
                labels[other] = tuple(own[axis] for axis in order)
                pending.append(other)
    return labels


def _elect(graph: Graph, labels: dict[Node, Order], outputs: set[Node]) -> Order:
    votes: Counter[Order] = Counter()
    for node, own in labels.items():
        for operand in _linked_inputs(node):
            indifferent = operand.op is BROADCAST or (operand.op.kind is Kind.MAP and operand.op is not COPY)
            if not indifferent and operand not in labels:
                order = ops.inverse_order(node.attrs["order"]) if node.op is TRANSPOSE else range(node.rank)
                votes[tuple(own[axis] for axis in order)] += _FIXED_VOTE * hint_of(operand.numel)
        flexible = CONTRACT, REDUCE, CHECK, CHECKPOINT, RECOMPUTE, BROADCAST
        if node in outputs or any(user not in labels and user.op not in flexible for user in graph.users[node]):
            votes[own] += _FIXED_VOTE * hint_of(node.numel)
        if node.op is CONTRACT:
            votes[own] += _CONTRACTION_VOTE * hint_of(node.numel)
    return votes.most_common(1)[0][0] if votes else next(iter(labels.values()))


def choose_layouts(graph: Graph) -> Graph:
    outputs = set(graph.outputs)
    orders: dict[Node, Order] = {}
    for node in graph.nodes:
        if node not in orders and node.op is TRANSPOSE:
            labels = _family(graph, node)
            winner = _elect(graph, labels, outputs)
            orders |= {member: tuple(map(own.index, winner)) for member, own in labels.items()}

    def reorder(node: Node, inputs: list[Node]) -> Node | None:
        order = orders.get(node)
        if order is None or node.op is TRANSPOSE or list(order) == sorted(order):
            return None
        return ops.transpose(_reordered(node, inputs, order), ops.inverse_order(order))

    return graph.rewritten(reorder)
