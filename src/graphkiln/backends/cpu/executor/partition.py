"""The cost model's decisions for one call: how each launch is cut for the threads, and what scratch memory it takes."""

import math
from collections.abc import Sequence
from functools import cache
from operator import itemgetter
from typing import NamedTuple, Self

from graphkiln.backends.cpu.executor.template import launched_together
from graphkiln.backends.cpu.gemm_blocks import (
    BARRIER_CYCLES,
    HEIGHT,
    WIDTH,
    Gemm,
    choose_blocks,
    even_blocks,
    rounds,
    transfer_cycles,
)
from graphkiln.ir.ops.chunks import in_chunk
from graphkiln.ir.symbolic import evaluate
from graphkiln.memory.buffers import Location
from graphkiln.memory.problem import round_up
from graphkiln.runtime.plan import Code, Evaluator, KernelStep, Plan

_CHUNK_CYCLES = 1500  # Less work than this does not repay handing it to another thread.
_CYCLES_PER_THREAD = 100  # Each thread of a launch delays the barrier after it.
_CHUNKS_PER_THREAD = 8
_SHARED_SLOWDOWN = 1.3  # of a tile group's kernels, when its values pass between cores
_PARTIAL_ITEMSIZE = 8  # at most


class Grid(NamedTuple):
    """One kernel's units, at a call's sizes."""

    units: int
    cycles: int
    scratch_bytes: int
    span: float  # the cycles of the slowest thread, if the kernel is launched on its own
    blocks: tuple[int, ...] = ()  # the `BLOCK_SIZES` of a GEMM that takes them
    passes: int = 0  # over the depth, if they are units of their own
    adding_cycles: int = 0  # of the stage that adds those up
    part_units: int = 0  # in one part of a tile


class Group(NamedTuple):
    """A tile group's launch. Without `parts`, the threads share each kernel in turn."""

    grids: list[Grid]
    parts: int  # of each tile, cut between its rows
    span: float
    tiles: int
    slices: dict[Location, int]  # the bytes of one tile's part of each value that stays inside
    is_private: bool  # Each thread's scratch holds one slice. Otherwise the shared scratch holds the whole values.


