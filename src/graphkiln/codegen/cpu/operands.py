"""How a contraction's operands lie in memory, which decides how each is packed."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.codegen.cpu.indexing import Lanes
from graphkiln.codegen.tile import Buffer, Load, Range, Value, free_indices, values_below
from graphkiln.ir.symbolic import Size, hint_of, substitute

Element = Callable[[Size, Size, Size], Value]
Place = tuple[Buffer, Size]
_SCATTERED = 64  # elements between lanes, past which a stride is as bad as any


@dataclass(frozen=True)
class Operand:
    """One side of the product, indexed by batch, then its row or column, then the summed index."""

    element: Element
    runs_along_depth: bool
    stride: Size | None  # Set if it is a plain matrix in memory: the distance between its contiguous runs.
    cost: float  # vector instructions to compute an element

    def address(self, batch: Size, outer: Size, k: Size) -> Place:
        corner = self.element(batch, outer, k)
        assert isinstance(corner, Load)
        return corner.buffer, corner.position


def probe(element: Element, batch: Range, outer: Range, depth: Range, lanes: int) -> Operand:
    value = element(batch.index, outer.index, depth.index)
    values = values_below([value])
    loads = [each for each in values if isinstance(each, Load) and {outer.symbol, depth.symbol} <= each.free]

    def scatter(along: Range) -> int:
        strides = (Lanes(along, lanes).stride(load.position) for load in loads)
        return sum(_SCATTERED if each is None else min(abs(hint_of(each)), _SCATTERED - 1) for each in strides)

    runs_along_depth = scatter(depth) <= scatter(outer)
    along, across = (depth, outer) if runs_along_depth else (outer, depth)
    stride = None
    if isinstance(value, Load) and not value.needs:
        origin = substitute(value.position, {along.symbol: 0, across.symbol: 0})
        step = substitute(value.position, {along.symbol: 0, across.symbol: 1}) - origin
        if value.position == origin + step * across.index + along.index and not free_indices(step):
            stride = step
    gathers = min(scatter(depth), scatter(outer)) > len(loads)
    return Operand(element, runs_along_depth, stride, sum(each.cost for each in values) - 1 + 2 * lanes * gathers)
