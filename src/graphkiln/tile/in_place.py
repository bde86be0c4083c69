"""Finds which outputs of a kernel may be written in place over which inputs."""

from graphkiln.ir.symbolic import Size
from graphkiln.tile.program import (
    Buffer,
    Intrinsic,
    Load,
    Loop,
    Program,
    Store,
    statements_below,
    values_below,
    values_used,
)


def safe_overwrites(program: Program) -> list[tuple[int, int]]:
    """Pairs of argument numbers, output first.

    The input must be read only at the position that is being stored, and by no later loop.
    """
    statements = statements_below(program.body)
    reads: dict[Buffer, set[Size | None]] = {}
    for value in values_below(values_used(statements)):
        if isinstance(value, Load):
            reads.setdefault(value.buffer, set()).add(value.position)
    for statement in statements:
        if isinstance(statement, Intrinsic):
            for buffer, _ in statement.addresses:
                reads.setdefault(buffer, set()).add(None)
    written = {statement.buffer for statement in statements if isinstance(statement, Store)}
    tiled = [statement for statement in statements if isinstance(statement, Loop) and statement.over.tiled]
    return [
        (store.buffer.argument, buffer.argument)
        for store in (tiled[-1].body if tiled else ())
        if isinstance(store, Store) and store.buffer.argument is not None and store.buffer not in reads
        for buffer, positions in reads.items()
        if buffer.argument is not None and buffer not in written and positions == {store.position}
        if (buffer.dtype.itemsize, buffer.length) == (store.buffer.dtype.itemsize, store.buffer.length)
    ]
