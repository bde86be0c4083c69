"""The schedules that each kind of kernel may take on a card, the default first. The autotuner times them all."""

import itertools
from collections.abc import Iterator

from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule, main_node
from graphkiln.backends.gpu.codegen.memory_bound import Rows, fits_in_registers, is_plain_map, warps_for
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.ir import Graph, Kind, Node, Tensor
from graphkiln.ir.ops.reductions import ALL_ROWS, CONTRACT, SCAN
from graphkiln.ir.ops.target_ops import ATTEND, ATTEND_KEY_GRADIENT, ATTEND_QUERY_GRADIENT, LIBRARY
from graphkiln.ir.symbolic import hint_of

_BLOCKS_PER_MULTIPROCESSOR = 4
_EXACT_ROWS = 256  # Float32 holds a sum of this many like squares of bfloat16 numbers exactly.

_LARGE_TILES = (
    Schedule(128, 128, 4, 3, 64, resident=2),
    Schedule(128, 128, 8, 3, 64, resident=2),
    Schedule(128, 256, 8, 3, 64, resident=1),
)
_TILES = (
    Schedule(64, 128, 4, 4, 64),
    Schedule(128, 64, 4, 4, 64),
    Schedule(64, 64, 4, 4, 64),
    Schedule(64, 32, 4, 4, 64),
    Schedule(32, 64, 4, 4, 64),
    Schedule(64, 16, 4, 4, 64),
    Schedule(32, 32, 4, 4, 64),
    Schedule(16, 64, 4, 4, 64),
    Schedule(16, 32, 4, 4, 64),
    Schedule(16, 16, 2, 4, 64),
)


def epilogue_bytes(product: Product) -> int:
    """What the epilogue reads and writes for each element of the product."""
    streams = (node for node in (*product.body.parameters, *product.body.outputs) if isinstance(node.type, Tensor))
    extent, outputs = product.node.numel, product.body.outputs
    return sum(x.dtype.itemsize for x in streams if x.numel == extent and (x in outputs or x not in product.sources))


def epilogue_cost(product: Product) -> float:
    """Instructions for each element of the product."""
    maps = (node for node in product.body.nodes if node.op.kind is Kind.MAP and isinstance(node.type, Tensor))
    return sum(node.op.cost for node in maps if node not in product.sources and node.numel == product.node.numel)


