"""The one contraction: producers fuse into packing, and the epilogue runs on each panel while it is in cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.codegen.cpu.blocking import Problem, choose_blocks
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.indexing import Lanes
from graphkiln.codegen.cpu.routines import (
    PANEL_SLOTS,
    TILE_ROWS,
    Dot,
    Routine,
    Transpose,
    tile_columns,
    tile_vectors,
)
from graphkiln.codegen.elements import Elements
from graphkiln.codegen.tile import Buffer, Index, Intrinsic, Load, Program, Store, Value, When, values_below
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, maximum, minimum, substitute, symbols_of

_PANELS_PACKED_TOGETHER = 8  # so that packing a transposed left operand reads whole cache lines
_PADDING = 16  # elements between panels, which keeps them out of each other's cache sets


@dataclass(frozen=True)
class _Operand:
    """One side of the product, indexed by batch, then its row or column, then the summed index."""

    element: Callable[[Size, Size, Size], Value]
    runs_along_depth: bool
    stride: Size | None  # between rows, if it can be read in place
    cost: float


def _part(total: Size, block: int, number: Size) -> Size:
    """The length of a block, of which the last may be short."""
    if at_most(total, block):
        return total
    return block if total % block == 0 else minimum(block, total - number * block)


class _Contraction:
    def __init__(self, body: Graph, node: Node, cpu: Cpu, threads: int) -> None:
        self.program = Program()
        self.routines: dict[Routine, None] = {}
        self._elements = Elements(body, self.program)
        self._node, self._cpu, self._dtype = node, cpu, node.dtype
        roles = self._roles = roles_of(node)
        self._rows, self._columns, self._depth = map(roles.extent, (roles.rows, roles.columns, roles.summed))
        self._left, self._right = self._operand(roles.rows), self._operand(roles.columns)
        lanes = cpu.lanes(node.dtype)
        problem = Problem(
            node.dtype,
            roles.extent(roles.batch),
            self._rows,
            self._columns,
            self._depth,
            row_multiple=max((each.attrs["block"] for each in body.outputs if each.op is BLOCK_REDUCE), default=0),
            left_cycles=0.1 if self._left.stride is not None else 0.4 + self._left.cost / lanes / 2,
            right_cycles=(0.9 if self._right.runs_along_depth else 0.5) + self._right.cost / lanes / 2,
        )
        self._blocks = choose_blocks(problem, cpu, threads)
        self._panel_width = tile_columns(cpu, node.dtype)
        self._panel_stride = self._blocks.depth * self._panel_width + _PADDING
        self.program.cycles = problem.batch * self._rows * self._columns * self._depth // (2 * lanes)

    def _index(self, letters: str, parts: dict[str, Size]) -> Shape:
        """The index of a term, from a flat index for each group of letters."""
        found: dict[str, Size] = {}
        for group, position in parts.items():
            found |= zip(group, unflatten(position, tuple(self._roles.sizes[each] for each in group)), strict=True)
        return tuple(found[letter] for letter in letters)

    def _operand(self, own: str) -> _Operand:
        side = "left" if own[0] in self._node.attrs["left"] else "right"
        node, roles = self._node.inputs[side == "right"], self._roles

        def element(batch: Size, outer: Size, k: Size) -> Value:
            return self._elements.at(
                node, self._index(self._node.attrs[side], {roles.batch: batch, own: outer, roles.summed: k})
            )

        batch, outer, k = (self.program.range(roles.extent(letters)) for letters in (roles.batch, own, roles.summed))
        probe = element(batch.index, outer.index, k.index)
        values = values_below([probe])
        loads = [each for each in values if isinstance(each, Load) and {outer.symbol, k.symbol} <= each.free]
        lanes = self._cpu.lanes(self._dtype)
        along_depth, along_outer = (
            sum(Lanes(over, lanes).is_contiguous(load.position) for load in loads) for over in (k, outer)
        )
        stride = None
        if isinstance(probe, Load) and not probe.mask and not probe.needs:
            origin = substitute(probe.position, {outer.symbol: 0, k.symbol: 0})
            step = substitute(probe.position, {outer.symbol: 1, k.symbol: 0}) - origin
            if probe.position == origin + step * outer.index + k.index and batch.symbol not in symbols_of(step):
                stride = step
        return _Operand(element, along_depth >= along_outer, stride, sum(each.cost for each in values) - 1)

    def _call(self, routine: Routine, addresses: list[tuple[Buffer, Size]], numbers: list[Size]) -> None:
        self.routines[routine] = None
        self.program.add(Intrinsic(routine.name, addresses, numbers))

    def build(self) -> None:
        program, blocks = self.program, self._blocks
        grid = (
            self._roles.extent(self._roles.batch),
            ceil_divide(self._rows, blocks.rows),
            ceil_divide(self._columns, blocks.columns),
        )
        batch, row_block, column_block = unflatten(program.grid(grid[0] * grid[1] * grid[2]), grid)
        height, width = (
            _part(self._rows, blocks.rows, row_block),
            _part(self._columns, blocks.columns, column_block),
        )
        first_row, first_column = row_block * blocks.rows, column_block * blocks.columns
        passes = maximum(1, ceil_divide(self._depth, blocks.depth))
        total_stride = blocks.columns + _PADDING
        totals = program.scratch(self._dtype, (TILE_ROWS if passes == 1 else blocks.rows) * total_stride)
        with program.loop(passes) as number:
            start, depth = (
                (0, self._depth) if passes == 1 else (number * blocks.depth, _part(self._depth, blocks.depth, number))
            )
            right = self._pack_right(batch, first_column, width, start, depth)
            with self._left_panels(batch, first_row, height, start, depth) as (row, rows, left, left_stride):
                corner = 0 if passes == 1 else row * total_stride
                strides = [left_stride, self._panel_stride, total_stride]
                self._multiply(rows, width, left, right, (totals, corner), strides, [depth, number])
                with (
                    program.inside(When(Index(number).equals(Index(passes - 1)))),
                    program.loop(rows, TILE_ROWS) as i,
                    program.loop(width, blocks.columns, tiled=True) as j,
                ):
                    total = Load(totals, corner + i * total_stride + j)
                    self._finish(batch, first_row + row + i, first_column + j, total)

    def _finish(self, batch: Size, row: Size, column: Size, total: Value) -> None:
        roles, node = self._roles, self._node
        index = self._index(node.attrs["result"], {roles.batch: batch, roles.rows: row, roles.columns: column})
        self._elements.give(node, total)
        for number in range(len(self._elements.body.outputs)):
            self.program.add(self._elements.write(number, flatten(index, node.shape), row, column))

    def _pack_right(self, batch: Size, first: Size, width: Size, start: Size, depth: Size) -> Buffer:
        program, blocks, right = self.program, self._blocks, self._right
        packed = program.scratch(self._dtype, blocks.columns // self._panel_width * self._panel_stride)

        def place(column: Size, k: Size) -> Size:
            return column // self._panel_width * self._panel_stride + k * self._panel_width + column % self._panel_width

        if not right.runs_along_depth:
            with program.loop(depth, blocks.depth) as k, program.loop(width, blocks.columns, tiled=True) as j:
                program.add(Store(packed, place(j, k), right.element(batch, first + j, start + k), padded=True))
            return packed
        lanes = self._cpu.lanes(self._dtype)
        with program.loop(ceil_divide(width, lanes), blocks.columns // lanes) as group:
            count = _part(width, lanes, group)
            source, stride = self._rows_along_depth(right, batch, first + group * lanes, count, lanes, start, depth)
            target = packed, place(group * lanes, 0)
            self._call(Transpose(self._dtype), [source, target], [stride, self._panel_width, count, depth])
        return packed

    def _rows_along_depth(
        self, operand: _Operand, batch: Size, first: Size, count: Size, most: int, start: Size, depth: Size
    ) -> tuple[tuple[Buffer, Size], Size]:
        """Where some rows lie, each contiguous along the depth, and their stride. Computed rows go to scratch."""
        if operand.stride is not None:
            corner = operand.element(batch, first, start)
            assert isinstance(corner, Load)
            return (corner.buffer, corner.position), operand.stride
        program, stride = self.program, self._blocks.depth + _PADDING
        staged = program.scratch(self._dtype, most * stride)
        with program.loop(count, most) as i, program.loop(depth, self._blocks.depth, tiled=True) as k:
            program.add(Store(staged, i * stride + k, operand.element(batch, first + i, start + k), padded=True))
        return (staged, 0), stride

    @contextmanager
    def _left_panels(
        self, batch: Size, first: Size, height: Size, start: Size, depth: Size
    ) -> Iterator[tuple[Size, Size, tuple[Buffer, Size], Size]]:
        """Loops over panels of rows. Yields a panel's first row in the block, its height, address and row stride."""
        program, blocks, left = self.program, self._blocks, self._left
        if left.runs_along_depth:
            with program.loop(ceil_divide(height, TILE_ROWS), ceil_divide(blocks.rows, TILE_ROWS)) as panel:
                row, rows = panel * TILE_ROWS, _part(height, TILE_ROWS, panel)
                yield (
                    row,
                    rows,
                    *self._rows_along_depth(left, batch, first + row, rows, TILE_ROWS, start, depth),
                )
            return
        together, stride = _PANELS_PACKED_TOGETHER * TILE_ROWS, blocks.depth * PANEL_SLOTS + _PADDING
        packed = program.scratch(self._dtype, _PANELS_PACKED_TOGETHER * stride)
        with program.loop(ceil_divide(height, together), ceil_divide(blocks.rows, together)) as group:
            tall = _part(height, together, group)
            panels = ceil_divide(tall, TILE_ROWS), _PANELS_PACKED_TOGETHER
            with program.loop(depth, blocks.depth) as k, program.loop(*panels) as panel:
                with program.loop(_part(tall, TILE_ROWS, panel), TILE_ROWS, tiled=True) as i:
                    value = left.element(batch, first + group * together + panel * TILE_ROWS + i, start + k)
                    program.add(Store(packed, panel * stride + k * PANEL_SLOTS + i, value, padded=True))
            with program.loop(*panels) as panel:
                yield (
                    group * together + panel * TILE_ROWS,
                    _part(tall, TILE_ROWS, panel),
                    (packed, panel * stride),
                    1,
                )

    def _multiply(
        self,
        rows: Size,
        width: Size,
        left: tuple[Buffer, Size],
        right: Buffer,
        totals: tuple[Buffer, Size],
        strides: list[Size],
        rest: list[Size],
    ) -> None:
        """Calls the routine for this many rows, and a narrower one for a short last panel."""
        program, panel, block = self.program, self._panel_width, self._blocks.rows
        heights = set(range(1, TILE_ROWS + 1))
        if isinstance(self._rows, int):
            talls = {min(block, self._rows), self._rows % block}
            heights = {height for tall in talls for height in (min(tall, TILE_ROWS), tall % TILE_ROWS) if height}
        full = tile_vectors(self._cpu)
        last = ceil_divide(self._columns % panel, panel // full) if isinstance(self._columns, int) else 0
        whole = width // panel if last else ceil_divide(width, panel)
        parts = [(full, 0, whole)] if whole != 0 else []
        if last:
            parts.append((last, whole, ceil_divide(width, panel) - whole))
        for height in sorted(heights, reverse=True):
            with program.inside(When(Index(rows).equals(height))):
                for vectors, skipped, panels in parts:
                    addresses = [
                        left,
                        (right, skipped * self._panel_stride),
                        (totals[0], totals[1] + skipped * panel),
                    ]
                    routine = Dot(self._dtype, height, vectors, packed=not self._left.runs_along_depth)
                    self._call(routine, addresses, [*strides, panels, *rest])


def contraction_program(body: Graph, node: Node, cpu: Cpu, threads: int) -> tuple[Program, list[Routine]]:
    contraction = _Contraction(body, node, cpu, threads)
    contraction.build()
    return contraction.program, list(contraction.routines)
