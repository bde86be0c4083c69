"""Finds the zeros that a tensor has been padded with, as a spectrum has whose high frequencies were dropped."""

import functools
from collections.abc import Callable

from graphkiln.ir import Node
from graphkiln.ir.ops.maps import ADD
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.views import BROADCAST, CONCAT, PLACE, REMAP, RESHAPE, TRANSPOSE, axis_symbol, with_axis
from graphkiln.ir.symbolic import Shape, at_most, maximum, minimum, of_atom

_DEEPEST = 64


def _union(first: Shape, second: Shape) -> Shape:
    return second if 0 in first else first if 0 in second else tuple(map(maximum, first, second))


def _from_operands(node: Node, of: Callable[[Node], Shape]) -> Shape:
    if node.op is ADD and all(operand.rank for operand in node.inputs):
        return _union(*map(of, node.inputs))
    if node.op is CONCAT:
        axis, joined = node.attrs["axis"], functools.reduce(_union, map(of, node.inputs))
        return with_axis(joined, axis, node.shape[axis])
    if node.op is PLACE and set(node.attrs["steps"]) == {1}:
        base, part = map(of, node.inputs)
        ends = (minimum(start + n, size) for start, n, size in zip(node.attrs["starts"], part, node.shape, strict=True))
        return base if 0 in part else _union(base, tuple(maximum(end, 0) for end in ends))
    if not node.op.source_index:
        return node.shape
    (source,), inner = node.inputs, of(node.inputs[0])
    if 0 in inner or (source.op is CONSTANT and source.attrs["value"] == 0):
        return (0,) * node.rank
    if node.op is TRANSPOSE:
        return tuple(inner[axis] for axis in node.attrs["order"])
    if node.op in (RESHAPE, BROADCAST) and [n for n in node.shape if n != 1] == [n for n in source.shape if n != 1]:
        kept = (extent for extent, size in zip(inner, source.shape, strict=True) if size != 1)
        return tuple(1 if size == 1 else next(kept) for size in node.shape)
    extents = list(node.shape)
    for axis in range(node.rank if node.op is REMAP else 0):
        for index, extent in zip(node.attrs["index"], inner, strict=True):
            if isinstance(start := index - of_atom(axis_symbol(axis)), int) and at_most(0, start):
                extents[axis] = minimum(extents[axis], maximum(extent - start, 0))
    return tuple(extents)


def unpadded_shape(x: Node) -> Shape:
    """Along each axis, the position from which all elements are known to be zero."""
    known: dict[Node, Shape] = {}

    def of(node: Node, depth: int = 0) -> Shape:
        if node.op is CONSTANT and node.attrs["value"] == 0:
            return (0,) * node.rank
        if node not in known and depth < _DEEPEST:
            known[node] = _from_operands(node, functools.partial(of, depth=depth + 1))
        return known.get(node, node.shape)

    return of(x)
