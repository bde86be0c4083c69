"""Finds attention masks in a contraction's epilogue, so that fully masked tiles need not be computed."""

import numpy as np

from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.maps import ADD, DIV, MUL, SELECT
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import RESHAPE
from graphkiln.ir.symbolic import Size
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Value

_MOST_GROWTH = 1 << 16  # A sum of moderate numbers, scaled by this, still rounds away beside the lowest float.


class Masks:
    """The selections and additions that every use of the contraction's result goes through."""

    def __init__(self, body: Graph, contraction: Node) -> None:
        self._gates: list[tuple[Node, int]] = []
        node, growth = contraction, 1.0
        while node not in body.outputs and len(users := body.users[node]) == 1 and users[0].inputs.count(node) == 1:
            node, side = users[0], users[0].inputs.index(node)
            if node.op is ADD or (node.op is SELECT and side):
                self._gates.append((node, side))
            elif (node.op is MUL or (node.op is DIV and not side)) and (other := node.inputs[1 - side]).op is CONSTANT:
                factor = abs(other.attrs["value"])
                growth *= factor if node.op is MUL else 1 / (factor or 1e-300)
                if not growth <= _MOST_GROWTH:
                    break
            elif node.op is not RESHAPE:
                break

    def __bool__(self) -> bool:
        return bool(self._gates)

    def conditions(self, elements: Elements, position: Size) -> list[Value]:
        """Where any of these is false, the result is not used."""
        gates = (node.inputs[0] for node, side in self._gates if node.op is SELECT and side == 1)
        return [elements.flat(condition, position) for condition in gates if condition.rank]

    def hide(self, elements: Elements, position: Size) -> Value:
        """Whether any moderate sum at this position gives the same results."""

        def operand(node: Node, number: int) -> Value:
            x = node.inputs[number]
            return elements.flat(x, position) if x.rank else elements.at(x, ())

        first, *others = (
            operand(node, 1 - side) <= float(np.finfo(node.dtype.numpy).min) / 2
            if node.op is ADD
            else operand(node, 0).equals(side == 2)
            for node, side in self._gates
        )
        return sum(others, first)  # On bools, a sum is a disjunction.
