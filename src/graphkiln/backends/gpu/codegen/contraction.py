"""A contraction as `tl.dot`, with its operands' views and its epilogue in the same kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.backends.gpu.codegen.arithmetic import constant
from graphkiln.backends.gpu.codegen.emitter import Computed, Emitter, Extents, Tile
from graphkiln.backends.gpu.codegen.kernel import Body, lower
from graphkiln.backends.gpu.codegen.memory_bound import column_sum, tiled_span
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.target_ops import narrowest_type
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of, product
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Apply, Load, Loop, Program, Range, Statement, Value

_GROUPED_ROW_BLOCKS = 8


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def dot_text(left: str, right: str, total: str, dtype: DType, gpu: Gpu) -> str:
    if dtype.is_half or gpu.allows_tf32:
        return f"lib.dot({left}, {right}, {total}, input_precision='tf32')"
    return f"lib.dot_in_parts({left}, {right}, {total})"


def narrowed(value: Value, dtype: DType) -> Value:
    """For a value that `dtype` holds exactly."""
    is_widened = isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype is dtype
    return value.operands[0] if is_widened else value.cast(dtype)


def dot_operand(emitter: Emitter, value: Value, extents: Extents, *summed: Range) -> str:
    """A tile with zeros beyond the summed ranges. A load gives those by itself, and can then be pipelined."""
    symbols = [index.symbol for index in summed]
    return emitter.spread(value, extents, () if isinstance(value, Load) and value.free.issuperset(symbols) else symbols)


def choose_tiling(sizes: Sequence[int], dtype: DType, is_crowded: bool, gpu: Gpu) -> Tiling:
    """The largest tile that still fills the GPU. A crowded epilogue needs more registers for each element."""
    batch, rows, columns, depth = sizes
    is_crowded = is_crowded or not dtype.is_half  # Operands in parts take registers too.
    candidates = [(128, 128, 8), (64, 128, 4), (64, 64, 4), (64, 32, 4), (32, 32, 4), (16, 32, 4), (16, 16, 2)]
    for down, across, warps in candidates:
        fits = down <= power_of_two(rows, 16) and across <= power_of_two(columns, 16)
        fills = batch * -(-rows // down) * -(-columns // across) >= 0.7 * gpu.multiprocessors
        if fits and fills and (not is_crowded or down * across <= 32 * 32 * warps):
            break
    step = power_of_two(depth, 16, 64 if dtype.is_half else 32)
    return Tiling(down, across, step, warps, min(4, gpu.shared_bytes // (2 * (down + across) * step * dtype.itemsize)))


class _Dot(Computed):
    def __init__(self, left: Value, right: Value, at: list[Size], steps: list[Range], tiling: Tiling, gpu: Gpu) -> None:
        assert DType.F64 not in (left.dtype, right.dtype), "float64 products are the library's"
        super().__init__(DType.F32, at, [left, right])
        self._steps, self._tiling, self._gpu = steps, tiling, gpu

    def emit(self, emitter: Emitter) -> str:
        (rows, columns, depth, *_), steps = self._tiling, self._steps
        total = emitter.variable(constant(0, DType.F32, (rows, columns)))
        with emitter.counted("0", emitter.index(steps[0].stop), depth) as start:
            for over in steps:
                emitter.bind_tile(over, emitter.tiles[over.symbol], start)
            left = dot_operand(emitter, self.operands[0], (rows, depth), steps[0])
            right = dot_operand(emitter, self.operands[1], (depth, columns), steps[1])
            emitter.line(f"{total} = {dot_text(left, right, total, self.operands[0].dtype, self._gpu)}")
        return total


def contraction_kernel(body: Graph, contraction: Node, gpu: Gpu) -> Body:
    roles, program = roles_of(contraction), Program()
    elements, dtype = Elements(body, program), narrowest_type(contraction.inputs)
    batch, height, width, depth = map(roles.extent, roles[:4])
    streams = len(body.outputs) + sum(parameter.numel == contraction.numel for parameter in body.parameters)
    is_crowded = streams > 3 or sum(node.op.cost for node in body.nodes) > 64
    tiling = choose_tiling([*map(hint_of, (batch, height, width, depth))], dtype, is_crowded, gpu)
    down, across = ceil_divide(height, tiling.rows), ceil_divide(width, tiling.columns)
    # Blocks that run together share both operands in cache.
    group = next((n for n in range(_GROUPED_ROW_BLOCKS, 0, -1) if down % n == 0), 1)
    counts = batch, down // group, across, group
    matrix, outer, column_piece, inner = unflatten(program.grid(product(counts)), counts)
    rows, row = tiled_span(program, outer * group + inner, tiling.rows, height)
    columns, column = tiled_span(program, column_piece, tiling.columns, width)
    steps = [program.range(depth, tiled=True) for _ in range(2)]

    def by_letter(letters: str, position: Size) -> dict[str, Size]:
        return dict(zip(letters, unflatten(position, tuple(roles.sizes[letter] for letter in letters)), strict=True))

    at = by_letter(roles.batch, program.named(matrix, batch)) | by_letter(roles.rows, row)
    at |= by_letter(roles.columns, column)
    sides = list(zip(contraction.inputs, (contraction.attrs["left"], contraction.attrs["right"]), strict=True))
    if not set(roles.rows) <= set(sides[0][1]) or not set(roles.columns) <= set(sides[1][1]):
        sides.reverse()
    left, right = (
        narrowed(elements.at(x, tuple(map((at | by_letter(roles.summed, step.index)).__getitem__, letters))), dtype)
        for (x, letters), step in zip(sides, steps, strict=True)
    )
    elements.give(contraction, _Dot(left, right, [matrix, rows.index, columns.index], steps, tiling, gpu))
    position = flatten(tuple(at[letter] for letter in contraction.attrs["result"]), contraction.shape)
    stores: list[Statement] = [
        column_sum(elements, number, rows, row, 0, column)
        if node.op is BLOCK_REDUCE
        else elements.write(number, position)
        for number, node in enumerate(body.outputs)
    ]
    program.add(Loop(rows, [Loop(columns, stores)]))
    tiles = [Tile(0, tiling.rows), Tile(1, tiling.columns), Tile(1, tiling.depth), Tile(0, tiling.depth)]
    symbols = [length.symbol for length in (rows, columns, *steps)]
    return lower(program, dict(zip(symbols, tiles, strict=True)), tiling.warps, tiling.stages)
