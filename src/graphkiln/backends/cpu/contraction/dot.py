"""The GEMM inner loop around a microkernel. Kernels share it, so each variant is compiled once."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen import casts
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.backends.cpu.contraction.microkernels import Engine, Microkernel
from graphkiln.backends.cpu.contraction.zeros import LiveSpans
from graphkiln.ir.dtypes import DType
from graphkiln.tile.program import ALIGNMENT

STEPS_PER_PREFETCH = 4


@dataclass(frozen=True)
class Dot:
    """`c[rows, panels * columns] (+)= a @ b`, for `b` packed as panels of `[steps, columns]` words.

    Arguments: a, b, c, a list of addresses to prefetch, the corner of a later `b` and the note of `LiveSpans`. Then
    a's row stride, b's stride and c's row stride in bytes, panels, depth, whether to add, the list's length, how many
    at its start other threads read too, and the bytes of the later `b` to prefetch for each step of a panel.
    `a` is row-major, or if `packed`, `[steps, slots]` words, or if also `strided`, `[steps, a's stride]`.
    With `in_place`, `b` is row-major too, and the last number is how far ahead of its loads any `fetches` lie.
    With a `run`, `a` is a table of the addresses of each row's runs.
    With a `block`, the addresses go on with a's scales, `[rows, blocks]`, b's, `[panels, blocks, columns]`, and any
    offsets, and the numbers with `blocks`; `c` is then float32. For AMX, the numbers go on with the true count of rows.
    """

    microkernel: Microkernel
    rows: int
    vectors: int
    packed: bool
    in_place: bool
    skips_zeros: bool = False
    fetches: int = 0  # of the later `b`, in every `STEPS_PER_PREFETCH` steps
    strided: bool = False
    ragged: bool = False  # The depth may end inside a word.
    run: int = 0  # terms
    block: int = 0  # terms that share their scales
    scale: DType = DType.F32  # of b's scales
    has_offsets: bool = False

    @property
    def name(self) -> str:
        kinds = {
            "packed": self.packed,
            "in_place": self.in_place,
            "skipping": self.skips_zeros,
            "strided": self.strided,
            "ragged": self.ragged,
            f"runs{self.run}": self.run,
            f"blocks{self.block}_{self.scale.value}": self.block,
            "offsets": self.has_offsets,
        }
        suffix = "".join(f"_{kind}" for kind, is_so in kinds.items() if is_so)
        return f"dot_{self.microkernel.name}_{self.rows}x{self.vectors}{suffix}_{self.fetches}"


class DotArguments:
    """A routine's parameters, in the order that `Dot` gives."""

    def __init__(self, dot: Dot, function: LlvmFunction) -> None:
        self.a, self.b, self.c, self.wanted, self.later, self.note = (function.pointer_parameter() for _ in range(6))
        self.scaling = [function.pointer_parameter() for _ in range(2 * bool(dot.block) + dot.has_offsets)]
        self.a_stride, self.b_stride, self.c_stride = (function.integer_parameter() for _ in range(3))
        self.panels, self.depth, self.adds = (function.integer_parameter() for _ in range(3))
        self.wanted_count, self.shared_count, self.later_rate = (function.integer_parameter() for _ in range(3))
        self.fetched = Variable(function.constant(0))

    def prefetch_next(self) -> None:
        number = self.fetched.get()
        line = self.wanted.offset(number, DType.I64).load_pointer()
        for for_writing in (False, True):
            with line.function.when((number >= self.shared_count).equals(for_writing)):
                line.prefetch(for_writing)
        self.fetched.set(number + 1)