def chunk_count(tiles: int, cycles: int, threads: int) -> int:
    """A launch of fewer chunks than threads leaves the others idle, so this is also its thread count."""
    if threads == 1:
        return 1
    useful = math.isqrt(cycles // _CYCLES_PER_THREAD)
    chunks = min(tiles, cycles // _CHUNK_CYCLES, threads * _CHUNKS_PER_THREAD if useful >= threads else useful)
    return chunks - chunks % threads if threads < chunks < tiles else chunks or 1


def _span(tiles: int, cycles: int, threads: int) -> float:
    """For tiles of equal cost."""
    chunks = chunk_count(tiles, cycles, threads)
    return cycles * max(-(-chunks // threads) / chunks, -(-tiles // threads) / (tiles or 1))


class Partition:
    """Its two sizes of scratch cover the launches that it has been asked about."""

    def __init__(self, plan: Plan, size: Evaluator, threads: int) -> None:
        self.plan, self.size, self.threads = plan, size, threads
        self.scratch_bytes = 0  # for each thread
        self.shared_bytes = 0
        self._grids: dict[object, Grid] = {}
        self._groups: dict[object, tuple[list[Grid], int, float]] = {}
        self._in_chunk = cache(lambda chunk: cache(in_chunk(size, chunk)))

    @property
    def total_bytes(self) -> int:
        return self.threads * self.scratch_bytes + self.shared_bytes

    def spans(self) -> list[list[float]]:
        """For each of the plan's launches, the slowest thread's cycles in each trip of its chunk loop."""
        trips = {number: self.size(count) for count, steps in self.plan.chunk_loops().values() for number in steps}
        return [
            [
                (self.kernel(steps[0], chunk) if steps[0].tiles is None else self.group(steps, chunk)).span
                for chunk in range(trips.get(first, 1))
            ]
            for first, steps in launched_together(self.plan).items()
        ]

    def cover_plan(self) -> Self:
        self.spans()
        return self

    def kernel(self, step: KernelStep, chunk: int) -> Grid:
        if not (grid := self._grids.get(key := (step.code, step.sizes, chunk))):
            grid = self._grids[key] = (instance := self._instance(step, chunk)).grid(self.threads)
            self.scratch_bytes = max(self.scratch_bytes, grid.scratch_bytes)
            if (gemm := instance.gemm) and grid.passes:
                self.shared_bytes = max(self.shared_bytes, grid.passes * gemm.rows * gemm.columns * _PARTIAL_ITEMSIZE)
        return grid

    def group(self, steps: Sequence[KernelStep], chunk: int) -> Group:
        assert steps[0].tiles is not None
        tiles, slices = max(self.size(steps[0].tiles), 0), self.plan.slices(steps, self._in_chunk(chunk))
        if (key := (tiles, chunk, steps[0].splits_rows, *((x.code, x.sizes) for x in steps))) not in self._groups:
            instances = [self._instance(step, chunk) for step in steps]
            self._groups[key] = _cut_group(instances, tiles, steps[0].splits_rows, self.threads)
        group = Group(*self._groups[key], tiles, slices, is_private=tiles >= self.threads)
        own = max(grid.scratch_bytes for grid in group.grids)
        if group.is_private:
            own += sum(map(round_up, slices.values()))
        else:
            self.shared_bytes = max(self.shared_bytes, sum(round_up(nbytes * tiles) for nbytes in slices.values()))
        self.scratch_bytes = max(self.scratch_bytes, own)
        return group

    def _instance(self, step: KernelStep, chunk: int) -> "_Instance":
        code = self.plan.codes[step.code]
        return _Instance(code, dict(zip(code.symbols, map(self._in_chunk(chunk), step.sizes), strict=True)))


class _Instance:
    """A kernel at a call's sizes."""

    def __init__(self, code: Code, sizes: dict[str, int]) -> None:
        self.code, self._sizes, self._cycles = code, sizes, max(evaluate(code.cycles, sizes), 0)
        self.gemm = Gemm._make(code.blocking).at(sizes) if code.blocking else None

    def grid(self, threads: int, height: int = 0) -> Grid:
        code, sizes, cycles, gemm = self.code, self._sizes, self._cycles, self.gemm
        if blocks := gemm and choose_blocks(gemm, threads, height):
            sides = blocks.rows // gemm.row_multiple, blocks.columns // gemm.column_multiple
            sizes[HEIGHT.name], sizes[WIDTH.name] = sides
        units, scratch = max(evaluate(code.units, sizes), 0), max(evaluate(code.scratch_bytes, sizes), 0)
        if not (gemm and blocks):
            return Grid(units, cycles, scratch, _span(units, cycles, threads))
        epilogue = max(cycles - gemm.arithmetic_cycles, 0) * -(-units // threads) / (units or 1)
        grid = Grid(units, cycles, scratch, blocks.cycles + epilogue, (*sides, threads))
        if blocks.splits_depth and units:
            adding = int(transfer_cycles(4 * gemm.passes * gemm.rows * gemm.columns))
            return grid._replace(cycles=cycles + adding, passes=gemm.passes, adding_cycles=adding)
        return grid


def _cut_group(
    kernels: Sequence[_Instance], tiles: int, splits_rows: bool, threads: int
) -> tuple[list[Grid], int, float]:
    """Chooses among whole tiles, parts of their rows, and sharing each kernel."""
    gemms = [kernel.gemm for kernel in kernels]

    def grids(threads: int, height: int = 0) -> list[Grid]:
        return [kernel.grid(threads, height) for kernel in kernels]

    whole, products = grids(1), list(filter(None, gemms))
    alone = sum(grid.span for grid in whole)
    best = whole, 1, alone * -(-tiles // threads) / (tiles or 1)
    if tiles % threads == 0 or not all(grid.units for grid in whole):
        return best
    if tiles < threads:
        shared = grids(threads)
        span = sum(grid.span for grid in shared) * _SHARED_SLOWDOWN + (len(kernels) - 1) * BARRIER_CYCLES
        best = min(best, (shared, 0, span), key=itemgetter(2))
    if not splits_rows or any("contract" in kernel.code.ops and not kernel.gemm for kernel in kernels):
        return best
    rows, tallest = products[0].rows, min(gemm.tallest for gemm in products)
    multiple = math.lcm(*(gemm.row_multiple for gemm in products))
    # Each part packs the keys and the values again.
    repeated = sum(gemm.unit_cycles(0, gemm.columns) for gemm in products)

    def span_of(height: int) -> float:
        part_cycles = max(alone / tiles - repeated, 0) * height / rows + repeated
        return float(part_cycles * rounds(tiles * -(-rows // height), tiles * rows / height, threads))

    height = min(even_blocks(rows, tallest, multiple, threads), key=span_of)
    if height >= rows or height > tallest or (span := span_of(height)) >= best[2]:
        return best
    parts = -(-rows // height)
    cut = [
        grid._replace(part_units=grid.units // tiles // parts if gemm else grid.units // tiles // rows * height)
        for grid, gemm in zip(grids(1, height), gemms, strict=True)
    ]
    return cut, parts, span
