"""The register-tile routines that every contraction shares, so that each is compiled once."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from graphkiln.codegen.cpu.access import Address
from graphkiln.codegen.cpu.emitter import Function, Pointer, Register, Variable
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.microkernels import Microkernel
from graphkiln.codegen.cpu.zeros import LiveSpans
from graphkiln.ir.dtypes import DType

STEPS_PER_PREFETCH = 4


@dataclass(frozen=True)
class Dot:
    """`c[rows, panels * columns] (+)= a @ b`, for `b` packed as panels of `[steps, columns]` words.

    Arguments: a, b, c, a list of addresses to prefetch, the corner of a later `b` and the note of `LiveSpans`. Then
    a's row stride, b's stride and c's row stride in bytes, panels, depth, whether to add, the list's length, how many
    at its start other threads read too, and the bytes of the later `b` to prefetch for each step of a panel.
    `a` is row-major, or if `packed`, `[steps, slots]` words, or if also `strided`, `[steps, a's stride]`.
    With `in_place`, `b` is row-major too.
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

    @property
    def name(self) -> str:
        kinds = {
            "packed": self.packed,
            "in_place": self.in_place,
            "skipping": self.skips_zeros,
            "strided": self.strided,
            "ragged": self.ragged,
        }
        suffix = "".join(f"_{kind}" for kind, is_so in kinds.items() if is_so)
        return f"dot_{self.microkernel.name}_{self.rows}x{self.vectors}{suffix}_{self.fetches}"

    def text(self, cpu: Cpu) -> str:
        return _DotWriter(self, Function(self.name, cpu)).text()


class _DotWriter:
    def __init__(self, dot: Dot, function: Function) -> None:
        self._dot, self._function = dot, function
        microkernel = self._microkernel = dot.microkernel
        a, self._b, self._c, self._wanted, self._later, note = (function.pointer_parameter() for _ in range(6))
        a_stride, self._b_stride, self._c_stride, self._panels, depth, self._adds, *fetching = (
            function.integer_parameter() for _ in range(9)
        )
        self._wanted_count, self._shared_count, self._later_rate = fetching
        self._fetched = Variable(function.constant(0))
        self._steps, self._last_terms = depth >> microkernel.group.bit_length() - 1, depth & microkernel.group - 1
        self._word_bytes = microkernel.group * microkernel.left.itemsize
        self._vector_bytes = microkernel.step_bytes // microkernel.vectors
        starts = (row * (self._word_bytes if dot.packed else a_stride) for row in range(dot.rows))
        self._a_step = a_stride if dot.strided else self._word_bytes * (microkernel.slots if dot.packed else 1)
        self._a_rows = [a.offset(start, DType.U8) for start in starts]
        self._is_tall = dot.rows == microkernel.rows
        is_unrolled = self._is_tall or (dot.fetches and dot.rows > 1)
        self._unrolled = self._steps & -STEPS_PER_PREFETCH if is_unrolled else None
        self._spans = None
        if self._unrolled and dot.skips_zeros:
            self._spans = LiveSpans(self._unrolled, self._panels, self._steps_of_a, self._steps_of_b, note)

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
            yield from microkernel.floats_in(self._b.offset(start, DType.U8), microkernel.right, microkernel.lanes)

    def _panel_start(self, panel: Register) -> Register:
        return panel * (self._microkernel.step_bytes if self._dot.in_place else self._b_stride)

    def _row_start(self, k: Register) -> Register:
        return k * (self._b_stride if self._dot.in_place else self._microkernel.step_bytes)

    def text(self) -> str:
        dot, function = self._dot, self._function
        together = self._microkernel.panels_together(dot.rows) if dot.fetches else 1
        done = function.constant(0)
        if together > 1 and dot.vectors == self._microkernel.vectors:
            done = self._panels & -together
            with function.loop(0, done, together) as first:
                self._tile([first + number for number in range(together)])
        with function.loop(done, self._panels) as panel:
            self._tile([panel])
        return function.module_text()

    def _tile(self, panels: list[Register]) -> None:
        dot, function, microkernel = self._dot, self._function, self._microkernel
        dtype, lanes = microkernel.total, microkernel.lanes
        starts = list(map(self._panel_start, panels))
        columns = list(itertools.product(range(len(panels)), range(dot.vectors)))
        b_columns = [self._b.offset(starts[panel] + vector * self._vector_bytes, DType.U8) for panel, vector in columns]
        totals = [[Variable(function.constant(0, dtype, lanes)) for _ in columns] for _ in self._a_rows]
        later, zero = [self._later.offset(start, DType.U8) for start in starts], function.constant(0)

        def steps(start: Register, stop: Register, is_listed: bool) -> None:
            with function.loop(start, stop, STEPS_PER_PREFETCH) as k:
                if is_listed:
                    _prefetch_next(self._wanted, self._fetched, self._shared_count)
                self._prefetch_later(later, k)
                for offset in range(STEPS_PER_PREFETCH):
                    self._step(k + offset, b_columns, totals)

        if self._unrolled:
            with self._spans.each(panels[0]) if self._spans else nullcontext((zero, self._unrolled)) as (start, stop):
                if self._is_tall:
                    unlisted = start + (self._wanted_count - self._fetched.get()) * STEPS_PER_PREFETCH
                    steps(start, start := unlisted.intrinsic("smin", stop), is_listed=True)
                steps(start, stop, is_listed=False)
        with function.loop(self._unrolled or zero, self._steps) as k:
            self._step(k, b_columns, totals)
        if dot.ragged:
            with function.when(self._last_terms.differs(0)):
                self._step(self._steps, b_columns, totals, self._last_terms)
        c_rows = [self._c.offset(self._c_stride * row, DType.U8) for row in range(dot.rows)]
        cells = [
            (total, c_row.offset(panels[panel] * microkernel.columns + vector * lanes, dtype))
            for c_row, sums in zip(c_rows, totals, strict=True)
            for total, (panel, vector) in zip(sums, columns, strict=True)
        ]
        with function.when(self._adds.differs(0)):
            for total, target in cells:
                total.set(total.get() + target.load(dtype, lanes))
        for total, target in cells:
            target.store(total.get())

    def _prefetch_later(self, panels: list[Pointer], k: Register) -> None:
        for panel in panels:
            for number in range(self._dot.fetches):
                within = (self._later_rate * (STEPS_PER_PREFETCH * number)).binary("udiv", self._dot.fetches)
                panel.offset(k * self._later_rate + within, DType.U8).prefetch(for_writing=False)

    def _step(
        self, k: Register, b_columns: list[Pointer], totals: list[list[Variable]], terms: Register | None = None
    ) -> None:
        microkernel = self._microkernel
        right = [microkernel.load_right(column.offset(self._row_start(k), DType.U8), terms) for column in b_columns]
        for start, sums in zip(self._a_rows, totals, strict=True):
            left = microkernel.load_left(start.offset(k * self._a_step, DType.U8), terms)
            for factor, total in zip(right, sums, strict=True):
                total.set(microkernel.multiply_add(left, factor, total.get()))