class DotWriter:
    """Writes the routine for a microkernel whose accumulators are vector registers."""

    def __init__(self, dot: Dot, function: LlvmFunction) -> None:
        self._dot, self._function = dot, function
        microkernel = self._microkernel = dot.microkernel
        given = self._given = DotArguments(dot, function)
        a, a_stride, depth, note = given.a, given.a_stride, given.depth, given.note
        self._blocks = function.integer_parameter() if dot.block else function.constant(0)
        self._steps, self._last_terms = depth >> microkernel.group.bit_length() - 1, depth & microkernel.group - 1
        self._word_bytes = microkernel.group * microkernel.left.itemsize
        self._vector_bytes = microkernel.step_bytes // microkernel.vectors << microkernel.nibbles
        starts = (row * (self._word_bytes if dot.packed else a_stride) for row in range(dot.rows))
        self._a_step = a_stride if dot.strided else self._word_bytes * (microkernel.slots if dot.packed else 1)
        self._a_rows = [a.offset(start, DType.U8) for start in starts]
        if microkernel.engine is Engine.PAIRS and dot.rows % 2:
            self._a_rows.append(self._a_rows[-1])
        self._is_tall = dot.rows == microkernel.rows
        is_unrolled = self._is_tall or (dot.fetches and dot.rows > 1)
        self._unrolled = self._steps & -STEPS_PER_PREFETCH if is_unrolled else None
        self._spans = None
        if self._unrolled and dot.skips_zeros:
            self._spans = LiveSpans(self._unrolled, self._given.panels, self._steps_of_a, self._steps_of_b, note)

    def _steps_of_a(self, k: Register, count: int) -> Iterator[Register]:
        microkernel = self._microkernel
        parts = [(self._a_rows[0], part * count) for part in range(microkernel.slots)]
        for row, words in parts if self._dot.packed else [(row, 0) for row in self._a_rows]:
            start = row.offset(k * self._a_step + words * self._word_bytes, DType.U8)
            yield from microkernel.floats_in(start, microkernel.left, count)

    def _steps_of_b(self, panel: Register, k: Register, count: int) -> Iterator[Register]:
        microkernel = self._microkernel
        for step, vector in itertools.product(range(count), range(self._dot.vectors)):
            start = self._panel_start(panel) + self._row_start(k + step) + vector * self._vector_bytes
            yield from microkernel.floats_in(
                self._given.b.offset(start, DType.U8), microkernel.right, microkernel.lanes
            )

    def _panel_start(self, panel: Register) -> Register:
        return panel * (self._microkernel.step_bytes if self._dot.in_place else self._given.b_stride)

    def _row_start(self, k: Register) -> Register:
        return k * (self._given.b_stride if self._dot.in_place else self._microkernel.step_bytes)

    def text(self) -> str:
        dot, function = self._dot, self._function
        together = self._microkernel.panels_together(dot.rows) if dot.fetches else 1
        done = function.constant(0)
        if together > 1 and dot.vectors == self._microkernel.vectors:
            done = self._given.panels & -together
            with function.loop(0, done, together) as first:
                self._tile([first + number for number in range(together)])
        with function.loop(done, self._given.panels) as panel:
            self._tile([panel])
        return function.module_text()

    def _tile(self, panels: list[Register]) -> None:
        dot, function, microkernel = self._dot, self._function, self._microkernel
        starts = list(map(self._panel_start, panels))
        vectors = list(itertools.product(range(len(panels)), range(dot.vectors)))
        b_columns = [
            self._given.b.offset(starts[panel] + vector * self._vector_bytes, DType.U8) for panel, vector in vectors
        ]
        totals = [
            [Variable(function.constant(0, microkernel.total, microkernel.lanes)) for _ in vectors]
            for _ in self._a_rows
        ]
        later, zero = [self._given.later.offset(start, DType.U8) for start in starts], function.constant(0)
        dtype = DType.F32 if dot.block else microkernel.total
        columns = [panels[panel] * microkernel.columns + vector * microkernel.lanes for panel, vector in vectors]
        c_rows = [self._given.c.offset(self._given.c_stride * row, DType.U8) for row in range(dot.rows)]

        def steps(start: Register, stop: Register, is_listed: bool) -> None:
            with function.loop(start, stop, STEPS_PER_PREFETCH) as k:
                for _ in range(microkernel.prefetches * is_listed):
                    self._given.prefetch_next()
                self._prefetch_later(later, k)
                for offset in range(STEPS_PER_PREFETCH):
                    self._step(k, b_columns, totals, offset)

        def span(start: Register, stop: Register) -> None:
            if self._is_tall:
                listed = (self._given.wanted_count - self._given.fetched.get()) / microkernel.prefetches
                unlisted = start + listed * STEPS_PER_PREFETCH
                steps(start, start := unlisted.intrinsic("smin", stop), is_listed=True)
            steps(start, stop, is_listed=False)

        def cells() -> Iterator[tuple[Variable, Pointer]]:
            for c_row, sums in zip(c_rows, totals, strict=False):
                yield from zip(sums, (c_row.offset(column, dtype) for column in columns), strict=True)

        if dot.block:
            with function.when(self._given.adds.equals(0)):
                for _, cell in cells():
                    cell.store(function.constant(0, dtype, microkernel.lanes))
            scale_starts = [
                panels[panel] * self._blocks * microkernel.columns + vector * microkernel.lanes
                for panel, vector in vectors
            ]
            length = dot.block // microkernel.group
            with function.loop(0, self._steps.binary("udiv", length)) as block:
                self._start_block(block, totals)
                span(block * length, (block + 1) * length)
                for factor, (total, cell) in zip(self._factors(block, scale_starts), cells(), strict=True):
                    cell.store(casts.cast(total.get(), dtype).fma(factor, cell.load(dtype, microkernel.lanes)))
            return
        if dot.run:
            length = dot.run // microkernel.group
            with function.loop(0, self._steps.binary("udiv", length)) as number, self._in_run(number, length) as start:
                span(start, stop := start + (length & -STEPS_PER_PREFETCH))
                for offset in range(length % STEPS_PER_PREFETCH):
                    self._step(stop, b_columns, totals, offset)
        else:
            if self._unrolled:
                with self._spans.of_panel(panels[0]) if self._spans else nullcontext((zero, self._unrolled)) as ends:
                    span(*ends)
            with function.loop(self._unrolled or zero, self._steps) as k:
                self._step(k, b_columns, totals)
        if dot.ragged:
            with function.when(self._last_terms.differs(0)):
                self._step(self._steps, b_columns, totals, terms=self._last_terms)
        if microkernel.engine is Engine.PAIRS:
            _untangle_pairs(totals)
        with function.when(self._given.adds.differs(0)):
            for total, cell in cells():
                total.set(total.get() + cell.load(dtype, microkernel.lanes))
        for total, cell in cells():
            cell.store(total.get())

    @contextmanager
    def _in_run(self, number: Register, length: int) -> Iterator[Register]:
        """Points the rows of `a` at one of their runs, and gives its first step."""
        tables, start = self._a_rows, number * length
        runs = [table.offset(number, DType.I64).load_pointer() for table in tables]
        if self._is_tall:  # The next panel's runs mostly lie as far apart as this one's.
            first, second = (table.offset(number, DType.I64).load(DType.I64) for table in tables[:2])
            ahead = (second - first) * self._dot.rows
            for run, line in itertools.product(runs, range(0, length * self._word_bytes, ALIGNMENT)):
                run.offset(ahead + line, DType.U8).prefetch(for_writing=False)
        self._a_rows = [run.offset(start * -self._word_bytes, DType.U8) for run in runs]
        yield start
        self._a_rows = tables

    def _start_block(self, block: Register, totals: list[list[Variable]]) -> None:
        for row, sums in enumerate(totals):
            places = (offsets.offset(self._blocks * row + block, DType.I32) for offsets in self._given.scaling[2:])
            offset = next((place.load(DType.I32) for place in places), 0)
            for total in sums:
                total.set(offset)

    def _factors(self, block: Register, scale_starts: list[Register]) -> Iterator[Register]:
        """The product of both scales, for each accumulator in turn."""
        (a_scales, b_scales, *_), dtype, microkernel = self._given.scaling, self._dot.scale, self._microkernel
        places = [b_scales.offset(start + block * microkernel.columns, dtype) for start in scale_starts]
        right = [casts.cast(place.load(dtype, microkernel.lanes), DType.F32) for place in places]
        for row in range(self._dot.rows):
            left = a_scales.offset(self._blocks * row + block, DType.F32).load(DType.F32)
            yield from (scales * left for scales in right)

    def _prefetch_later(self, panels: list[Pointer], k: Register) -> None:
        for panel in panels:
            for number in range(self._dot.fetches * (not self._dot.in_place)):
                within = (self._given.later_rate * (STEPS_PER_PREFETCH * number)).binary("udiv", self._dot.fetches)
                panel.offset(k * self._given.later_rate + within, DType.U8).prefetch(for_writing=False)

    def _step(
        self,
        k: Register,
        b_columns: list[Pointer],
        totals: list[list[Variable]],
        offset: int = 0,
        terms: Register | None = None,
    ) -> None:
        microkernel = self._microkernel
        is_odd = microkernel.nibbles and offset % 2 == 1
        row_start = self._row_start(k + (offset - is_odd))
        right = [microkernel.load_right(column.offset(row_start, DType.U8), terms, is_odd) for column in b_columns]
        if self._dot.in_place and self._dot.fetches:
            for column in b_columns[:: max(ALIGNMENT // self._vector_bytes, 1)]:
                column.offset(row_start + self._given.later_rate, DType.U8).prefetch(for_writing=False)
        left = (microkernel.load_left(row.offset((k + offset) * self._a_step, DType.U8), terms) for row in self._a_rows)
        if microkernel.engine is Engine.PAIRS:
            return self._multiply_pairs(list(left), right, totals)
        for word, sums in zip(left, totals, strict=True):
            for factor, total in zip(right, sums, strict=True):
                total.set(microkernel.multiply_add(word, factor, total.get()))

    def _multiply_pairs(self, left: list[Register], right: list[Register], totals: list[list[Variable]]) -> None:
        """Each accumulator holds two rows by two columns: an even row's the first two of a vector's four columns."""
        group = self._microkernel.group
        for row, sums in enumerate(totals):
            upper, lower = left[row & -2], left[row | 1]
            rows = upper.shuffle(lower, [*range(group), *range(upper.lanes, upper.lanes + group)])
            for vector, total in zip(right, sums, strict=True):
                columns = vector.shuffle(vector, range(row % 2 * 2 * group, (row % 2 + 1) * 2 * group))
                total.set(self._microkernel.multiply_add(rows, columns, total.get()))


def _untangle_pairs(totals: list[list[Variable]]) -> None:
    for upper_row, lower_row in zip(totals[::2], totals[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            first, second = upper.get(), lower.get()
            upper.set(first.shuffle(second, [0, 1, 4, 5]))
            lower.set(first.shuffle(second, [2, 3, 6, 7]))
