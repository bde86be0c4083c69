"""The register-tile routines that every contraction shares, so that each is compiled once."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from graphkiln.codegen.cpu import words
from graphkiln.codegen.cpu.access import Address
from graphkiln.codegen.cpu.emitter import Function, Pointer, Register, Variable
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.zeros import LiveSpans
from graphkiln.ir.dtypes import DType

TILE_ROWS = 6
PANEL_SLOTS = 8  # A packed step of the left operand is padded to a power of two.
STEPS_PER_PREFETCH = 4
_INDEPENDENT_SUMS = 8  # Two multiply-adds start in each cycle, and take four.


def tile_vectors(cpu: Cpu) -> int:
    """Accumulators, one row of the right operand and a broadcast must all stay in registers."""
    return (cpu.vector_registers - 1) // (TILE_ROWS + 1)


def tile_columns(cpu: Cpu, dtype: DType) -> int:
    return tile_vectors(cpu) * cpu.lanes(dtype)


def panels_together(cpu: Cpu, rows: int) -> int:
    """Too few accumulators would wait on each other, so a low tile takes several prepacked panels at once."""
    return max(_INDEPENDENT_SUMS // (rows * tile_vectors(cpu)), 1)


@dataclass(frozen=True)
class Dot:
    """`c[rows, panels * columns] (+)= a @ b`, for `b` packed as panels of `[depth, columns]`.

    Arguments: a, b, c, a list of addresses to prefetch, the corner of a later `b` and the note of `LiveSpans`. Then
    a's row stride, b's stride, c's row stride, panels, depth, whether to add, the list's length, how many at its start
    other threads read too, and the bytes of the later `b` to prefetch for each step of a panel.
    `a` is row-major, or if `packed`, `[depth, PANEL_SLOTS]`, or if also `strided`, `[depth, a's stride]`.
    With `in_place`, `b` is row-major too.
    """

    dtype: DType
    rows: int
    vectors: int
    packed: bool
    in_place: bool
    skips_zeros: bool = False
    fetches: int = 0  # of the later `b`, in every `STEPS_PER_PREFETCH` steps
    narrow: DType | None = None  # the type of `a`, if `b` is int8. A step then takes one 32-bit word of `a`.
    strided: bool = False

    @property
    def name(self) -> str:
        kinds = {
            "packed": self.packed,
            "in_place": self.in_place,
            "skipping": self.skips_zeros,
            "strided": self.strided,
        }
        suffix = "".join(f"_{kind}" for kind, is_so in kinds.items() if is_so)
        return f"dot_{(self.narrow or self.dtype).value}_{self.rows}x{self.vectors}{suffix}_{self.fetches}"

    def text(self, cpu: Cpu) -> str:
        return _DotWriter(self, Function(self.name, cpu)).text()


class _DotWriter:
    def __init__(self, dot: Dot, function: Function) -> None:
        self._dot, self._function = dot, function
        a, self._b, self._c, self._wanted, self._later, note = (function.pointer_parameter() for _ in range(6))
        a_stride, self._b_stride, self._c_stride, self._panels, depth, self._adds, *fetching = (
            function.integer_parameter() for _ in range(9)
        )
        self._wanted_count, self._shared_count, self._later_rate = fetching
        self._fetched = Variable(function.constant(0))
        self._lanes, self._columns = function.cpu.lanes(dot.dtype), tile_columns(function.cpu, dot.dtype)
        self._group = 4 // dot.narrow.itemsize if dot.narrow else 1
        self._b_dtype = DType.I8 if dot.narrow else dot.dtype
        self._steps = depth >> self._group.bit_length() - 1
        starts = (row if dot.packed else a_stride * row for row in range(dot.rows))
        self._a_step = a_stride if dot.strided else PANEL_SLOTS if dot.packed else 1
        self._a_rows = [a.offset(start, dot.narrow or dot.dtype) for start in starts]
        is_unrolled = dot.rows == TILE_ROWS or (dot.fetches and dot.rows > 1)
        self._unrolled = self._steps & -STEPS_PER_PREFETCH if is_unrolled else None
        self._spans = None
        if self._unrolled and dot.skips_zeros:
            self._spans = LiveSpans(self._unrolled, self._panels, self._steps_of_a, self._steps_of_b, note)

    def _steps_of_a(self, k: Register, count: int) -> Iterator[Register]:
        dot, first = self._dot, self._a_rows[0]
        if dot.packed:
            places = (first.offset(k * PANEL_SLOTS + part * count, dot.dtype) for part in range(PANEL_SLOTS))
        else:
            places = (row.offset(k, dot.dtype) for row in self._a_rows)
        return (place.load(dot.dtype, count) for place in places)

    def _steps_of_b(self, panel: Register, k: Register, count: int) -> Iterator[Register]:
        for step, vector in itertools.product(range(count), range(self._dot.vectors)):
            start = self._panel_start(panel) + self._row_start(k + step) + vector * self._lanes
            yield self._b.offset(start, self._b_dtype).load(self._b_dtype, self._lanes)

    def _panel_start(self, panel: Register) -> Register:
        return panel * (self._columns if self._dot.in_place else self._b_stride)

    def _row_start(self, k: Register) -> Register:
        return k * (self._b_stride if self._dot.in_place else self._columns * self._group)

    def text(self) -> str:
        dot, function = self._dot, self._function
        together = panels_together(function.cpu, dot.rows) if dot.fetches else 1
        done = function.constant(0)
        if together > 1 and dot.vectors == tile_vectors(function.cpu):
            done = self._panels & -together
            with function.loop(0, done, together) as first:
                self._tile([first + number for number in range(together)])
        with function.loop(done, self._panels) as panel:
            self._tile([panel])
        return function.module_text()

    def _tile(self, panels: list[Register]) -> None:
        dot, function, lanes = self._dot, self._function, self._lanes
        starts = list(map(self._panel_start, panels))
        columns = [(number, vector * lanes) for number in range(len(panels)) for vector in range(dot.vectors)]
        b_columns = [self._b.offset(starts[number] + first * self._group, self._b_dtype) for number, first in columns]
        totals = [[Variable(function.constant(0, dot.dtype, lanes)) for _ in columns] for _ in self._a_rows]
        later, zero = [self._later.offset(start, self._b_dtype) for start in starts], function.constant(0)

        def steps(start: Register, stop: Register, is_listed: bool) -> None:
            with function.loop(start, stop, STEPS_PER_PREFETCH) as k:
                if is_listed:
                    _prefetch_next(self._wanted, self._fetched, self._shared_count)
                self._prefetch_later(later, k)
                for offset in range(STEPS_PER_PREFETCH):
                    self._step(k + offset, b_columns, totals)

        if self._unrolled:
            with self._spans.each(panels[0]) if self._spans else nullcontext((zero, self._unrolled)) as (start, stop):
                if dot.rows == TILE_ROWS:
                    unlisted = start + (self._wanted_count - self._fetched.get()) * STEPS_PER_PREFETCH
                    steps(start, start := unlisted.intrinsic("smin", stop), is_listed=True)
                steps(start, stop, is_listed=False)
        with function.loop(self._unrolled or zero, self._steps) as k:
            self._step(k, b_columns, totals)
        cells = [
            (total, self._c.offset(self._c_stride * row + panels[number] * self._columns + first, dot.dtype))
            for row, sums in enumerate(totals)
            for total, (number, first) in zip(sums, columns, strict=True)
        ]
        with function.when(self._adds.differs(0)):
            for total, target in cells:
                total.set(total.get() + target.load(dot.dtype, lanes))
        for total, target in cells:
            target.store(total.get())

    def _prefetch_later(self, panels: list[Pointer], k: Register) -> None:
        for panel in panels:
            for number in range(self._dot.fetches):
                within = (self._later_rate * (STEPS_PER_PREFETCH * number)).binary("udiv", self._dot.fetches)
                panel.offset(k * self._later_rate + within, DType.U8).prefetch(for_writing=False)

    def _step(self, k: Register, b_columns: list[Pointer], totals: list[list[Variable]]) -> None:
        dot, lanes = self._dot, self._lanes
        places = [each.offset(self._row_start(k), self._b_dtype) for each in b_columns]
        right = [words.load_right(x, dot.narrow, lanes) if dot.narrow else x.load(dot.dtype, lanes) for x in places]
        for start, sums in zip(self._a_rows, totals, strict=True):
            place = start.offset(k * self._a_step, dot.dtype)
            left = words.load_left(place, dot.narrow, lanes) if dot.narrow else place.load(dot.dtype).splat(lanes)
            for factor, total in zip(right, sums, strict=True):
                total.set((words.multiply_add if dot.narrow else Register.fma)(left, factor, total.get()))


@dataclass(frozen=True)
class Transpose:
    """`target[k, row] = source[row, k]`, for up to one vector's worth of rows.

    Arguments: source, target, then the source's row stride, the target's, the rows and the depth. It writes whole
    square blocks, so the target needs padding in both directions.
    """

    dtype: DType

    @property
    def name(self) -> str:
        return f"transpose_{self.dtype.value}"

    def text(self, cpu: Cpu) -> str:
        function, dtype = Function(self.name, cpu), self.dtype
        source, target = function.pointer_parameter(), function.pointer_parameter()
        source_stride, target_stride, rows, depth = (function.integer_parameter() for _ in range(4))
        lanes = cpu.lanes(dtype)
        starts = [source.offset((rows - 1).intrinsic("smin", row) * source_stride, dtype) for row in range(lanes)]

        def block(k: Register, mask: Register | None) -> None:
            pointers = [start.offset(k, dtype) for start in starts]
            vectors = [Address(pointer, dtype, lanes).load(mask) for pointer in pointers]
            for offset, vector in enumerate(_transposed(vectors)):
                target.offset((k + offset) * target_stride, dtype).store(vector)
            _prefetch_rows_below(pointers, source_stride * lanes, dtype)

        whole = depth & -lanes
        with function.loop(0, whole, lanes) as k:
            block(k, None)
        with function.when(whole < depth):
            block(whole, function.vector(range(lanes), DType.I64) < depth - whole)
        return function.module_text()


def _prefetch_next(wanted: Pointer, fetched: Variable, shared_count: Register) -> None:
    number = fetched.get()
    line = wanted.offset(number, DType.I64).load_pointer()
    for for_writing in (False, True):
        with wanted.function.when((number >= shared_count).equals(for_writing)):
            line.prefetch(for_writing)
    fetched.set(number + 1)


def _prefetch_rows_below(pointers: list[Pointer], distance: Register, dtype: DType) -> None:
    for pointer in pointers:
        pointer.offset(distance, dtype).prefetch(for_writing=False)


def _transposed(vectors: list[Register]) -> list[Register]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    lanes = len(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        vectors = [vectors[row & ~bit].shuffle(vectors[row | bit], high if row & bit else low) for row in range(lanes)]
    return vectors


Routine = Dot | Transpose
