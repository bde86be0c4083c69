"""Chooses a GEMM's blocks for the sizes and the threads of a call. They are arguments, so one kernel serves any count.

A unit of the kernel is one block of the result. If those are too few, each pass over the depth can be a unit of its
own. The passes are then added in the order in which one thread would add them, so no bit changes.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from graphkiln.ir.symbolic import Symbol, evaluate

# The kernel's last sizes: the sides of a block, in multiples, and the number of threads that share its units.
HEIGHT, WIDTH, THREADS = BLOCK_SIZES = tuple(Symbol(f"block_{name}", low=1) for name in ("height", "width", "threads"))
BARRIER_CYCLES = 2000
_REMOTE_CYCLES_PER_BYTE = 0.1
_CONTENTION = 0.5  # of the time to stream weights, which does not overlap once many threads do so
_STRAGGLING = 0.1  # of a unit, by which the slowest of many threads ends after the others
_UNIT_CYCLES = 600  # to claim and start a unit


class Gemm(NamedTuple):
    """What the cost model knows of a kernel. A plan holds it as a plain tuple, with the first four sizes symbolic."""

    batch: Any
    rows: Any
    columns: Any
    depth: Any
    tallest: int  # block
    widest: int
    row_multiple: int
    column_multiple: int
    row_step: int  # The instructions round a block's height up to this.
    multiply_add_cycles: float
    left_cycles: float  # to fetch, and maybe pack, one element of each operand
    right_cycles: float
    stream_cycles: float  # to bring in one element of prepacked weights, which overlaps the arithmetic
    left_itemsize: int
    pass_depth: int  # if the passes can be units, and otherwise zero

    def at(self, sizes: Mapping[str, int]) -> "Gemm":
        return Gemm._make((*(max(evaluate(size, sizes), 1) for size in self[:4]), *self[4:]))

    @property
    def passes(self) -> int:
        return _ceil(self.depth, self.pass_depth) if self.pass_depth else 1

    @property
    def arithmetic_cycles(self) -> float:
        return float(self.batch * self.rows * self.columns * self.depth * self.multiply_add_cycles)

    def unit_cycles(self, tall: int, wide: int, sharing: float = 0) -> float:
        """`sharing` is the share of its rows that another thread has just written."""
        column = max(_ceil(tall, self.row_step) * self.row_step * self.multiply_add_cycles, self.stream_cycles)
        row = self.left_cycles + transfer_cycles(self.left_itemsize * sharing)
        return float(self.depth * (wide * (column + self.right_cycles) + tall * row) + _UNIT_CYCLES)


class Blocks(NamedTuple):
    rows: int
    columns: int
    splits_depth: bool
    cycles: float  # of the slowest thread


def _ceil(size: int, divisor: int) -> int:
    return -(-size // divisor)


def even_block(extent: int, count: int, multiple: int) -> int:
    return _ceil(extent, count * multiple) * multiple


def even_blocks(extent: int, largest: int, multiple: int, threads: int) -> list[int]:
    """The lengths that are worth trying, longest first."""
    fewest = _ceil(extent, largest)
    counts = range(fewest, min(fewest + 2 * threads, _ceil(extent, multiple) + 1))
    return list(dict.fromkeys(even_block(extent, count, multiple) for count in counts))


def _crowding(threads: int) -> float:
    """Zero for two threads, on which the other figures were measured, and nearly one for many."""
    return max(1 - 2 / threads, 0)


def rounds(units: int, share: float, threads: int) -> float:
    """How many whole units the slowest thread runs. With many, stealing evens out the short last ones."""
    return min(_ceil(units, threads), max(share / threads + 0.5, 1)) + _STRAGGLING * _crowding(threads)


def transfer_cycles(nbytes: float) -> float:
    """To read what another core has written."""
    return nbytes * _REMOTE_CYCLES_PER_BYTE


@lru_cache(maxsize=4096)
def choose_blocks(gemm: Gemm, threads: int, height: int = 0) -> Blocks:
    """Minimises the slowest thread's estimated time. A `height` leaves only the width to choose."""
    if contention := gemm.stream_cycles * _CONTENTION * _crowding(threads):
        gemm = gemm._replace(right_cycles=gemm.right_cycles + contention)
    batch, rows, columns = gemm[:3]
    heights = [height] if height else even_blocks(rows, gemm.tallest, gemm.row_multiple, threads)
    widths = even_blocks(columns, gemm.widest, gemm.column_multiple, threads)
    best, passes = Blocks(0, 0, False, math.inf), gemm.passes if threads > 1 else 1
    for block_rows in heights:
        tall, row_blocks = min(block_rows, rows), batch * _ceil(rows, block_rows)
        for block_columns in widths:
            wide, units = min(block_columns, columns), row_blocks * _ceil(columns, block_columns)
            unit = gemm.unit_cycles(tall, wide, max(1 - row_blocks / threads, 0))
            share = batch * rows * columns / (tall * wide)
            if (cycles := unit * (whole_rounds := rounds(units, share, threads))) < best.cycles:
                best = Blocks(block_rows, block_columns, False, cycles)
            if passes > 1 and units < 2 * threads:
                partial = transfer_cycles(4 * tall * wide)
                one_pass = (unit - _UNIT_CYCLES) / passes + _UNIT_CYCLES + partial
                cycles = one_pass * rounds(units * passes, share * passes, threads) + BARRIER_CYCLES
                if (cycles := cycles + (passes * partial + _UNIT_CYCLES) * whole_rounds) < best.cycles:
                    best = Blocks(block_rows, block_columns, True, cycles)
            if unit * share / threads >= best.cycles:
                break  # Narrower blocks only add work.
    return best
