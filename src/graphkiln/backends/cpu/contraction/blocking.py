"""Cache blocking for a GEMM. Only the depth of a block changes the result's bits, and threads do not affect it."""

from dataclasses import dataclass

from graphkiln.backends.cpu.contraction import amx
from graphkiln.backends.cpu.contraction.microkernels import Engine, Microkernel
from graphkiln.backends.cpu.gemm_blocks import HEIGHT, WIDTH, Gemm, choose_blocks, even_block, even_blocks
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, hint_of, of_atom

_DEEPEST = 320  # steps
_DEEPEST_PREPACKED = 768
_DEEPEST_DECODED = 192  # One panel of expanded weights then stays in L1, which a product of few rows needs.
_PREPACKED_BYTES_PER_ROW = 4096  # A thread waits for its first block, which must be small beside its work.
_USUAL_DEPTH = 256
_FEW_ROWS = 128  # These split as evenly as the row kernels around them, so that each thread keeps its own rows.
_FEWEST_PLANNED_ROWS = 48  # Blocks cut for fewer would be slow if a call brought many.
_TALLEST = 1536
_STREAMED_BYTES_PER_CYCLE = 8
_BRIEF_CYCLES = 40_000  # A product this small has no use for more than two threads, and gains from constant blocks.
_MOST_SPLIT_ELEMENTS = 1 << 17  # A larger result has blocks enough.


@dataclass(frozen=True)
class Problem:
    microkernel: Microkernel
    batch: Size
    rows: Size
    columns: Size
    depth: Size
    row_multiple: int  # of the block height
    column_multiple: int
    depth_multiple: int
    left_cycles: float  # to fetch, and maybe pack, one element of each operand
    right_cycles: float
    prepacked: bool
    is_scaled: bool
    is_decoded: bool


@dataclass(frozen=True)
class Blocking:
    """The largest block, and the sides of a call's own. Those are arguments if there is a `gemm` to choose them by."""

    rows: int
    columns: int
    depth: int
    height: Size
    width: Size
    gemm: Gemm | None

    @property
    def heights(self) -> list[int]:
        """All that a call may choose."""
        step = self.gemm.row_multiple if self.gemm else self.rows
        return [*range(step, self.rows + 1, step)]


def plan_blocks(problem: Problem, cpu: Cpu) -> Blocking:
    """Keeps a packed block of the right operand in half of L2."""
    microkernel, panel = problem.microkernel, problem.microkernel.columns
    sizes = problem.batch, problem.rows, problem.columns, problem.depth
    batch, rows, columns, depth = (max(1, hint_of(size)) for size in sizes)
    if is_open := not isinstance(problem.rows, int):
        rows = max(rows, _FEWEST_PLANNED_ROWS)
    depth_planned = depth if isinstance(problem.depth, int) else _USUAL_DEPTH * microkernel.group
    deepest, room, together = _DEEPEST, min(cpu.l2_bytes, 1 << 20) // 2, 1
    if problem.prepacked:  # The next block arrives in L2 beside this one.
        deepest, room = _DEEPEST_PREPACKED, min(room // 2, rows * _PREPACKED_BYTES_PER_ROW)
        together = microkernel.panels_together(rows)
    if problem.is_decoded:
        deepest, room = _DEEPEST_DECODED, 0
    if is_amx := microkernel.engine is Engine.AMX:
        deepest = amx.USUAL_STEPS
    passes = hint_of(ceil_divide(depth_planned, deepest * microkernel.group))
    block_depth = even_block(depth_planned, passes, problem.depth_multiple)
    widest = max(panel * together, room * microkernel.group * panel // (block_depth * microkernel.step_bytes))
    stays_in_cache = problem.prepacked and batch == 1 and columns <= widest and depth <= block_depth
    is_streamed = problem.prepacked and not stays_in_cache
    row_multiple = problem.row_multiple or (microkernel.rows if rows > _FEW_ROWS or is_open else 2)
    column_multiple = problem.column_multiple * together
    # AMX and scaled sums go on from the last pass's total, so their passes cannot be added afterwards.
    may_split = is_streamed and problem.batch == 1 and passes > 1 and not (is_amx or problem.is_scaled)
    gemm = Gemm(
        *sizes,
        tallest=even_blocks(_TALLEST if is_open else rows, _TALLEST, row_multiple, 1)[0],
        widest=even_blocks(columns, widest, column_multiple, 1)[0],
        row_multiple=row_multiple,
        column_multiple=column_multiple,
        row_step=microkernel.lanes if is_amx else 1,
        multiply_add_cycles=1 / microkernel.multiply_adds_per_cycle,
        left_cycles=problem.left_cycles,
        right_cycles=problem.right_cycles * (not stays_in_cache),
        stream_cycles=is_streamed * microkernel.step_bytes / (panel * microkernel.group * _STREAMED_BYTES_PER_CYCLE),
        left_itemsize=microkernel.left.itemsize,
        pass_depth=block_depth * (may_split and (is_open or rows * columns <= _MOST_SPLIT_ELEMENTS)),
    )
    work = problem.batch * problem.rows * problem.columns * problem.depth
    if all(isinstance(size, int) for size in sizes) and at_most(
        work, _BRIEF_CYCLES * microkernel.multiply_adds_per_cycle
    ):
        height, width, *_ = choose_blocks(gemm.at({})._replace(pass_depth=0), threads=2)
        return Blocking(height, width, block_depth, height, width, None)
    height_argument = row_multiple * (of_atom(HEIGHT) if gemm.tallest > row_multiple else 1)
    width_argument = column_multiple * (of_atom(WIDTH) if gemm.widest > column_multiple else 1)
    return Blocking(gemm.tallest, gemm.widest, block_depth, height_argument, width_argument, gemm)
