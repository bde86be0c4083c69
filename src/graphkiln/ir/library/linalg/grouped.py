"""Grouped (ragged) matrix multiplication, as in a mixture of experts: each group of rows has its own matrix.

Each group is padded to whole blocks, and the blocks are the batch of one contraction. The number of blocks is fixed and
their height follows the number of rows, so no size depends on data, and memory is linear in the rows and the weights.
"""

import math

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.indexing import along, marks_passed, take
from graphkiln.ir.ops.views import TRANSPOSE
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of, maximum

_ROWS_WORTH_A_BLOCK = 48  # Multiplying this many costs about as much as packing a block's matrix.
_MOST_BLOCKS_PER_GROUP = 4  # on average. A weight's gradient is first stored for each block.


def _wide(x: Node) -> Node:
    return ops.cast(x, x.dtype.widened)


def is_column_major(matrices: Node) -> bool:
    return matrices.op is TRANSPOSE and matrices.attrs["order"] == (0, 2, 1)


def group_starts(ends: Node) -> Node:
    return ops.pad(ends, [1], [-1])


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

    def _in_blocks(self, x: Node) -> Node:
        places = ops.reshape(ops.iota([math.prod(self._shape)]), self._shape)
        sources = places - along(take(self._padding, self._owners, 0), 0, 2)
        is_row = sources < along(take(self._ends, self._owners, 0), 0, 2)
        return _wide(ops.select(along(is_row, 0, 3), take(x, sources, 0), 0))

    def matmul(self, x: Node, matrices: Node) -> Node:
        """`[rows, k]` and `[groups, k, n]` give `[rows, n]`, widened."""
        term, stored = ("bnk", matrices.inputs[0]) if is_column_major(matrices) else ("bkn", matrices)
        blocks = ops.contract(f"bmk,{term}->bmn", self._in_blocks(x), _wide(take(stored, self._owners, 0)))
        groups = marks_passed(self._ends, self._rows)
        places = ops.iota([self._rows]) + take(self._padding, groups, 0)
        rows = take(ops.reshape(blocks, (math.prod(self._shape), matrices.shape[2])), places, 0)
        return ops.select(along(groups < ops.size_value(self._count), 0, 2), rows, 0)

    def summed_outer_products(self, x: Node, y: Node) -> Node:
        """`[rows, k]` and `[rows, n]` give `[groups, k, n]`, widened."""
        blocks = ops.contract("bmk,bmn->bkn", self._in_blocks(x), self._in_blocks(y))
        return ops.scatter_reduce("add", blocks, self._owners, self._count)
