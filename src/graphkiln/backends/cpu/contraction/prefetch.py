"""Software prefetching: lists the cache lines that a GEMM needs next, for its inner loop to fetch.

Spread among the multiply-adds, a fetch from memory or from another core's cache costs nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from graphkiln.ir import DType
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, substitute, symbols_of
from graphkiln.tile.program import (
    AddressOf,
    Buffer,
    Index,
    Load,
    Loop,
    Program,
    Statement,
    Store,
    Value,
    values_below,
    values_used,
)

_LINE_BYTES = 64
_VECTOR_SLACK = 16
Access = tuple[Buffer, Size]


def accesses_in(values: Iterable[Value], statements: Iterable[Statement] = ()) -> list[Access]:
    """Reads first, since a late write stalls nothing."""
    statements = list(statements)
    loads = [(x.buffer, x.position) for x in values_below([*values, *values_used(statements)]) if isinstance(x, Load)]
    stores = [(store.buffer, store.position) for store in statements if isinstance(store, Store)]
    return [access for access in loads + stores if access[0].argument is not None]


def _most(size: Size) -> Size:
    """For a size that grows with its indices."""
    return substitute(size, {index: index.limit - 1 for index in symbols_of(size) if index.limit is not None})


class PrefetchList:
    def __init__(self, program: Program, capacity: Size, limit: Size) -> None:
        """The inner loop has time for `capacity` lines, which a call's blocks may decide, up to the `limit`."""
        self.buffer, self.limit = program.scratch(DType.I64, limit + _VECTOR_SLACK), limit
        self.length: Size = 0
        self._program, self._capacity = program, capacity

    def add_block(self, rows: Size, width: Size, accesses: Callable[[Size, Size], list[Access]]) -> None:
        """Adds those of the accesses at (row, column) that move with the row and are contiguous along it."""
        program = self._program
        row, column = program.range(rows, _most(rows)), program.range(width, _most(width))
        for buffer, position in dict.fromkeys(accesses(row.index, column.index)):
            per_line = _LINE_BYTES // buffer.dtype.itemsize
            lines = ceil_divide(width, per_line)
            first = substitute(position, {column.symbol: 0})
            reads_data = any(isinstance(value, Load) for value in values_below([Index(first)]))
            is_plain = position == first + column.index and not reads_data
            if not is_plain or (rows != 1 and row.symbol not in symbols_of(first)):
                continue
            if (taken := self._rows_that_fit(rows, lines)) == 0:
                continue
            # A short row is one store whatever its length, since the next row overwrites the excess.
            stored = _most(lines) if at_most(_most(lines), _VECTOR_SLACK) else lines
            with (
                program.inside(Loop(replace(row, stop=taken))),
                program.loop(stored, _most(lines), tiled=True) as line,
            ):
                address = AddressOf(buffer, first + line * per_line)
                program.add(Store(self.buffer, self.length + row.index * lines + line, address, padded=True))
            self.length = program.computed_once(self.length + taken * lines, self.limit)

    def _rows_that_fit(self, rows: Size, lines: Size) -> Size:
        """All or none."""
        length = self.length + rows * lines
        if isinstance(excess := length - self._capacity, int):
            return rows * (excess <= 0)
        return self._program.indirect((Index(excess) <= 0).select(Index(rows), Index(0)), _most(rows) + 1)
