"""Propagates the chunked axis (the rows) through ops: which axis of each operand corresponds to it, if any does."""

from collections.abc import Mapping

from graphkiln.ir import Kind, Node, Tensor
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.views import BROADCAST, RESHAPE, TRANSPOSE
from graphkiln.ir.symbolic import product

Axes = list[int | None]  # for each operand, its rows if it has any


def same_axis(reshaped: Node, node: Node, axis: int) -> int | None:
    """Where an axis of `node` lies among the same elements in another shape, if it stays whole."""
    outer = product(node.shape[:axis])
    alike = (number for number, size in enumerate(reshaped.shape) if size == node.shape[axis])
    return next((number for number in alike if product(reshaped.shape[:number]) == outer), None)


def _axes_of_letter(contraction: Node, letter: str) -> Axes:
    terms = contraction.attrs["left"], contraction.attrs["right"]
    return [term.index(letter) if letter in term else None for term in terms]


def operand_rows(node: Node, axis: int) -> Axes | None:
    """None unless each row of the result needs only the same row of any operand that has rows."""
    if node.op is CONTRACT:
        return _axes_of_letter(node, node.attrs["result"][axis])
    if node.op is REDUCE:
        return [[kept for kept in range(node.inputs[0].rank) if kept not in node.attrs["axes"]][axis]]
    if node.op is RESHAPE:
        return None if (found := same_axis(node.inputs[0], node, axis)) is None else [found]
    if node.op is TRANSPOSE:
        return [node.attrs["order"][axis]]
    if node.op is BROADCAST:
        return [axis if node.inputs[0].shape[axis] == node.shape[axis] else None]
    if node.op.kind is Kind.MAP and any(operand.shape == node.shape for operand in node.inputs):
        return [axis if operand.shape == node.shape else None for operand in node.inputs]
    return None


def follow_rows(node: Node, known: Mapping[Node, int]) -> tuple[int | None, Axes] | None:
    """The rows of a node, or None for a sum over them, then its operands'. None if neither fits the known rows."""
    if not isinstance(node.type, Tensor):
        return None
    choices: list[tuple[int | None, Axes | None]] = [
        (axis, operand_rows(node, axis)) for axis in ([known[node]] if node in known else range(node.rank))
    ]
    if node.op is CONTRACT and node not in known:
        summed = (letter for letter in node.attrs["left"] if letter not in node.attrs["result"])
        choices += [(None, _axes_of_letter(node, letter)) for letter in summed]
    elif node.op is REDUCE and node.attrs["combiner"] == "add":
        choices += [(None, [axis]) for axis in node.attrs["axes"]]
    for axis, axes in choices:
        if axes and all(known.get(operand, rows) == rows for operand, rows in zip(node.inputs, axes, strict=True)):
            return axis, axes
    return None
