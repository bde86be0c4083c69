"""Kernels that are bound by memory: maps, reductions along rows and columns, and scans."""

from typing import NamedTuple

from graphkiln.backends.gpu.codegen import arithmetic
from graphkiln.backends.gpu.codegen.emitter import Accumulate, Emitter, Tile
from graphkiln.backends.gpu.codegen.kernel import MAP_WARPS, Body, Schedule, lower
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE, SEGMENT_REDUCE, identity_of, row_length
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import (
    Size,
    at_most,
    ceil_divide,
    divides,
    evaluate,
    hint_of,
    minimum,
    product,
    symbols_of,
)
from graphkiln.tile.elements import Elements, loop_extent
from graphkiln.tile.program import (
    Index,
    Indirect,
    Load,
    Loop,
    Program,
    Range,
    Reduction,
    Statement,
    Store,
    Value,
    bounded,
    divisors_of,
    free_indices,
    values_below,
    values_used,
)
from graphkiln.tile.rows import passes_along

_THREADS = 32 * MAP_WARPS
_LONGEST_HELD_ROW = 8192  # A row up to this long stays in registers between its passes.


def is_plain_map(body: Graph) -> bool:
    """Such kernels have the same block size, whatever they compute."""
    return not any(
        node.op.kind in (Kind.CONTRACT, Kind.SCAN) or node.op is BLOCK_REDUCE or row_length(node) is not None
        for node in body.nodes
    )


def tiled_span(program: Program, number: Size, size: int, total: Size) -> tuple[Range, Size]:
    """Piece `number` of an axis: a range over it, and the index along the whole axis."""
    start = program.named(number, ceil_divide(total, size)) * size
    over = program.range(size if divides(size, total) else minimum(total - start, size), size, tiled=True)
    return over, bounded(start + over.index, total)


def column_sum(elements: Elements, number: int, rows: Range, row: Size, block: Size, column: Size) -> Store:
    """One tile's or block's share of a `block_reduce`."""
    node = elements.body.outputs[number]
    term = elements.flat(node.inputs[0], row * node.shape[1] + column)
    total, buffer = Reduction(node.attrs["combiner"], term, rows, after=column), elements.output_buffer(number)
    if node.attrs["block"] == ALL_ROWS:
        return Accumulate(buffer, column, total.cast(node.dtype))
    return Store(buffer, flatten((block, column), node.shape), total)


def _values_of_map(body: Graph, extent: Size) -> tuple[Range, list[Value]]:
    trial = Elements(body, Program())
    position = trial.program.range(extent)
    return position, values_below(values_used(trial.write(n, position.index) for n in range(len(body.outputs))))


def _turning_width(position: Range, values: list[Value]) -> Size | None:
    """If the largest input is read across its rows: how far apart the outputs are that its neighbours go to."""
    loads = [value for value in values if isinstance(value, Load) and value.free == {position.symbol}]
    for load in sorted(loads, key=lambda load: -hint_of(load.buffer.length)):
        symbols = symbols_of(load.position)
        if hint_of(load.buffer.length) * 2 < hint_of(position.stop) or any(isinstance(x, Indirect) for x in symbols):
            continue

        def step(distance: int, load: Load = load) -> int:
            sizes = {symbol.name: symbol.hint for symbol in symbols_of(load.position)}
            near, far = (evaluate(load.position, sizes | {position.symbol.name: at}) for at in (0, distance))
            return abs(int(far - near))

        widths = [width for width in divisors_of(position.symbol, [load.position]) if divides(width, position.stop)]
        if step(1) > 2 and (width := next((n for n in widths if 0 < step(hint_of(n)) <= 16), None)) is not None:
            return width
    return None


def _typical_trips(reduction: Reduction, body: Graph) -> int:
    assert reduction.over.symbol.limit is not None
    trips = hint_of(reduction.over.symbol.limit)
    segments = [node.shape[0] for node in body.nodes if node.op is SEGMENT_REDUCE]
    return trips // max(hint_of(segments[0]), 1) if free_indices(reduction.over.stop) else trips


