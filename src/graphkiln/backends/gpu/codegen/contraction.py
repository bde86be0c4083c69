"""A contraction as `tl.dot`, with its operands' views and its epilogue in the same kernel."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from graphkiln.backends.gpu.codegen.arithmetic import constant
from graphkiln.backends.gpu.codegen.emitter import Emitter, Extents, Named, Tile
from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT, Body, Schedule, body_of
from graphkiln.backends.gpu.codegen.memory_bound import column_sum, tiled_span
from graphkiln.backends.gpu.device import Gpu
from graphkiln.ir import DType, Graph
from graphkiln.ir.graph import reachable
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, CONTRACT, roles_of
from graphkiln.ir.ops.target_ops import narrowest_type
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, divides, minimum, product, substitute
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Apply, Load, Loop, Program, Range, Statement, Value, bounded, free_indices

_GROUPED_ROW_BLOCKS = 8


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


class _Matrix(NamedTuple):
    """An operand that TMA can load: aligned, dense rows of one argument."""

    argument: int
    offset: Size
    pitch: Size
    is_transposed: bool


class Product:
    """A contraction as a batch of matrix products."""

    def __init__(self, body: Graph) -> None:
        contraction = next(node for node in body.nodes if node.op is CONTRACT)
        self.body, self.node, self.roles = body, contraction, (roles := roles_of(contraction))
        self.dtype = narrowest_type(contraction.inputs)
        self.batch, self.height, self.width, self.depth = map(roles.extent, roles[:4])
        self.sources = set(reachable(contraction.inputs, lambda node: node.inputs))  # what the operands are made from
        self._sides = list(zip(contraction.inputs, (contraction.attrs[x] for x in ("left", "right")), strict=True))
        if not set(roles.rows) <= set(self._sides[0][1]) or not set(roles.columns) <= set(self._sides[1][1]):
            self._sides.reverse()

    def _by_letter(self, *positions: Size) -> dict[str, Size]:
        """From positions along the batch, the rows, the columns and the depth."""
        at: dict[str, Size] = {}
        for letters, position in zip(self.roles[:4], positions, strict=True):
            at |= zip(letters, unflatten(position, tuple(map(self.roles.sizes.__getitem__, letters))), strict=True)
        return at

    def operand(self, elements: Elements, side: int, matrix: Size, outer: Size, step: Size) -> Value:
        (x, letters), at = self._sides[side], self._by_letter(matrix, outer, outer, step)
        return narrowed(elements.at(x, tuple(map(at.__getitem__, letters))), self.dtype)

    def position(self, matrix: Size, row: Size, column: Size) -> Size:
        at = self._by_letter(matrix, row, column, 0)
        return flatten(tuple(at[letter] for letter in self.node.attrs["result"]), self.node.shape)

    def matrix(self, side: int, unaligned: Collection[int] = ()) -> _Matrix | None:
        program = Program()
        outer, steps = program.range(self.width if side else self.height), program.range(self.depth)
        load = self.operand(Elements(self.body, program), side, 0, outer.index, steps.index)
        if self.batch != 1 or not isinstance(load, Load) or load.mask or load.buffer.argument in unaligned:
            return None
        axes = (steps, outer) if side else (outer, steps)
        origin = {axis.symbol: 0 for axis in axes}
        offset = substitute(load.position, origin)
        strides = [substitute(load.position, origin | {axis.symbol: 1}) - offset for axis in axes]
        is_linear = load.position == offset + strides[0] * axes[0].index + strides[1] * axes[1].index
        if not is_linear or 1 not in strides or free_indices(offset, *strides):
            return None
        pitch = strides[is_transposed := strides[1] != 1]
        lengths = offset, pitch, load.buffer.length
        if not all(divides(POINTER_ALIGNMENT, n * load.dtype.itemsize) for n in lengths) or not at_most(1, pitch):
            return None
        assert load.buffer.argument is not None
        return _Matrix(load.buffer.argument, offset, pitch, is_transposed)


class _Kernel:
    """A unit is one tile of the result."""

    def __init__(self, product_: Product, schedule: Schedule, gpu: Gpu) -> None:
        self.product, self.schedule, self.gpu = product_, schedule, gpu
        self.program, self.emitter = Program(), Emitter({})
        down, across = ceil_divide(product_.height, schedule.rows), ceil_divide(product_.width, schedule.columns)
        # Blocks that run together share both operands in cache.
        group = next(n for n in range(_GROUPED_ROW_BLOCKS, 0, -1) if down % n == 0)
        counts = product_.batch, down // group, across, group
        matrix, outer, column_piece, inner = unflatten(self.program.grid(product(counts)), counts)
        self.matrix = self.program.named(matrix, product_.batch)
        self.pieces = self.program.named(outer * group + inner, down), self.program.named(column_piece, across)
        self.rows, self.row = tiled_span(self.program, self.pieces[0], schedule.rows, product_.height)
        self._descriptors: dict[int, tuple[str, bool]] = {}

    def _tile_extents(self, side: int) -> Extents:
        return (self.schedule.depth, self.schedule.columns) if side else (self.schedule.rows, self.schedule.depth)

    def describe(self, side: int, matrix: _Matrix) -> None:
        emitter, order = self.emitter, -1 if matrix.is_transposed else 1
        shape = (self.product.depth, self.product.width) if side else (self.product.height, self.product.depth)
        sizes = ", ".join(f"tl.cast({emitter.index(size)}, tl.int32)" for size in shape[::order])
        strides, block = f"[{emitter.index(matrix.pitch, wide=True)}, 1]", list(self._tile_extents(side)[::order])
        base = f"p{matrix.argument} + {emitter.index(matrix.offset, wide=True)}"
        name = emitter.variable(f"tl.make_tensor_descriptor({base}, [{sizes}], {strides}, {block})")
        self._descriptors[side] = name, matrix.is_transposed

    def _described_tile(self, side: int, start: str) -> str:
        (name, is_transposed), extents = self._descriptors[side], self._tile_extents(side)
        corner = [start, self.emitter.index(self.pieces[side] * extents[side])][:: 1 if side else -1]
        offsets = ", ".join(f"tl.cast({at}, tl.int32)" for at in corner[:: -1 if is_transposed else 1])
        return self.emitter.let(f"tl.trans({name}.load([{offsets}]))" if is_transposed else f"{name}.load([{offsets}])")

    def sum_products(self) -> str:
        emitter, program, schedule, elements = self.emitter, self.program, self.schedule, self._elements()
        columns, column = tiled_span(program, self.pieces[1], schedule.columns, self.product.width)
        for over, tile in (self.rows, Tile(0, schedule.rows)), (columns, Tile(1, schedule.columns)):
            emitter.tiles[over.symbol] = tile
            emitter.bind_tile(over, tile)
        steps = [program.range(self.product.depth, tiled=True) for _ in range(2)]
        values = {
            side: self.product.operand(elements, side, self.matrix, outer, steps[side].index)
            for side, outer in enumerate((self.row, column))
            if side not in self._descriptors
        }
        total = emitter.variable(constant(0, DType.F32, (schedule.rows, schedule.columns)))
        with emitter.counted("0", emitter.index(self.product.depth), schedule.depth) as start:
            for side in values:
                emitter.tiles[steps[side].symbol] = tile = Tile(1 - side, schedule.depth)
                emitter.bind_tile(steps[side], tile, start)
            left, right = (
                dot_operand(emitter, values[side], self._tile_extents(side), steps[side])
                if side in values
                else self._described_tile(side, start)
                for side in range(2)
            )
            emitter.line(f"{total} = {dot_text(left, right, total, self.product.dtype, self.gpu)}")
        return total

    def _elements(self) -> Elements:
        return Elements(self.product.body, self.program)

    def finish(self, total: str, first: int, count: int) -> None:
        """The epilogue of `count` columns of the tile."""
        emitter, width, extents = self.emitter, self.product.width, (self.schedule.rows, count)
        if count > (self.schedule.epilogue_columns or count):
            halves = emitter.let(f"tl.permute(tl.reshape({total}, {[extents[0], 2, count // 2]}), [0, 2, 1])")
            halves = emitter.let(f"tl.split({halves})")
            for half in range(2):
                self.finish(emitter.let(f"{halves}[{half}]"), first + half * count // 2, count // 2)
            return
        start, elements = self.pieces[1] * self.schedule.columns + first, self._elements()
        stop = count if divides(self.schedule.columns, width) else minimum(width - start, count)
        columns = self.program.range(stop, count, tiled=True)
        column, emitter.tiles[columns.symbol] = bounded(start + columns.index, width), Tile(1, count)
        elements.give(self.product.node, Named(total, DType.F32, [self.matrix, self.rows.index, columns.index]))
        stores: list[Statement] = [
            column_sum(elements, number, self.rows, self.row, 0, column)
            if node.op is BLOCK_REDUCE
            else elements.write(number, self.product.position(self.matrix, self.row, column))
            for number, node in enumerate(self.product.body.outputs)
        ]
        # Each slice reads and writes only its own columns, so the last one stands for all in what may be in place.
        self.program.body[:] = [Loop(self.rows, [Loop(columns, stores)])]
        emitter.statements(self.program.body)

    def compute_tile(self, unit: str) -> None:
        self.emitter.bind_scalar(self.program.unit, unit)
        self.finish(self.sum_products(), 0, self.schedule.columns)


def contraction_kernel(body: Graph, schedule: Schedule, unaligned: Collection[int], gpu: Gpu) -> Body:
    kernel = _Kernel(product_ := Product(body), schedule, gpu)
    assert product_.dtype is not DType.F64, "float64 products are the library's"
    emitter, tiles = kernel.emitter, kernel.program.units
    for side in range(2) if schedule.uses_tma else ():
        if matrix := product_.matrix(side, unaligned):
            kernel.describe(side, matrix)
    if schedule.is_persistent:
        blocks = gpu.multiprocessors * schedule.resident
        # Flattened, the loops load the next tile's first operands during this tile's epilogue.
        with emitter.counted("unit", emitter.index(tiles), blocks, flatten=True) as unit:
            kernel.compute_tile(unit)
        tiles = minimum(tiles, blocks)
    else:
        kernel.compute_tile("unit")
    found = body_of(kernel.program, emitter.lines, schedule)
    overwrites = [pair for pair in found.overwrites if body.parameters[pair[1]] not in product_.sources]
    return replace(found, units=tiles, overwrites=overwrites)
