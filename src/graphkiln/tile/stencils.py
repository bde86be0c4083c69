"""Unroll-and-jam for sliding windows, as in pooling and depthwise convolution: neighbours share their loads."""

import functools

from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, REDUCE
from graphkiln.ir.ops.views import REMAP, RESHAPE, flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, ceil_divide, divides, hint_of, minimum, product
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Apply, Loop, Program, Reduction, Value, bounded

_TOGETHER = 4, 7, 5, 6, 3  # windows, the best first
_STEPS_PER_UNIT = 16
_WIDEST_WINDOW = 9
_FEWEST_CHANNELS = 8


def _shows_windows(x: Node, depth: int = 6) -> bool:
    if x.op is REMAP or not depth:
        return x.op is REMAP
    return (x.op is RESHAPE or x.op.kind is Kind.MAP) and any(_shows_windows(part, depth - 1) for part in x.inputs)


def is_stencil(node: Node) -> bool:
    """A reduction of `[..., places, *taps, channels]` over the taps."""
    if node.op is not REDUCE or node.rank < 2:
        return False
    (x,) = node.inputs
    if tuple(node.attrs["axes"]) != tuple(range(node.rank - 1, x.rank - 1)) or not isinstance(x.shape[-2], int):
        return False
    return 1 < x.shape[-2] <= _WIDEST_WINDOW and hint_of(x.shape[-1]) >= _FEWEST_CHANNELS and _shows_windows(x)


def stencil_program(body: Graph) -> Program | None:
    """None for any other kind of kernel."""
    reductions = [node for node in body.nodes if node.op in (REDUCE, BLOCK_REDUCE)]
    if not reductions or not all(is_stencil(node) and node.shape == reductions[0].shape for node in reductions):
        return None
    (*outer, places, _), program = reductions[0].shape, Program()
    together = next((count for count in _TOGETHER if divides(count, places)), _TOGETHER[0])
    elements, longest = Elements(body, program), together * _STEPS_PER_UNIT
    grid = *outer, ceil_divide(places, longest)
    *line, piece = map(program.named, unflatten(program.grid(product(grid)), grid), grid)
    length = minimum(longest, places - piece * longest)
    with program.loop(length // together, _STEPS_PER_UNIT) as step:
        first = bounded(piece * longest + step * together, places - together + 1)
        _add_windows(elements, reductions, [(*line, first + number) for number in range(together)])
    if not divides(together, places):
        with program.loop(length % together, together) as step:
            _add_windows(elements, reductions, [(*line, bounded(piece * longest + length - 1 - step, places))])
    return program


def _add_windows(elements: Elements, stencils: list[Node], places: list[Shape]) -> None:
    program, shape = elements.program, stencils[0].shape
    with program.loop(shape[-1], tiled=True) as channel:
        totals = {node: _totals(elements, node, places, channel) for node in stencils}
        for number, place in enumerate(places):
            for node in stencils:
                elements.give(node, totals[node][number])
            for output in range(len(elements.body.outputs)):
                program.add(elements.write(output, flatten((*place, channel), shape)))


def _totals(elements: Elements, node: Node, places: list[Shape], channel: Size) -> list[Reduction]:
    """One loop goes over the windows' rows, each of which is written out."""
    (x,), combiner = node.inputs, node.attrs["combiner"]
    *heights, width = x.shape[node.rank - 1 : -1]
    rows = elements.program.range(product(heights))
    row = unflatten(rows.index, tuple(heights))

    def of_row(place: Shape) -> Value:
        taps = (elements.at(x, (*place, *row, tap, channel)) for tap in range(hint_of(width)))
        return functools.reduce(lambda left, right: Apply(combiner, [left, right]), taps)

    totals = [Reduction(combiner, of_row(place), rows) for place in places]
    elements.program.add(Loop(rows, reductions=totals))
    return totals
