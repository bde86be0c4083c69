"""How a contraction's operands lie in memory, which decides how each is packed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.indexing import Lanes
from graphkiln.ir.dtypes import DType
from graphkiln.ir.symbolic import Shape, Size, hint_of, product, substitute
from graphkiln.tile.program import Buffer, Load, Program, Range, Value, divisors_of, free_indices, values_below

Element = Callable[[Size, Size, Size], Value]
Place = tuple[Buffer, Size]
_PIECES = 128, 96, 64, 32
_LONGEST_RUN = 320
_SCATTERED = 64  # elements between lanes, past which a stride is as bad as any


@dataclass(frozen=True)
class Operand:
    """One side of the product, indexed by batch, then its row or column, then the summed index."""

    element: Element
    dtype: DType
    runs_along_depth: bool
    stride: Size | None  # Set if it is a plain matrix in memory: the distance between its contiguous runs.
    run: int | None  # Set if it is contiguous in stretches of this length, each with index arithmetic of its own.
    cost: float  # vector instructions to compute an element

    def address(self, batch: Size, outer: Size, k: Size) -> Place:
        corner = self.element(batch, outer, k)
        assert isinstance(corner, Load)
        return corner.buffer, corner.position


def _scatter(value: Value, along: Range, lanes: int) -> int:
    """Zero if every load that moves along the range is contiguous, and larger the further apart its lanes lie."""
    loads = [load for load in values_below([value]) if isinstance(load, Load) and along.symbol in load.free]
    strides = (Lanes(along, lanes).stride(load.position) for load in loads)
    return sum(
        _SCATTERED if stride is None else max(min(abs(hint_of(stride)), _SCATTERED) - 1, 0) for stride in strides
    )


def _divides_index(value: Value, along: Range) -> bool:
    return bool(divisors_of(along.symbol, (position for part in values_below([value]) for position in part.positions)))


def _runs(axes: Shape) -> Iterator[int]:
    """Lengths of trailing axes, longest first. A long one is cut into pieces that whole vectors fill."""
    for first in range(1, len(axes)):
        if isinstance(run := product(axes[first:]), int) and run > 1:
            piece = next((length for length in _PIECES if run % length == 0), run)
            if piece <= _LONGEST_RUN:
                yield piece


def probe(element: Element, program: Program, sizes: tuple[Shape, Shape, Shape], lanes: int) -> Operand:
    """`sizes` holds the axes that make up each of the three indices."""
    ranges = batch, outer, depth = [program.range(product(axes)) for axes in sizes]
    value = element(batch.index, outer.index, depth.index)
    cost = sum(part.cost for part in values_below([value]) if {outer.symbol, depth.symbol} <= part.free) - 1
    scatters = {2: _scatter(value, depth, lanes), 1: _scatter(value, outer, lanes)}
    axis = min(scatters, key=scatters.__getitem__)
    if scatters[axis] or _divides_index(value, ranges[axis]):
        options = [(scatters[axis], True, axis, 0)]
        for tried in (2, 1):
            for run in _runs(sizes[tried]):
                within, at = program.range(run), [over.index for over in ranges]
                at[tried] = program.range(ranges[tried].stop // run).index * run + within.index
                inner = element(*at)
                options.append((_scatter(inner, within, lanes), _divides_index(inner, within), tried, run))
        scatter, _, axis, run = min(options, key=lambda option: option[:2])
        return Operand(
            element, value.dtype, axis == 2, None, run or None, cost + lanes * (bool(scatter) + 8 / (run or lanes))
        )
    along, across = ranges[axis], ranges[3 - axis]
    if isinstance(value, Load) and not value.mask and all(x.free <= {batch.symbol} for x in value.needs):
        origin = substitute(value.position, {along.symbol: 0, across.symbol: 0})
        step = substitute(value.position, {along.symbol: 0, across.symbol: 1}) - origin
        if value.position == origin + step * across.index + along.index and not free_indices(step):
            return Operand(element, value.dtype, axis == 2, step, None, cost)
    return Operand(element, value.dtype, axis == 2, None, None, cost + isinstance(value, Load))
