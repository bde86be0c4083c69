"""The register-tile routines that every contraction shares, so that each is compiled once."""

from dataclasses import dataclass

from graphkiln.codegen.cpu.access import Address
from graphkiln.codegen.cpu.emitter import Function, Pointer, Register, Variable
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.ir.dtypes import DType

TILE_ROWS = 6
PANEL_SLOTS = 8  # A packed step of the left operand is padded to a power of two.
STEPS_PER_PREFETCH = 4


def tile_vectors(cpu: Cpu) -> int:
    """Accumulators, one row of the right operand and a broadcast must all stay in registers."""
    return (cpu.vector_registers - 1) // (TILE_ROWS + 1)


def tile_columns(cpu: Cpu, dtype: DType) -> int:
    return tile_vectors(cpu) * cpu.lanes(dtype)


@dataclass(frozen=True)
class Dot:
    """`c[rows, panels * columns] (+)= a @ b`, for `b` packed as panels of `[depth, columns]`.

    Arguments: a, b, c and a list of addresses to prefetch; then a's row stride, b's stride, c's row stride, panels,
    depth, whether to add, the list's length, and how many at its start other threads read too.
    `a` is row-major, or if `packed`, `[depth, PANEL_SLOTS]`. With `in_place`, `b` is row-major too.
    """

    dtype: DType
    rows: int
    vectors: int
    packed: bool
    in_place: bool

    @property
    def name(self) -> str:
        return (
            f"dot_{self.dtype.value}_{self.rows}x{self.vectors}{'_packed' * self.packed}{'_in_place' * self.in_place}"
        )

    def text(self, cpu: Cpu) -> str:
        function, dtype = Function(self.name, cpu), self.dtype
        a, b, c, wanted = (function.pointer_parameter() for _ in range(4))
        a_stride, b_stride, c_stride, panels, depth, adds, wanted_count, shared_count = (
            function.integer_parameter() for _ in range(8)
        )
        fetched = Variable(function.constant(0))
        lanes, columns = cpu.lanes(dtype), tile_columns(cpu, dtype)
        a_rows = [a.offset(row if self.packed else a_stride * row, dtype) for row in range(self.rows)]
        cells = [(row, vector) for row in range(self.rows) for vector in range(self.vectors)]
        with function.loop(0, panels) as panel:
            b_panel, c_panel = (
                b.offset(panel * (columns if self.in_place else b_stride), dtype),
                c.offset(panel * columns, dtype),
            )
            totals = {cell: Variable(function.constant(0, dtype, lanes)) for cell in cells}

            def step(k: Register) -> None:
                b_row = b_panel.offset(k * (b_stride if self.in_place else columns), dtype)
                right = [b_row.offset(vector * lanes, dtype).load(dtype, lanes) for vector in range(self.vectors)]
                for row, start in enumerate(a_rows):
                    left = start.offset(k * PANEL_SLOTS if self.packed else k, dtype).load(dtype).splat(lanes)
                    for vector, factor in enumerate(right):
                        totals[row, vector].set(left.fma(factor, totals[row, vector].get()))

            stepped = function.constant(0)
            if self.rows == TILE_ROWS:
                stepped, earlier = depth & -STEPS_PER_PREFETCH, fetched.get()
                fetching = ((wanted_count - earlier) * STEPS_PER_PREFETCH).intrinsic("smin", stepped)
                for start, stop in ((0, fetching), (fetching, stepped)):
                    with function.loop(start, stop, STEPS_PER_PREFETCH) as k:
                        if stop is fetching:
                            _prefetch_next(wanted, fetched, shared_count)
                        for offset in range(STEPS_PER_PREFETCH):
                            step(k + offset)
            with function.loop(stepped, depth) as k:
                step(k)
            targets = {(row, v): c_panel.offset(c_stride * row + v * lanes, dtype) for row, v in cells}
            with function.when(adds.differs(0)):
                for cell, total in totals.items():
                    total.set(total.get() + targets[cell].load(dtype, lanes))
            for cell, total in totals.items():
                targets[cell].store(total.get())
        return function.module_text()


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
