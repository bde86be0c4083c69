"""The dot routine on Intel's AMX: up to two by two tiles of sums, each 16 rows by 16 columns.

Tiles are always whole. The left panel is first copied into whole tiles, and so is the right operand's last one, with
zeros past the depth's end. Rows past the panel's end repeat its last, and land in the padding of `c`.
"""

import itertools
from dataclasses import replace

from graphkiln.backends.cpu.codegen.access import Address
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.backends.cpu.contraction.dot import Dot, DotArguments
from graphkiln.backends.cpu.contraction.microkernels import Engine, Microkernel
from graphkiln.backends.cpu.contraction.transpose import transposed
from graphkiln.ir.dtypes import DType

USUAL_STEPS = 256  # The copy of the left panel then fills two thirds of L1.
_SIDE = 16
_ROW_BYTES = 64
_TILE_BYTES = _SIDE * _ROW_BYTES
_TILES = 8
_FIRST_LEFT, _FIRST_RIGHT = 4, 6  # The sums come first.
_PREFETCHES_PER_TILE = 4


class _Tiles:
    """The tile registers."""

    def __init__(self, function: LlvmFunction, microkernel: Microkernel) -> None:
        self._function, self._microkernel = function, microkernel

    def configure(self) -> None:
        """Other libraries configure this thread's tiles too, so each call does."""
        palette, widths, heights = [1, *[0] * 15], [_ROW_BYTES, 0] * _TILES + [0] * 16, [_SIDE] * _TILES + [0] * 8
        configuration = self._function.allocate("[64 x i8]")
        configuration.store(self._function.vector([*palette, *widths, *heights], DType.U8))
        self._function.call_void("llvm.x86.ldtilecfg", [configuration])

    def release(self) -> None:
        self._function.call_void("llvm.x86.tilerelease", [])

    def zero(self, tile: int) -> None:
        self._function.call_void("llvm.x86.tilezero", [f"i8 {tile}"])

    def load(self, tile: int, start: Pointer, stride: Register) -> None:
        self._function.call_void("llvm.x86.tileloadd64", [f"i8 {tile}", start, stride])

    def store(self, tile: int, start: Pointer, stride: Register) -> None:
        self._function.call_void("llvm.x86.tilestored64", [f"i8 {tile}", start, stride])

    def multiply_add(self, total: int, left: int, right: int) -> None:
        self._function.call_void(str(self._microkernel.intrinsic), [f"i8 {tile}" for tile in (total, left, right)])


class _ModelledTiles(_Tiles):
    """The same operations on the stack, in portable code."""

    def configure(self) -> None:
        self._memory = [self._function.allocate(f"[{_TILE_BYTES} x i8]") for _ in range(_TILES)]

    def release(self) -> None:
        pass

    def _row(self, tile: int, row: Register) -> Pointer:
        return self._memory[tile].offset(row * _ROW_BYTES, DType.U8)

    def zero(self, tile: int) -> None:
        self.load(tile, self._function.zeros(_ROW_BYTES), self._function.constant(0))

    def load(self, tile: int, start: Pointer, stride: Register) -> None:
        with self._function.loop(0, _SIDE) as row:
            self._row(tile, row).store(start.offset(row * stride, DType.U8).load(DType.U8, _ROW_BYTES))

    def store(self, tile: int, start: Pointer, stride: Register) -> None:
        with self._function.loop(0, _SIDE) as row:
            start.offset(row * stride, DType.U8).store(self._row(tile, row).load(DType.U8, _ROW_BYTES))

    def multiply_add(self, total: int, left: int, right: int) -> None:
        by_rows = replace(self._microkernel, engine=Engine.VECTOR)
        with self._function.loop(0, _SIDE) as row, self._function.loop(0, _SIDE) as step:
            word = by_rows.load_left(self._row(left, row).offset(step, DType.U32))
            sums = self._row(total, row).load(by_rows.total, _SIDE)
            self._row(total, row).store(by_rows.multiply_add(word, by_rows.load_right(self._row(right, step)), sums))


