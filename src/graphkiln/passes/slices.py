"""Narrows a contraction of which only a slice is used."""

import functools

from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.views import REMAP, axis_symbol
from graphkiln.ir.symbolic import of_atom, symbols_of


def narrow_contractions(graph: Graph) -> Graph:
    outputs = set(graph.outputs)
    narrowed = functools.cache(ops.narrow)  # Contractions that shared an operand still do.

    def narrow(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not REMAP or (whole := node.inputs[0]).op is not CONTRACT or node.rank != whole.rank:
            return None
        axes = [axis_symbol(axis) for axis in range(node.rank)]
        starts = [
            index - of_atom(axis) * (size != 1)
            for index, axis, size in zip(node.attrs["index"], axes, node.shape, strict=True)
        ]
        if (
            whole in outputs
            or len(graph.users[whole]) > 1
            or any(not symbols_of(each).isdisjoint(axes) for each in starts)
        ):
            return None
        operands = list(inputs[0].inputs)
        for letter, start, count in zip(whole.attrs["result"], starts, node.shape, strict=True):
            for position, side in enumerate(("left", "right")):
                if letter in whole.attrs[side]:
                    operands[position] = narrowed(operands[position], whole.attrs[side].index(letter), start, count)
        return CONTRACT(*operands, **whole.attrs)

    return graph.rewritten(narrow)