def tile_count(product: Product, schedule: Schedule) -> int:
    batch, height, width = map(hint_of, (product.batch, product.height, product.width))
    return batch * -(-height // schedule.rows) * -(-width // schedule.columns)


def _fitted(product: Product, tile: Schedule, gpu: Gpu) -> Schedule:
    depth = power_of_two(hint_of(product.depth), 16, tile.depth * 2 // product.dtype.itemsize)
    stage_bytes = (tile.rows + tile.columns) * depth * product.dtype.itemsize
    room = gpu.shared_bytes // (tile.resident or 2)
    stages = max(min(tile.stages, room // stage_bytes, -(-hint_of(product.depth) // depth) + 1), 2)
    is_light = epilogue_bytes(product) <= 4 and epilogue_cost(product) <= 8
    slices = max((64 if is_light else 32) * 32 * tile.warps // max(tile.resident * tile.warps // 8, 1) // tile.rows, 16)
    return tile._replace(depth=depth, stages=stages, epilogue_columns=min(slices, tile.columns))


def _for_product(product: Product, gpu: Gpu) -> Iterator[Schedule]:
    height, width = (power_of_two(hint_of(size), 16) for size in (product.height, product.width))
    tiles = [tile for tile in (*_LARGE_TILES, *_TILES) if tile.rows <= height and tile.columns <= width]
    if not (product.dtype.is_half or gpu.allows_tf32):  # Operands in parts take more registers.
        tiles = [tile._replace(resident=0) for tile in tiles if tile.rows * tile.columns <= 2048 * min(tile.warps, 8)]
        tiles = [tile for tile in tiles if tile.columns <= 128]
    filling = [tile for tile in tiles if tile_count(product, tile) >= 0.7 * gpu.multiprocessors]
    scarce = [tile for tile in reversed(tiles) if tile not in filling]
    has_tma = gpu.has_tma and any(map(product.matrix, range(2)))
    for tile in [*filling[:6], *scarce[:4], tiles[-1]]:
        yield (schedule := _fitted(product, tile, gpu))
        if tile.resident and has_tma:
            yield schedule._replace(uses_tma=True)
            yield schedule._replace(uses_tma=True, is_persistent=True)
        elif tile.rows * tile.columns <= 4096:
            yield _fitted(product, tile._replace(depth=2 * tile.depth), gpu)


def _for_attention(node: Node, gpu: Gpu) -> Iterator[Schedule]:
    query, key, value = node.inputs[:3]
    owner, other = (key, query) if node.op is ATTEND_KEY_GRADIENT else (query, key)
    row_bytes = power_of_two(max(hint_of(x.shape[3]) for x in (query, value)), 16) * node.attrs["dtype"].itemsize
    # The keys' gradient carries two accumulators, and float32 operands are held in three parts.
    pressure = row_bytes * {ATTEND: 1, ATTEND_QUERY_GRADIENT: 2}.get(node.op, 4)
    default = Schedule(64 if pressure <= 1024 else 32, 64 if pressure <= 128 else 32 if pressure <= 512 else 16, 4, 2)
    others = itertools.product([(64, 4), (128, 8), (128, 4)], (64, 32, 128), (3, 2))
    larger = [Schedule(rows, columns, warps, stages) for (rows, warps), columns, stages in others]
    larger = [x for x in larger if node.attrs["dtype"].is_half and x.rows * x.columns <= 2048 * x.warps]
    for schedule in default, *larger, Schedule(32, 32, 4, 2), Schedule(32, 16, 4, 2), Schedule(16, 16, 4, 1):
        rows = power_of_two(hint_of(owner.shape[2]), 16, schedule.rows)
        columns = power_of_two(hint_of(other.shape[2]), 16, schedule.columns)
        is_least = (rows, columns) == (16, 16)
        if is_least or 2 * row_bytes * (rows + schedule.stages * columns) <= gpu.shared_bytes:
            yield schedule._replace(rows=rows, columns=columns)


def rows_per_block(rows: int, width: int, gpu: Gpu, resident: int = _BLOCKS_PER_MULTIPROCESSOR) -> int:
    """How many rows one block takes, in a kernel that sums columns."""
    return power_of_two(rows // (resident * gpu.multiprocessors), max(2048 // power_of_two(width), 2))


def _for_rows(rows: Rows, gpu: Gpu) -> Iterator[Schedule]:
    count, width, sums = hint_of(rows.height), hint_of(rows.width), list(rows.column_sums.values())
    if rows.is_stitched and not fits_in_registers(rows.width, bool(sums)):
        for piece, warps in (4096, 16), (8192, 16), (8192, 32), (16384, 32), (2048, 8), (4096, 8):
            across = power_of_two(width, 1, piece)
            down = power_of_two(count // (2 * gpu.multiprocessors), 1, max(1024 // across, 1))
            yield Schedule(down, across, min(warps, power_of_two(down * across // 256)))
        return
    across = power_of_two(width) if rows.is_stitched else power_of_two(width, 1, 128)
    for elements, thinning in (1024 if rows.is_stitched else 2048, 1), (1024, 2), (2048, 2), (4096, 1), (4096, 2):
        down = max(elements // across, 1)
        if not sums:
            down = power_of_two(count // (2 * gpu.multiprocessors), max(64 // across, 1), down)
            yield Schedule(down, across, max(warps_for(down * across) // thinning, 1))
            continue
        for resident in _BLOCKS_PER_MULTIPROCESSOR, 2 * _BLOCKS_PER_MULTIPROCESSOR:
            if (block := sums[0].attrs["block"]) == ALL_ROWS:
                block = rows_per_block(count * max(width // across, 1), across, gpu, resident)
            if any(total.dtype is not total.inputs[0].dtype for total in sums):
                block = min(block, _EXACT_ROWS)
            down = min(block, down)
            yield Schedule(down, across, max(warps_for(down * across) // thinning, 1), block=block)


def schedules_for(body: Graph, gpu: Gpu) -> list[Schedule]:
    """There are none for a library call, a map or a scan, whose tiles follow from their sizes."""
    if main := main_node(body):
        if main.op is LIBRARY:
            return []
        found = _for_product(Product(body), gpu) if main.op is CONTRACT else _for_attention(main, gpu)
    elif body.outputs[0].op is SCAN or is_plain_map(body):
        return []
    else:
        found = _for_rows(Rows.of(body), gpu)
    return list(dict.fromkeys(found))