class AmxWriter:
    def __init__(self, dot: Dot, function: LlvmFunction) -> None:
        self._dot, self._function, self._microkernel = dot, function, dot.microkernel
        self._given, self._rows = DotArguments(dot, function), function.integer_parameter()
        self._tiles = (_Tiles if dot.microkernel.intrinsic else _ModelledTiles)(function, dot.microkernel)
        self._terms = _SIDE * dot.microkernel.group  # of one tile
        self._halves, self._row_bytes = dot.rows // _SIDE, function.constant(_ROW_BYTES)
        self._last_step = (self._given.depth - 1) / dot.microkernel.group
        self._depth_tiles = (self._given.depth + (self._terms - 1)) / self._terms
        nbytes = self._depth_tiles * (self._halves * _TILE_BYTES)
        self._left = Pointer(function, function.instruction(f"alloca i8, {nbytes}, align {_ROW_BYTES}"))
        self._last_right = function.allocate(f"[{2 * _TILE_BYTES} x i8]")

    def text(self) -> str:
        self._copy_left()
        self._tiles.configure()
        with (
            self._function.loop(0, self._given.panels) as panel,
            self._function.loop(0, self._dot.vectors, 2) as vector,
        ):
            self._multiply(panel, vector)
        self._tiles.release()
        return self._function.module_text()

    def _left_tile(self, number: Register, half: Register | int) -> Pointer:
        return self._left.offset((number * self._halves + half) * _TILE_BYTES, DType.U8)

    def _are_inside(self, first: Register, terms: list[int]) -> Register:
        return self._function.vector(terms, DType.I32) < (self._given.depth - first).convert("trunc", DType.I32)

    def _copy_left(self) -> None:
        function, given, dtype = self._function, self._given, self._microkernel.left
        with function.loop(0, self._depth_tiles) as number, function.loop(0, self._halves) as half:
            inside = self._are_inside(number * self._terms, list(range(self._terms)))
            if self._dot.packed:
                steps = (self._last_step.intrinsic("smin", number * _SIDE + step) for step in range(_SIDE))
                starts = (given.a.offset(step * self._microkernel.slots + half * _SIDE, DType.U32) for step in steps)
                words = transposed([start.load(DType.U32, _SIDE) for start in starts])
                vectors = [inside.select(row.reinterpreted(dtype), 0) for row in words]
            else:
                rows = ((self._rows - 1).intrinsic("smin", half * _SIDE + row) for row in range(_SIDE))
                starts = (given.a.offset(row * given.a_stride + number * _ROW_BYTES, DType.U8) for row in rows)
                vectors = [Address(start, dtype, self._terms).load(inside) for start in starts]
            for row, vector in enumerate(vectors):
                self._left_tile(number, half).offset(row * _ROW_BYTES, DType.U8).store(vector)

    def _copy_last_right(self, number: Register, corner: Pointer, stride: Register) -> None:
        dtype, group = self._microkernel.right, self._microkernel.group
        with self._function.loop(0, _SIDE) as row:
            step = number * _SIDE + row
            inside = self._are_inside(step * group, [*range(group)] * 2 * _SIDE)
            source = corner.offset(self._last_step.intrinsic("smin", step) * stride, DType.U8)
            terms = inside.select(source.load(dtype, 2 * self._terms), 0)
            self._last_right.offset(row * (2 * _ROW_BYTES), DType.U8).store(terms)

    def _multiply(self, panel: Register, vector: Register) -> None:
        function, given, tiles, step_bytes = self._function, self._given, self._tiles, self._microkernel.step_bytes
        stride = given.b_stride if self._dot.in_place else function.constant(step_bytes)
        start = panel * (step_bytes if self._dot.in_place else given.b_stride)
        corner, columns = (
            given.b.offset(start + vector * _ROW_BYTES, DType.U8),
            panel * step_bytes + vector * _ROW_BYTES,
        )
        sums = {
            2 * half + side: given.c.offset(given.c_stride * (half * _SIDE) + columns + side * _ROW_BYTES, DType.U8)
            for half, side in itertools.product(range(self._halves), range(2))
        }
        for tile, place in sums.items():
            tiles.zero(tile)
            with function.when(given.adds.differs(0)):
                tiles.load(tile, place, given.c_stride)
        later, whole = (
            Variable(start + vector * given.later_rate * (self._last_step + 1) / 4),
            given.depth / self._terms,
        )
        with function.loop(0, whole) as number:
            self._prefetch(later)
            self._step(number, corner.offset(number * _SIDE * stride, DType.U8), stride)
        with function.when(whole < self._depth_tiles):
            self._copy_last_right(whole, corner, stride)
            self._step(whole, self._last_right, function.constant(2 * _ROW_BYTES))
        for tile, place in sums.items():
            tiles.store(tile, place, given.c_stride)

    def _prefetch(self, later: Variable) -> None:
        function, given = self._function, self._given
        with function.loop(0, (given.wanted_count - given.fetched.get()).intrinsic("smin", _PREFETCHES_PER_TILE)):
            given.prefetch_next()
        if self._dot.fetches:  # Two passes over a panel share its rate.
            later.set((first := later.get()) + given.later_rate * (_SIDE // 2))
            with function.loop(first, later.get(), _ROW_BYTES) as line:
                given.later.offset(line, DType.U8).prefetch(for_writing=False)

    def _step(self, number: Register, right: Pointer, stride: Register) -> None:
        for side in range(2):
            self._tiles.load(_FIRST_RIGHT + side, right.offset(side * _ROW_BYTES, DType.U8), stride)
        for half in range(self._halves):
            self._tiles.load(_FIRST_LEFT + half, self._left_tile(number, half), self._row_bytes)
            for side in range(2):
                self._tiles.multiply_add(2 * half + side, _FIRST_LEFT + half, _FIRST_RIGHT + side)