@dataclass(frozen=True)
class Transpose:
    """`target[step, row] = source[row, step]` in words, for up to one vector's worth of rows.

    Arguments: source, target, then the source's row stride and the target's in bytes, the rows and the depth. It writes
    whole square blocks, so the target needs padding in both directions.
    """

    dtype: DType
    word: DType

    @property
    def name(self) -> str:
        return f"transpose_{self.dtype.value}_{self.word.bits}"

    def text(self, cpu: Cpu) -> str:
        function, dtype = Function(self.name, cpu), self.dtype
        source, target = function.pointer_parameter(), function.pointer_parameter()
        source_stride, target_stride, rows, depth = (function.integer_parameter() for _ in range(4))
        lanes, terms = cpu.lanes(self.word), cpu.lanes(dtype)
        starts = [source.offset((rows - 1).intrinsic("smin", row) * source_stride, DType.U8) for row in range(lanes)]

        def block(k: Register, mask: Register | None) -> None:
            pointers = [start.offset(k, dtype) for start in starts]
            vectors = [Address(pointer, dtype, terms).load(mask).reinterpreted(self.word) for pointer in pointers]
            for offset, vector in enumerate(_transposed(vectors)):
                step = (k >> (terms // lanes).bit_length() - 1) + offset
                target.offset(step * target_stride, DType.U8).store(vector)
            for pointer in pointers:
                pointer.offset(source_stride * lanes, DType.U8).prefetch(for_writing=False)

        whole = depth & -terms
        with function.loop(0, whole, terms) as k:
            block(k, None)
        with function.when(whole < depth):
            block(whole, function.vector(range(terms), DType.I32) < (depth - whole).convert("trunc", DType.I32))
        return function.module_text()


def _prefetch_next(wanted: Pointer, fetched: Variable, shared_count: Register) -> None:
    number = fetched.get()
    line = wanted.offset(number, DType.I64).load_pointer()
    for for_writing in (False, True):
        with wanted.function.when((number >= shared_count).equals(for_writing)):
            line.prefetch(for_writing)
    fetched.set(number + 1)


def _transposed(vectors: list[Register]) -> list[Register]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    lanes = len(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        vectors = [vectors[row & ~bit].shuffle(vectors[row | bit], high if row & bit else low) for row in range(lanes)]
    return vectors


Routine = Dot | Transpose
