"""The size-independent part of a task table, computed once so that binding new sizes is quick."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.backends.cpu.executor.registers import Registers
from graphkiln.backends.cpu.executor.table import ArgumentRows
from graphkiln.backends.cpu.executor.workspace import (
    ARENA_SLOT,
    FIRST_FREE_SLOT,
    SCRATCH_SLOT,
    SHARED_SLOT,
    SLOTS_SLOT,
    STATUS_SLOT,
    ZERO_SLOT,
)
from graphkiln.backends.cpu.gemm_blocks import BLOCK_SIZES
from graphkiln.ir.ops.chunks import in_chunk, in_first_chunk
from graphkiln.ir.symbolic import Size
from graphkiln.memory.buffers import Location
from graphkiln.runtime.plan import FIRST_CHECK_CODE, KernelStep, Plan


class _Row(NamedTuple):
    slot: int
    offset: Size = 0
    buffer: int = -1  # of the arena, whose offset is added


def launched_together(plan: Plan) -> dict[int, list[KernelStep]]:
    """The kernels by the number of the first step of each launch. A tile group is one launch."""
    groups: dict[int, list[KernelStep]] = {}
    latest: list[KernelStep] = []
    for number, step in enumerate(plan.steps):
        if isinstance(step, KernelStep):
            if step.tiles is None or not latest or latest[0].phase != step.phase:
                latest = groups[number] = []
            latest.append(step)
    return groups


class Template:
    """The kernel arguments of all steps, as rows with symbolic offsets.

    `spans` gives each step's rows: its locations, and for a kernel its sizes, scratch and status too. A GEMM whose
    blocks each call chooses has the shared scratch after its locations, and `BLOCK_SIZES` after its sizes.
    """

    def __init__(self, plan: Plan, functions: Sequence[int], literals: Sequence[int]) -> None:
        """It takes the address of each of the plan's codes and literals."""
        self.plan, self.functions, self._literals, self.registers = plan, functions, literals, Registers(plan)
        self.loops = plan.chunk_loops()
        self.phases: dict[int, dict[int, list[KernelStep]]] = {}  # the launches, by the phase's first step
        for number, steps in launched_together(plan).items():
            if not number or plan.steps[number - 1].phase != steps[0].phase:
                phase = self.phases[number] = {}
            phase[number] = steps
        rows: list[_Row] = []
        self.spans: list[range] = []
        for step in plan.steps:
            start = len(rows)
            rows += map(self._row, step.locations)
            if isinstance(step, KernelStep):
                has_blocks = bool(plan.codes[step.code].blocking)
                rows += [_Row(SHARED_SLOT)] * has_blocks
                rows += (_Row(ZERO_SLOT, size) for size in (*step.sizes, *[0] * len(BLOCK_SIZES) * has_blocks))
                rows += _Row(SCRATCH_SLOT), _Row(STATUS_SLOT)
            self.spans.append(range(start, len(rows)))
        symbolic: dict[Size, int] = {0: 0}
        self._fixed = np.array([(x.slot, x.offset if isinstance(x.offset, int) else 0, 0) for x in rows], np.int64)
        numbers = [0 if isinstance(x.offset, int) else symbolic.setdefault(x.offset, len(symbolic)) for x in rows]
        self._sizes, self._size_numbers = list(symbolic), np.array(numbers, np.int64)
        self._first_sizes = list(map(in_first_chunk, symbolic))
        self._buffers = np.array([row.buffer for row in rows], np.int64)

    def arguments(self, offsets: Sequence[int], size: Callable[[Size], int]) -> ArgumentRows:
        """A value that stays inside a tile group is still to be given its place in scratch."""
        rows = self._fixed.reshape(-1, 3).copy()
        rows[:, 1] += np.array(list(map(size, self._first_sizes)), np.int64)[self._size_numbers]
        rows[:, 1] += np.array([*offsets, 0], np.int64)[self._buffers]
        return rows

    def chunk_shifts(self, rows: range, size: Callable[[Size], int], chunk: int) -> list[int]:
        """What a later chunk adds to these arguments of the first."""
        numbers, later = self._size_numbers[rows.start : rows.stop].tolist(), in_chunk(size, chunk)
        shifts = {number: later(self._sizes[number]) - size(self._first_sizes[number]) for number in set(numbers)}
        return list(map(shifts.__getitem__, numbers))

    def _row(self, location: Location) -> _Row:
        space, number, offset = location
        match space:
            case "arena":
                return _Row(ARENA_SLOT, offset, number)
            case "caller":
                return _Row(FIRST_FREE_SLOT + number, offset)
            case "pointer":
                return _Row(self.registers.first + number, offset)
            case "register":
                return _Row(SLOTS_SLOT, 8 * (self.registers.first + number))
            case "tile":
                return _Row(SCRATCH_SLOT)
            case "check":
                return _Row(ZERO_SLOT, FIRST_CHECK_CODE - number)
            case "literal":
                return _Row(ZERO_SLOT, self._literals[number] + offset)
        return _Row(ZERO_SLOT, offset)
