"""Blocked transpose: an elementwise kernel that reads a large transposed tensor fetches each cache line once."""

from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.views import TRANSPOSE, flatten, unflatten
from graphkiln.ir.symbolic import Shape, ceil_divide, hint_of, minimum, product
from graphkiln.tile.elements import Elements, loop_extent
from graphkiln.tile.program import Program, bounded

_ROWS = 128
_NARROWEST = 16
_ALIASING = 256  # Rows that are a multiple of this apart compete for a few sets of the cache.
_FEWEST_LINES = 512  # that one row of the result touches; fewer are still in L1 for the next row


def _transposed_shape(node: Node) -> Shape | None:
    """`[outer, rows, middle, columns]`, where the operand is contiguous along the rows."""
    if node.op is not TRANSPOSE:
        return None
    axis = node.attrs["order"].index(node.rank - 1)
    shape = product(node.shape[:axis]), node.shape[axis], product(node.shape[axis + 1 : -1]), node.shape[-1]
    _, rows, middle, columns = map(hint_of, shape)
    is_large = min(rows, columns) >= _NARROWEST and middle * columns >= _FEWEST_LINES
    return shape if axis < node.rank - 1 and is_large else None


def blocked_transpose_program(body: Graph) -> Program | None:
    """None for any other kind of kernel."""
    if any(node.op.kind not in (Kind.SOURCE, Kind.MAP, Kind.VIEW) for node in body.nodes):
        return None
    extent = loop_extent(body.outputs[0])
    shapes = filter(None, map(_transposed_shape, body.nodes))
    if not (shape := next((shape for shape in shapes if product(shape) == extent), None)):
        return None
    program, (outer, rows, middle, columns) = Program(), shape
    width = _NARROWEST if hint_of(rows) % _ALIASING == 0 else 2 * _NARROWEST
    elements, grid = Elements(body, program), (outer, ceil_divide(rows, _ROWS), middle, ceil_divide(columns, width))
    before, row_block, between, column_block = map(program.named, unflatten(program.grid(product(grid)), grid), grid)
    top, left = row_block * _ROWS, column_block * width
    with (
        program.loop(minimum(_ROWS, rows - top), _ROWS) as i,
        program.loop(minimum(width, columns - left), width, tiled=True) as j,
    ):
        position = flatten((before, bounded(top + i, rows), between, bounded(left + j, columns)), shape)
        for number in range(len(body.outputs)):
            program.add(elements.write(number, position))
    return program
