"""Packs a contraction's operands into the panels that its microkernel reads. Any producer is computed on the way."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphkiln.backends.cpu.contraction.blocking import Blocking, Problem
from graphkiln.backends.cpu.contraction.operands import Operand, Place
from graphkiln.backends.cpu.contraction.transpose import Transpose
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir import DType
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, divides, maximum, minimum
from graphkiln.tile.program import ALIGNMENT, Apply, Index, Intrinsic, Program, Store, Value, When

PANELS_PACKED_TOGETHER = 8  # so that packing a transposed left operand reads whole cache lines
_CHEAP_OPERAND = 2  # vector instructions
_PADDING = 16  # elements between panels, which keeps them out of each other's cache sets


class Span(NamedTuple):
    first: Size
    length: Size


class Matrix(NamedTuple):
    corner: Place
    stride: Size

    def shifted(self, elements: Size) -> Place:
        return self.corner[0], self.corner[1] + elements

    @property
    def stride_bytes(self) -> Size:
        return self.stride * self.corner[0].dtype.itemsize


def block_of(whole: Span, length: Size, number: Size) -> Span:
    """One block of a span. The last may be short."""
    if at_most(whole.length, length):
        return whole
    count = length if divides(length, whole.length) else minimum(length, whole.length - number * length)
    return Span(whole.first + number * length, count)


class Packer:
    def __init__(self, program: Program, problem: Problem, blocks: Blocking, depth_run: int | None, cpu: Cpu) -> None:
        self.program, self._blocks, self._depth_run, self._cpu = program, blocks, depth_run, cpu
        self._microkernel, self._rows, self._depth = problem.microkernel, problem.rows, problem.depth
        self._group, self._height = self._microkernel.group, self._microkernel.rows
        self._block_steps = blocks.depth // self._group
        self.padded_width = (
            ceil_divide(blocks.columns, self._microkernel.columns) * self._microkernel.columns + _PADDING
        )
        self.routines: dict[Transpose, None] = {}

    def _word(self, operand: Operand, batch: Size, outer: Size, depth: Span, step: Size) -> Value:
        """One step's terms, side by side. The routine ignores those past the depth's end."""
        first = depth.first + step * self._group
        later = [first + term for term in range(1, self._group)]
        if not divides(self._group, self._depth):
            later = [minimum(k, self._depth - 1) for k in later]
        terms = [operand.element(batch, outer, k) for k in (first, *later)]
        if not later:
            return terms[0]
        word, part = self._microkernel.word(terms[0].dtype), DType(f"uint{terms[0].dtype.bits}")
        parts = [Apply("bitcast", [term], part).cast(word) for term in terms]
        return functools.reduce(operator.or_, (bits << number * part.bits for number, bits in enumerate(parts)))

    @contextmanager
    def _steps(self, depth: Span) -> Iterator[Size]:
        with self.program.loop(ceil_divide(depth.length, self._group), self._block_steps) as step:
            yield step

    @contextmanager
    def blocks_of(self, whole: Span, length: int, longest: int) -> Iterator[tuple[Size, Span]]:
        with self.program.loop(ceil_divide(whole.length, length), ceil_divide(longest, length)) as number:
            yield number, block_of(whole, length, number)

    @contextmanager
    def _along(self, span: Span, longest: int, run: int | None) -> Iterator[Size]:
        """A tiled loop over a span, which starts afresh at each run. A run's padding is overwritten by the next."""
        if run:
            with (
                self.program.loop(span.length // run, longest // run) as number,
                self.program.loop(run, tiled=True) as i,
            ):
                yield number * run + i
        else:
            with self.program.loop(span.length, longest, tiled=True) as i:
                yield i

    def right_rows(self, right: Operand, batch: Size, columns: Span, depth: Span) -> Matrix:
        """A block of the right operand as one row-major matrix of words, for runs that would straddle panels."""
        program, stride = self.program, self.padded_width
        staged = program.scratch(self._microkernel.word(right.dtype), self._block_steps * stride)
        with self._steps(depth) as step, self._along(columns, self._blocks.columns, right.run) as j:
            value = self._word(right, batch, columns.first + j, depth, step)
            program.add(Store(staged, step * stride + j, value, padded=True))
        return Matrix((staged, 0), stride)

    def right_panels(self, right: Operand, batch: Size, columns: Span, depth: Span) -> Matrix:
        program, blocks, width = self.program, self._blocks, self._microkernel.columns
        side = self._cpu.lanes(word := self._microkernel.word(right.dtype))
        stride = ceil_divide(self._block_steps, side) * side * width + _PADDING
        packed = program.scratch(word, blocks.columns // width * stride)

        def place(column: Size, step: Size) -> Place:
            return packed, column // width * stride + step * width + column % width

        if right.runs_along_depth:
            with self.blocks_of(columns, side, blocks.columns) as (number, group):
                source = self._rows_along_depth(right, batch, group, side, depth)
                addresses = [source.corner, place(number * side, 0)]
                numbers = [source.stride_bytes, width * word.itemsize, group.length, depth.length]
                self.routines[routine := Transpose(right.dtype, word)] = None
                program.add(Intrinsic(routine.name, addresses, numbers))
        else:
            with self._steps(depth) as step, self._along(columns, blocks.columns, right.run) as j:
                value = self._word(right, batch, columns.first + j, depth, step)
                program.add(Store(*place(j, step), value, padded=True))
        return Matrix((packed, 0), stride)

    def _rows_along_depth(self, operand: Operand, batch: Size, rows: Span, most: int, depth: Span) -> Matrix:
        """Some rows, each contiguous along the depth. Those that have to be computed go to scratch."""
        if operand.stride is not None:
            return Matrix(operand.address(batch, rows.first, depth.first), operand.stride)
        program, line = self.program, max(_PADDING, ALIGNMENT // operand.dtype.itemsize)
        stride = ceil_divide(self._blocks.depth, line) * line + line
        staged = program.scratch(operand.dtype, most * stride)
        run = operand.run if operand.run == self._depth_run else None
        with program.loop(rows.length, most) as i, self._along(depth, self._blocks.depth, run) as k:
            value = operand.element(batch, rows.first + i, depth.first + k)
            program.add(Store(staged, i * stride + k, value, padded=True))
        return Matrix((staged, 0), stride)

    @contextmanager
    def left_panels(
        self, left: Operand, batch: Size, rows: Span, depth: Span, in_place: bool
    ) -> Iterator[tuple[Span, Matrix]]:
        """Loops over the rows, one register tile's worth at a time."""
        program, blocks = self.program, self._blocks
        if left.runs_along_depth:
            with self.blocks_of(rows, self._height, blocks.rows) as (_, panel):
                yield panel, self._rows_along_depth(left, batch, panel, self._height, depth)
            return
        if in_place and left.stride is not None:
            with self.blocks_of(rows, self._height, blocks.rows) as (_, panel):
                yield panel, Matrix(left.address(batch, panel.first, depth.first), left.stride)
            return
        slots = self._microkernel.slots
        margin = max(_PADDING, slots)
        together, stride = PANELS_PACKED_TOGETHER * self._height, self._block_steps * slots + margin
        packed = program.scratch(self._microkernel.word(left.dtype), margin + PANELS_PACKED_TOGETHER * stride)
        with self.blocks_of(rows, together, blocks.rows) as (_, group):

            def pack(number: Size, first: Size, step: Size) -> None:
                """Slots that start early spill into the unused ones of the step before, and so need no mask."""
                early = group.first + number * self._height - first
                start = margin + number * stride + step * slots - early
                with program.loop(minimum(slots, self._rows), slots, tiled=True) as i:
                    program.add(Store(packed, start + i, self._word(left, batch, first + i, depth, step), padded=True))

            is_whole = Index(group.length).equals(together if left.cost <= _CHEAP_OPERAND else -1)
            if left.cost <= _CHEAP_OPERAND and not at_most(self._rows, together - 1):
                with program.inside(When(is_whole)), self._steps(depth) as step:
                    for whole in range(PANELS_PACKED_TOGETHER):
                        pack(whole, group.first + min(whole * self._height, together - slots), step)
            with (
                program.inside(When(is_whole.equals(False))),
                self.blocks_of(group, self._height, together) as (number, panel),
                self._steps(depth) as step,
            ):
                pack(number, minimum(panel.first, maximum(self._rows - slots, 0)), step)
            with self.blocks_of(group, self._height, together) as (number, panel):
                yield panel, Matrix((packed, margin + number * stride), 1)
