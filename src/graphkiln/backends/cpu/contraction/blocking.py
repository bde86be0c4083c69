"""Cache blocking for a GEMM. Only the depth of a block changes the result's bits, and threads do not affect it."""

from dataclasses import dataclass

from graphkiln.backends.cpu.contraction import amx
from graphkiln.backends.cpu.contraction.microkernels import Engine, Microkernel
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.symbolic import Size, hint_of

_DEEPEST = 320  # steps
_DEEPEST_PREPACKED = 768
_PREPACKED_BYTES_PER_ROW = 4096  # A thread waits for its first block, which must be small beside its work.
_USUAL_DEPTH = 256
_FEW_ROWS = 128  # These split as evenly as the row kernels around them, so that each thread keeps its own rows.
_FEWEST_PLANNED_ROWS = 48  # Blocks cut for fewer would be slow if a call brought many.
_TALLEST = 1536
_REMOTE_CYCLES_PER_BYTE = 0.1  # to read from another core's cache
_UNIT_CYCLES = 600  # to claim and start a unit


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


@dataclass(frozen=True)
class Blocks:
    rows: int
    columns: int
    depth: int


def _ceil(size: int, divisor: int) -> int:
    return -(-size // divisor)


def _even_block(extent: int, count: int, multiple: int) -> int:
    return _ceil(_ceil(extent, count), multiple) * multiple


def choose_blocks(problem: Problem, cpu: Cpu, threads: int) -> Blocks:
    """Keeps a packed block of the right operand in half of L2, and minimises the slowest thread's estimated time."""
    microkernel, panel = problem.microkernel, problem.microkernel.columns
    batch, rows, columns, depth = (
        max(1, hint_of(size)) for size in (problem.batch, problem.rows, problem.columns, problem.depth)
    )
    if is_open := not isinstance(problem.rows, int):
        rows = max(rows, _FEWEST_PLANNED_ROWS)
    depth_planned = depth if isinstance(problem.depth, int) else _USUAL_DEPTH * microkernel.group
    deepest, room, together = _DEEPEST, min(cpu.l2_bytes, 1 << 20) // 2, 1
    if problem.prepacked:  # The next block arrives in L2 beside this one.
        deepest, room = _DEEPEST_PREPACKED, min(room // 2, rows * _PREPACKED_BYTES_PER_ROW)
        together = microkernel.panels_together(rows)
    if microkernel.engine is Engine.AMX:
        deepest = amx.USUAL_STEPS
    block_depth = _even_block(depth_planned, _ceil(depth_planned, deepest * microkernel.group), problem.depth_multiple)
    widest = max(panel * together, room * microkernel.group * panel // (block_depth * microkernel.step_bytes))
    stays_in_cache = problem.prepacked and batch == 1 and columns <= widest and depth <= block_depth

    def cycles(height: int, width: int) -> float:
        tall, wide = min(height, rows), min(width, columns)
        packing = tall * problem.left_cycles + wide * problem.right_cycles * (not stays_in_cache)
        unit = depth * (tall * wide / microkernel.multiply_adds_per_cycle + packing) + _UNIT_CYCLES
        # Where threads share rows, each reads some that another has just written.
        sharing = max(1 - batch * _ceil(rows, height) / threads, 0)
        unit += depth * tall * microkernel.left.itemsize * sharing * _REMOTE_CYCLES_PER_BYTE
        share = rows * columns / (tall * wide) * batch / threads
        rounds = _ceil(batch * _ceil(rows, height) * _ceil(columns, width), threads)
        # With many rounds, stealing evens out the short last blocks.
        return unit * min(rounds, share + 0.5)

    def choices(extent: int, largest: int, multiple: int) -> list[int]:
        fewest = _ceil(extent, largest)
        return list(
            dict.fromkeys(_even_block(extent, count, multiple) for count in range(fewest, fewest + 2 * threads))
        )

    heights = choices(rows, _TALLEST, problem.row_multiple or (microkernel.rows if rows > _FEW_ROWS or is_open else 2))
    height, width = min(
        ((h, w) for h in heights for w in choices(columns, widest, problem.column_multiple * together)),
        key=lambda sides: cycles(*sides),
    )
    return Blocks(height, width, block_depth)
