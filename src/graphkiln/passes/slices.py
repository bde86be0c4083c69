"""Slice pushdown: moves a slice ahead of a contraction or a mask, so that only the part in use is computed."""

import functools

from graphkiln.ir import Graph, Kind, Node, ops
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.views import BROADCAST, REMAP, RESHAPE, axis_symbol, with_axis
from graphkiln.ir.symbolic import Shape, Size, of_atom, symbols_of


def _slice_starts(node: Node) -> Shape | None:
    """None unless the node is a block of its operand."""
    if node.op is not REMAP or node.rank != node.inputs[0].rank:
        return None
    axes = [axis_symbol(axis) for axis in range(node.rank)]
    starts = tuple(
        index - of_atom(axis) * (size != 1)
        for index, axis, size in zip(node.attrs["index"], axes, node.shape, strict=True)
    )
    return starts if all(symbols_of(start).isdisjoint(axes) for start in starts) else None


def narrow_mask(mask: Node, axis: int, start: Size, count: Size) -> Node:
    """As `ops.narrow`. A slice of matrices that are computed element by element is made from slices of the operands."""

    @functools.cache
    def block(node: Node, starts: Shape, shape: Shape) -> Node:
        if node.op is BROADCAST:
            repeats = [size == 1 for size in node.inputs[0].shape]
            inner_starts = tuple(0 if repeat else first for repeat, first in zip(repeats, starts, strict=True))
            inner_shape = tuple(1 if repeat else size for repeat, size in zip(repeats, shape, strict=True))
            return ops.broadcast(block(node.inputs[0], inner_starts, inner_shape), shape)
        if node.op is RESHAPE and node.shape[-(rank := node.inputs[0].rank) :] == node.inputs[0].shape:
            return ops.reshape(block(node.inputs[0], starts[-rank:], shape[-rank:]), shape)
        if node.op.kind is Kind.MAP and 1 not in node.shape[-2:] and any(operand.rank for operand in node.inputs):
            return node.op(*(block(x, starts, shape) if x.rank else x for x in node.inputs), **node.attrs)
        return ops.remap(node, shape, lambda *at: [first + index for first, index in zip(starts, at, strict=True)])

    narrowed = ops.narrow(mask, axis, start, count)
    if (outer := _slice_starts(mask)) is None:
        return narrowed
    return block(mask.inputs[0], with_axis(outer, axis, outer[axis] + start), narrowed.shape)


def narrow_contractions(graph: Graph) -> Graph:
    outputs = set(graph.outputs)
    narrowed = functools.cache(ops.narrow)  # Contractions that shared an operand still do.

    def narrow(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not REMAP or (whole := node.inputs[0]).op is not CONTRACT:
            return None
        if whole in outputs or len(graph.users[whole]) > 1 or (starts := _slice_starts(node)) is None:
            return None
        operands = list(inputs[0].inputs)
        for letter, start, count in zip(whole.attrs["result"], starts, node.shape, strict=True):
            for position, side in enumerate(("left", "right")):
                if letter in whole.attrs[side]:
                    operands[position] = narrowed(operands[position], whole.attrs[side].index(letter), start, count)
        return CONTRACT(*operands, **whole.attrs)

    return graph.rewritten(narrow)
