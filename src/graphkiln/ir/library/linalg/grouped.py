"""Grouped (ragged) matrix multiplication, as in a mixture of experts: each group of rows has its own matrix.

Each group is padded to whole blocks, and the blocks are the batch of one contraction. The number of blocks is fixed and
their height follows the number of rows, so no size depends on data, and memory is linear in the rows and the weights.
A CPU kernel stops at each block's last row.
"""

import functools
import math
from typing import NamedTuple

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.indexing import along, marks_passed, take
from graphkiln.ir.ops.views import TRANSPOSE
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of, maximum

_ROWS_WORTH_A_BLOCK = 96  # Fewer do not repay packing a block's matrix and storing its gradient.
_MOST_BLOCKS_PER_GROUP = 4  # on average. A weight's gradient is first stored for each block.


def _wide(x: Node) -> Node:
    return ops.cast(x, x.dtype.widened)


def is_column_major(matrices: Node) -> bool:
    return matrices.op is TRANSPOSE and matrices.attrs["order"] == (0, 2, 1)


def group_starts(ends: Node) -> Node:
    return ops.pad(ends, [1], [-1])


class _Blocks(NamedTuple):
    """Each block's group, the rows that it takes, and how many of those are the group's."""

    owners: Node
    sources: Node
    lengths: Node

    def masked(self, blocks: Node) -> Node:
        """Zeros follow each block's own rows. In this form, a kernel sees where it can stop."""
        return ops.select(ops.iota(blocks.shape, 1) < along(self.lengths, 0, 3), blocks, 0)


class Groups:
    """Rows that are sorted into groups. `ends` rises, and rows past the last end belong to no group."""

    def __init__(self, ends: Node, rows: Size) -> None:
        (self._count,), self._rows = ends.shape, rows
        usual = math.sqrt(hint_of(rows) / hint_of(self._count) / _ROWS_WORTH_A_BLOCK)
        full_blocks = self._count * min(max(round(usual), 1), _MOST_BLOCKS_PER_GROUP)
        self._shape = full_blocks + self._count - 1, maximum(ceil_divide(rows, full_blocks), 1)
        height = ops.size_value(self._shape[1])
        self._ends = ops.elementwise("min", ops.cast(ends, DType.I64), ops.size_value(rows))
        starts = group_starts(self._ends)
        blocks = (self._ends - starts + height - 1) / height
        block_ends = ops.scan("add", blocks, 0)
        self._padding = (block_ends - blocks) * height - starts  # before each group
        self._owners = marks_passed(block_ends, self._shape[0])  # A spare block is past the last group.

    def _blocks_for(self, *operands: Node) -> "_Blocks":
        """Each product gathers for itself. Shared, the gathered copies would stay in memory until the backward pass."""
        owners = functools.reduce(ops.recompute, operands, self._owners)
        firsts = ops.iota(self._shape[:1]) * ops.size_value(self._shape[1]) - take(self._padding, owners, 0)
        return _Blocks(owners, ops.iota(self._shape, 1) + along(firsts, 0, 2), take(self._ends, owners, 0) - firsts)

    def matmul(self, x: Node, matrices: Node) -> Node:
        """`[rows, k]` and `[groups, k, n]` give `[rows, n]`, widened."""
        term, stored = ("bnk", matrices.inputs[0]) if is_column_major(matrices) else ("bkn", matrices)
        layout = self._blocks_for(x)
        operands = take(x, layout.sources, 0), take(stored, layout.owners, 0)
        blocks = layout.masked(ops.contract(f"bmk,{term}->bmn", *map(_wide, operands)))
        groups = marks_passed(self._ends, self._rows)
        places = ops.iota([self._rows]) + take(self._padding, groups, 0)
        rows = take(ops.reshape(blocks, (math.prod(self._shape), matrices.shape[2])), places, 0)
        return ops.select(along(groups < ops.size_value(self._count), 0, 2), rows, 0)

    def summed_outer_products(self, x: Node, y: Node) -> Node:
        """`[rows, k]` and `[rows, n]` give `[groups, k, n]`, widened."""
        layout = self._blocks_for(x, y)
        blocks = ops.contract("bmk,bmn->bkn", *(_wide(layout.masked(take(z, layout.sources, 0))) for z in (x, y)))
        return ops.scatter_reduce("add", blocks, self._owners, self._count)
