"""Indirect GEMM: a left operand that is made of runs in memory is read through a table of their addresses.

A convolution's windows then need no im2col copy. Padding points at a run of the fill value.
"""

from graphkiln.backends.cpu.contraction.operands import Operand
from graphkiln.backends.cpu.contraction.panels import Matrix, Span
from graphkiln.ir import DType
from graphkiln.ir.symbolic import Shape, Size, Symbol, of_atom, product, substitute
from graphkiln.tile.program import AddressOf, Apply, Constant, Load, Loop, Program, Statement, Store, Value

_SHORTEST_RUN = 8  # steps


def _is_select(value: Value) -> bool:
    return isinstance(value, Apply) and value.op == "select"


def _is_run(value: Value, within: Symbol, shared: frozenset[Symbol]) -> bool:
    """Whether one condition picks between memory and fill for a whole run. Each must depend on all of `shared`."""
    if not value.free:
        return True
    if _is_select(value):
        condition, *sides = value.operands
        is_steady = within not in condition.free and shared <= condition.free
        return is_steady and all(_is_run(side, within, shared) for side in sides)
    if not isinstance(value, Load) or any(within in needed.free for needed in value.needs):
        return False
    return bool(value.position == substitute(value.position, {within: 0}) + of_atom(within))


def suits_indirection(operand: Operand, program: Program, sizes: tuple[Shape, Shape, Shape], group: int) -> bool:
    """Where a panel's rows share their padding, it is better packed, so that the zeros are skipped."""
    run, (batch, rows, depth) = operand.run, sizes
    if not (run and operand.runs_along_depth and rows and run % group == 0 and run >= _SHORTEST_RUN * group):
        return False
    fastest = next((size for size in reversed(rows) if size != 1), 1)
    extents = product(batch), product(rows) // fastest, fastest, product(depth) // run, run
    item, outer, inner, number, within = map(program.range, extents)
    value = operand.element(item.index, outer.index * fastest + inner.index, number.index * run + within.index)
    return _is_run(value, within.symbol, frozenset([inner.symbol]))


def address_table(
    program: Program, operand: Operand, batch: Size, rows: Span, depth: Span, most: tuple[int, int]
) -> Matrix:
    """`[rows, runs]` addresses. `most` bounds the two spans."""
    assert operand.run
    run, fills = operand.run, list[Statement]()
    stride, position = most[1] // run, program.range(run, tiled=True)

    def address(value: Value) -> Value:
        if not value.free:
            fills.append(store := Store(program.scratch(value.dtype, run), position.index, value))
            return AddressOf(store.buffer, 0)
        if _is_select(value):
            return value.operands[0].select(*map(address, value.operands[1:]))
        assert isinstance(value, Load)
        start = AddressOf(value.buffer, value.position)
        return value.mask.select(start, address(Constant(0, value.dtype))) if value.mask else start

    table = program.scratch(DType.I64, most[0] * stride)
    with program.loop(rows.length, most[0]) as row, program.loop(depth.length // run, stride, tiled=True) as number:
        first = operand.element(batch, rows.first + row, depth.first + number * run)
        program.add(Store(table, row * stride + number, address(first)))
    if fills:
        program.add(Loop(position, fills))
    return Matrix((table, 0), stride)
