"""Lowers elementwise and reduction kernels. The iteration space is split into rows, and each row is vectorised."""

from graphkiln.ir import Graph
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, row_length
from graphkiln.ir.symbolic import Size, ceil_divide, divides, hint_of, minimum
from graphkiln.tile.elements import Elements, loop_extent
from graphkiln.tile.program import (
    Loop,
    Program,
    Range,
    Reduction,
    Statement,
    Store,
    Value,
    bounded,
    divisors_of,
    values_below,
    values_used,
)

_PIECE = 512  # of a long row, in a kernel where rows need not stay whole
_SHORTEST_ROW = 10  # Shorter rows fill so few lanes that gathering across them is quicker.
_CHEAPER_THAN_SCRATCH = 4
_GROUP_ELEMENTS = 2048  # The rows of a group stay in L1 from pass to pass.
_MOST_ROWS_TOGETHER = 16


def rows_program(body: Graph) -> Program:
    reductions = [node for node in body.nodes if row_length(node) is not None]
    partials = [node for node in body.outputs if node.op is BLOCK_REDUCE]
    program = Program()
    elements = Elements(body, program)
    if not reductions and not partials:
        _add_map(elements)
        return program
    first = (reductions or partials)[0]
    (operand,) = first.inputs
    rows = first.numel if reductions else operand.shape[0]
    width = row_length(first) if reductions else operand.shape[1]
    assert width is not None
    if not partials and (together := min(_GROUP_ELEMENTS // max(hint_of(width), 1), _MOST_ROWS_TOGETHER)) > 1:
        first_row, offsets = program.grid(rows), program.take_together(together)
        _add_row_group(elements, bounded(first_row + offsets.index, rows), rows, width, offsets)
        return program
    block = partials[0].attrs["block"] if partials else 1
    start = program.grid(ceil_divide(rows, block)) * block
    with program.loop(minimum(block, rows - start) if partials else 1, block) as offset:
        loops, after = _row_passes(elements, bounded(start + offset, rows), rows, width)
        for statement in (*loops, *after):
            program.add(statement)
    return program


def _natural_width(body: Graph, extent: Size) -> Size:
    """The longest run of positions along which no view divides its index."""
    trial = Elements(body, Program())
    position = trial.program.range(extent)
    values = values_below(values_used(trial.write(number, position.index) for number in range(len(body.outputs))))
    divisors = divisors_of(position.symbol, (used for value in values for used in value.positions))
    widths = (divisor for divisor in divisors if divides(divisor, extent) and hint_of(divisor) >= _SHORTEST_ROW)
    return min(widths, key=hint_of, default=extent)


def _add_map(elements: Elements) -> None:
    program, extent = elements.program, loop_extent(elements.body.outputs[0])
    width = _natural_width(elements.body, extent)
    rows = 1 if width == extent else extent // width
    if hint_of(width) > 2 * _PIECE or (rows == 1 and not isinstance(width, int)):
        pieces = ceil_divide(width, _PIECE)
        unit = program.grid(rows * pieces)
        row, piece = (0, unit) if rows == 1 else (unit // pieces, unit % pieces)
        start, count, limit = piece * _PIECE, minimum(_PIECE, width - piece * _PIECE), _PIECE
    else:
        row, start, count, limit = program.grid(rows), 0, width, None
    with program.loop(count, limit, tiled=count != 1) as column:
        for number in range(len(elements.body.outputs)):
            program.add(elements.write(number, row * width + bounded(start + column, width)))


def _add_row_group(elements: Elements, row: Size, rows: Size, width: Size, offsets: Range) -> None:
    """Loop fission: each pass covers a few rows, so that no row waits for its own reduction to end."""
    program = elements.program
    loops, after = _row_passes(elements, row, rows, width, offsets)
    for loop in loops:
        totals = [
            Store(program.scratch(total.dtype, program.together), offsets.index, total, reloaded=True)
            for total in loop.reductions
        ]
        program.add(Loop(offsets, [loop, *totals]))
    if after:
        program.add(Loop(offsets, after))


def _row_passes(
    elements: Elements, row: Size, rows: Size, width: Size, offsets: Range | None = None
) -> tuple[list[Loop], list[Statement]]:
    """Stitching: reductions and their users share a kernel. The row's own results follow the passes."""
    program = elements.program
    columns = program.range(width, tiled=True)
    elements.enter_row(row, columns)
    along, after = [], []
    for number, output in enumerate(elements.body.outputs):
        if loop_extent(output) == rows:
            after.append(elements.write(number, row))
        else:
            along.append(elements.write(number, row * width + columns.index, row, columns.index))
    loops = passes_along(columns, along, after)
    _keep_costly_values(program, loops, columns, offsets.index if offsets else 0)
    return loops, after


def passes_along(columns: Range, along: list[Statement], after: list[Statement]) -> list[Loop]:
    """One pass for each round of reductions that depend on the round before. `after` holds the rows' own results."""
    everything = values_below(values_used(along + after))
    reductions = [value for value in everything if isinstance(value, Reduction) and value.over == columns]
    rounds: dict[Value, int] = {}

    def round_of(value: Value) -> int:
        if value not in rounds:
            rounds[value] = max(map(round_of, value.needs), default=0) + (value in reductions)
        return rounds[value]

    passes: dict[int, Loop] = {}
    for statement in along:
        passes.setdefault(round_of(*values_used([statement])), Loop(columns)).body.append(statement)
    for reduction in reductions:
        passes.setdefault(round_of(reduction) - 1, Loop(columns)).reductions.append(reduction)
    return [passes[number] for number in sorted(passes)]


def _keep_costly_values(program: Program, loops: list[Loop], columns: Range, offset: Size) -> None:
    """What a later pass needs again is read back from an output or from scratch, unless it is cheap to redo."""
    first_computed: dict[Value, Loop] = {}
    kept: set[Value] = set()

    def along_row(roots: list[Value], known: set[Value] | dict[Value, Loop]) -> list[Value]:
        found = values_below(roots, lambda value: value in known or columns.symbol not in value.free)
        return [value for value in found if columns.symbol in value.free]

    for loop in loops:
        roots = values_used([loop, *loop.body])
        for value in along_row(roots, first_computed):
            home = first_computed.setdefault(value, loop)
            if home is loop or value in kept:
                continue
            stores = [statement for statement in home.body if isinstance(statement, Store) and statement.value is value]
            if not stores and sum(needed.cost for needed in along_row([value], kept)) > _CHEAPER_THAN_SCRATCH:
                kept_rows = program.scratch(value.dtype, program.together * columns.stop)
                stores = [Store(kept_rows, offset * columns.stop + columns.index, value)]
                home.body += stores
            if stores:
                stores[0].reloaded = True
                kept.add(value)
