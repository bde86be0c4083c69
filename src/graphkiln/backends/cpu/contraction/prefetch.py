"""Software prefetching: lists the cache lines that a GEMM needs next, for its inner loop to fetch.

Spread among the multiply-adds, a fetch from memory or from another core's cache costs nothing.
"""

from collections.abc import Callable, Iterable

from graphkiln.ir import DType
from graphkiln.ir.symbolic import Size, substitute, symbols_of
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


class PrefetchList:
    def __init__(self, program: Program, capacity: int) -> None:
        self.buffer, self.length = program.scratch(DType.I64, capacity + _VECTOR_SLACK), 0
        self._program, self._capacity = program, capacity

    def add_block(self, rows: int, width: int, accesses: Callable[[Size, Size], list[Access]]) -> None:
        """Adds those of the accesses at (row, column) that move with the row and are contiguous along it."""
        program = self._program
        row, column = program.range(rows), program.range(width)
        for buffer, position in dict.fromkeys(accesses(row.index, column.index)):
            per_line = _LINE_BYTES // buffer.dtype.itemsize
            lines = -(-width // per_line)
            first = substitute(position, {column.symbol: 0})
            reads_data = any(isinstance(value, Load) for value in values_below([Index(first)]))
            is_plain = position == first + column.index and not reads_data
            if not is_plain or (rows > 1 and row.symbol not in symbols_of(first)):
                continue
            if self.length + rows * lines > self._capacity:
                continue
            with program.inside(Loop(row)), program.loop(lines, tiled=True) as line:
                address = AddressOf(buffer, first + line * per_line)
                program.add(Store(self.buffer, self.length + row.index * lines + line, address, padded=True))
            self.length += rows * lines