def map_kernel(body: Graph, gpu: Gpu) -> Body:
    program, extent = Program(), loop_extent(body.outputs[0])
    elements, (trial, values) = Elements(body, program), _values_of_map(body, extent)
    trips = max((_typical_trips(value, body) for value in values if isinstance(value, Reduction)), default=0)
    streams = sum(isinstance(value, Load) and bool(value.free) for value in values)
    is_narrow = any(isinstance(value, Load) and value.free and value.dtype.itemsize < 4 for value in values)
    most = _THREADS * (8 if (streams <= 2 or is_narrow) and streams <= 6 and not trips else 4 if streams <= 16 else 2)
    size = power_of_two(hint_of(extent) // (2 * gpu.multiprocessors), _THREADS, most)

    def writes(position: Size) -> list[Statement]:
        return [elements.write(number, position) for number in range(len(body.outputs))]

    if not trips and streams <= 2 and (width := _turning_width(trial, values)) is not None:
        across = power_of_two(hint_of(width), 1, 32)
        down = max(size, 512) // across
        counts = ceil_divide(extent // width, down), ceil_divide(width, across)
        row_piece, column_piece = unflatten(program.grid(product(counts)), counts)
        rows, row = tiled_span(program, row_piece, down, extent // width)
        columns, column = tiled_span(program, column_piece, across, width)
        program.add(Loop(rows, [Loop(columns, writes(row * width + column))]))
        return lower(program, {rows.symbol: Tile(0, down), columns.symbol: Tile(1, across)}, Schedule(down, across))
    spare_rows = 1
    if trips >= 16 and hint_of(extent) < 512 * gpu.multiprocessors:
        # Too few results to fill the GPU, so each reduction is spread over threads too.
        spare_rows = power_of_two(trips, 16, 64)
        size = power_of_two(hint_of(extent) // gpu.multiprocessors, 16, 1024 // spare_rows)
    size = min(size, power_of_two(extent)) if isinstance(extent, int) else size
    over, position = tiled_span(program, program.grid(ceil_divide(extent, size)), size, extent)
    program.add(Loop(over, writes(position)))
    return lower(program, {over.symbol: Tile(1, size)}, Schedule(spare_rows, size), spare_rows)


def fits_in_registers(width: Size, beside_column_sums: bool) -> bool:
    return isinstance(width, int) and width <= _LONGEST_HELD_ROW // (2 if beside_column_sums else 1)


def warps_for(elements: int) -> int:
    return power_of_two(elements // 256, 1, 16)


class Rows(NamedTuple):
    """The matrix that a kernel of row reductions and column sums walks."""

    height: Size
    width: Size
    is_stitched: bool  # It reduces along rows, and so keeps them whole.
    column_sums: dict[int, Node]  # by the output's number

    @staticmethod
    def of(body: Graph) -> "Rows":
        sums = {number: node for number, node in enumerate(body.outputs) if node.op is BLOCK_REDUCE}
        for node in body.nodes:
            if (width := row_length(node)) is not None:
                return Rows(node.numel, width, True, sums)
        count, width = next(iter(sums.values())).inputs[0].shape
        return Rows(count, width, False, sums)


def rows_kernel(body: Graph, schedule: Schedule) -> Body:
    """Reductions along rows and over blocks of rows, with the maps around them."""
    (count, width, stitch, partials), program = Rows.of(body), Program()
    elements, height = Elements(body, program), schedule.block or schedule.rows
    counts = ceil_divide(count, height), 1 if stitch else ceil_divide(width, schedule.columns)
    block, piece = unflatten(program.grid(product(counts)), counts)
    rows, row = tiled_span(program, block, height, count)
    columns = program.range(width, tiled=True)
    columns, column = (columns, columns.index) if stitch else tiled_span(program, piece, schedule.columns, width)
    elements.enter_row(row, columns)
    sums: list[Statement] = [column_sum(elements, number, rows, row, block, column) for number in partials]
    maps = {number: node for number, node in enumerate(body.outputs) if number not in partials}
    after = {number: elements.write(number, row) for number, x in maps.items() if stitch and loop_extent(x) == count}
    along = [elements.write(number, row * width + column) for number in maps if number not in after]
    if not stitch or at_most(width, schedule.columns):
        totals = values_below(values_used(sums), lambda value: isinstance(value, Reduction))
        carried = [value for value in totals if isinstance(value, Reduction)]
        program.add(Loop(columns, [Loop(rows, [*along, *after.values()], carried), *sums]))
    else:
        assert not sums, "fusion sums no columns beside long rows"
        program.add(Loop(rows, [*passes_along(columns, along, [*after.values()]), *after.values()]))
    tiles = {rows.symbol: Tile(0, schedule.rows), columns.symbol: Tile(1, schedule.columns)}
    return lower(program, tiles, schedule)


def scan_kernel(body: Graph, gpu: Gpu) -> Body:
    (node,), program = body.outputs, Program()
    elements, axis, combiner, dtype = Elements(body, program), node.attrs["axis"], node.attrs["combiner"], node.dtype
    length, inner = node.shape[axis], product(node.shape[axis + 1 :])
    count = product(node.shape[:axis]) * inner
    across = power_of_two(hint_of(length), 2, 1024 if inner == 1 else 32)
    down = power_of_two(hint_of(count) // gpu.multiprocessors, 1 if inner == 1 else 16, max(1024 // across, 1))
    lines, line = tiled_span(program, program.grid(ceil_divide(count, down)), down, count)
    steps = program.range(length, tiled=True)
    position = (line // inner * length + steps.index) * inner + line % inner
    element = elements.flat(node.inputs[0], position)
    emitter = Emitter({lines.symbol: Tile(0, down), steps.symbol: Tile(1, across)})
    emitter.bind_scalar(program.unit, "unit")
    emitter.bind_tile(lines, Tile(0, down))
    identity = identity_of(combiner, dtype)
    carry = emitter.variable(arithmetic.constant(identity, dtype, (down, 1)))
    with emitter.counted("0", emitter.index(length), across) as start:
        emitter.bind_tile(steps, Tile(1, across), start)
        terms = emitter.spread(element, (down, across), [steps.symbol], identity)
        partial, total = (emitter.let(emitter.folded(how, combiner, terms, dtype, 1)) for how in ("scan", "reduce"))
        result = emitter.let(arithmetic.apply(combiner, [carry, partial], dtype))
        stored_at = Index(position).positions[0]
        emitter.store(elements.output_buffer(0), stored_at, result, frozenset([lines.symbol, steps.symbol]))
        emitter.line(f"{carry} = {arithmetic.apply(combiner, [carry, total], dtype)}")
    return Body(emitter.lines, program.units, Schedule(down, across, warps_for(down * across)))
