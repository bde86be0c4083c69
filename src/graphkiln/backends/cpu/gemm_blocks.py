"""Chooses a GEMM's blocks for the sizes and the threads of a call. They are arguments, so one kernel serves any count.

A unit of the kernel is one block of the result. If those are too few, each pass over the depth can be a unit of its
own. The passes are then added in the order in which one thread would add them, so no bit changes.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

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
        return int(_ceil(self.depth, self.pass_depth)) if self.pass_depth else 1

    @property
    def arithmetic_cycles(self) -> float:
        return float(self.batch * self.rows * self.columns * self.depth * self.multiply_add_cycles)

    def unit_cycles(self, height: Any, width: Any, sharing: Any = 0) -> Any:
        """For numbers or arrays. `sharing` is the share of its rows that another thread has just written."""
        tall, wide = np.minimum(height, self.rows), np.minimum(width, self.columns)
        column = np.maximum(_ceil(tall, self.row_step) * self.row_step * self.multiply_add_cycles, self.stream_cycles)
        row = self.left_cycles + transfer_cycles(self.left_itemsize * sharing)
        return self.depth * (wide * (column + self.right_cycles) + tall * row) + _UNIT_CYCLES


class Blocks(NamedTuple):
    rows: int
    columns: int
    splits_depth: bool
    cycles: float  # of the slowest thread


def _ceil(size: Any, divisor: Any) -> Any:
    return -(-size // divisor)


def even_block(extent: int, count: int, multiple: int) -> int:
    return int(_ceil(_ceil(extent, count), multiple) * multiple)


def even_blocks(extent: int, largest: int, multiple: int, threads: int) -> list[int]:
    """The lengths that are worth trying, longest first."""
    fewest = _ceil(extent, largest)
    return list(dict.fromkeys(even_block(extent, count, multiple) for count in range(fewest, fewest + 2 * threads)))


def _crowding(threads: int) -> float:
    """Zero for two threads, on which the other figures were measured, and nearly one for many."""
    return max(1 - 2 / threads, 0)


def rounds(units: Any, share: Any, threads: int) -> Any:
    """How many whole units the slowest thread runs. With many, stealing evens out the short last ones."""
    whole = np.minimum(_ceil(units, threads), np.maximum(share / threads + 0.5, 1))
    return whole + _STRAGGLING * _crowding(threads)


def transfer_cycles(nbytes: Any) -> Any:
    """To read what another core has written."""
    return nbytes * _REMOTE_CYCLES_PER_BYTE


@lru_cache(maxsize=4096)
def choose_blocks(gemm: Gemm, threads: int, height: int = 0) -> Blocks:
    """Minimises the slowest thread's estimated time. A `height` leaves only the width to choose."""
    batch, rows, columns = gemm[:3]
    gemm = gemm._replace(right_cycles=gemm.right_cycles + gemm.stream_cycles * _CONTENTION * _crowding(threads))
    heights = np.array([height] if height else even_blocks(rows, gemm.tallest, gemm.row_multiple, threads))[:, None]
    widths = np.array(even_blocks(columns, gemm.widest, gemm.column_multiple, threads))
    row_blocks = batch * _ceil(rows, heights)
    units, unit = (
        row_blocks * _ceil(columns, widths),
        gemm.unit_cycles(heights, widths, (1 - row_blocks / threads).clip(0)),
    )
    area = np.minimum(heights, rows) * np.minimum(widths, columns)
    share = batch * rows * columns / area
    cycles = [unit * rounds(units, share, threads)]
    if (passes := gemm.passes) > 1 and threads > 1:
        partial_cycles = transfer_cycles(4 * area)
        one_pass = (unit - _UNIT_CYCLES) / passes + _UNIT_CYCLES + partial_cycles
        adding = (passes * partial_cycles + _UNIT_CYCLES) * rounds(units, share, threads)
        cycles.append(one_pass * rounds(units * passes, share * passes, threads) + adding + BARRIER_CYCLES)
    splits, row, column = np.unravel_index(np.argmin(cycles), (len(cycles), len(heights), len(widths)))
    return Blocks(int(heights[row, 0]), int(widths[column]), bool(splits), float(cycles[splits][row, column]))
