"""The one contraction: producers fuse into packing, and the epilogue runs on each panel while it is in cache."""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphkiln.codegen.cpu.blocking import Problem, choose_blocks
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.masking import Masks
from graphkiln.codegen.cpu.microkernels import choose_microkernel
from graphkiln.codegen.cpu.operands import Operand, Place, probe
from graphkiln.codegen.cpu.prefetch import Access, PrefetchList, accesses_in
from graphkiln.codegen.cpu.routines import STEPS_PER_PREFETCH, Dot, Routine, Transpose
from graphkiln.codegen.cpu.zeros import NOTE_WORDS
from graphkiln.codegen.elements import Elements
from graphkiln.codegen.tile import (
    ALIGNMENT,
    Apply,
    Constant,
    Index,
    Intrinsic,
    Load,
    Program,
    Reduction,
    Statement,
    Store,
    Value,
    When,
    bounded,
)
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.packed import panels_of
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, divides, hint_of, maximum, minimum, product

_PANELS_PACKED_TOGETHER = 8  # so that packing a transposed left operand reads whole cache lines
_SHALLOWEST_SEARCHED = 64  # Looking for zeros costs a shallower product more than it can save.
_CHEAP_OPERAND = 2  # vector instructions
_PADDING = 16  # elements between panels, which keeps them out of each other's cache sets


class _Span(NamedTuple):
    first: Size
    length: Size


class _Matrix(NamedTuple):
    corner: Place
    stride: Size

    def shifted(self, elements: Size) -> Place:
        return self.corner[0], self.corner[1] + elements

    @property
    def stride_bytes(self) -> Size:
        return self.stride * self.corner[0].dtype.itemsize


class _Work(NamedTuple):
    """One pass of one unit."""

    batch: Size
    rows: _Span
    columns: _Span
    depth: _Span


def _block(whole: _Span, length: int, number: Size) -> _Span:
    """One block of a span. The last may be short."""
    if at_most(whole.length, length):
        return whole
    count = length if divides(length, whole.length) else minimum(length, whole.length - number * length)
    return _Span(whole.first + number * length, count)


class _Contraction:
    def __init__(self, body: Graph, node: Node, cpu: Cpu, threads: int) -> None:
        self.program = Program()
        self.routines: dict[Routine, None] = {}
        self._elements = Elements(body, self.program)
        self._node, self._dtype = node, node.dtype
        roles = self._roles = roles_of(node)
        batch, self._rows, self._columns, self._depth = map(roles.extent, roles[:4])
        panels = panels_of(node)
        self._prepacked = bool(panels)
        self._panel_stride = product(panels.inputs[0].shape[2:]) if panels else 0
        self._sides = (0, 1) if roles.columns[0] in node.attrs["right"] else (1, 0)
        left_dtype, right_dtype = (node.inputs[side].dtype for side in self._sides)
        microkernel = self._microkernel = choose_microkernel(cpu, left_dtype, right_dtype, node.dtype, self._prepacked)
        lanes = self._lanes = microkernel.lanes
        self._panel_width, self._panel_height, self._group = microkernel.columns, microkernel.rows, microkernel.group
        left = self._left = self._operand(self._sides[0], roles.rows, microkernel.left)
        right = self._right = self._operand(self._sides[1], roles.columns, microkernel.right)
        # Packing a narrow matrix gains no locality, and pays only if it is read many times.
        self._left_in_place = (
            self._group == 1
            and not left.runs_along_depth
            and left.stride is not None
            and max(hint_of(left.stride), hint_of(self._columns)) <= 2 * self._panel_width
        )
        self._right_in_place = (
            self._group == 1
            and right.stride is not None
            and not right.runs_along_depth
            and divides(lanes if isinstance(self._columns, int) else self._panel_width, self._columns)
            and hint_of(self._rows) <= self._panel_height  # Packing pays as soon as a panel is read twice.
        )
        column_run = None if right.runs_along_depth else right.run
        self._right_staged = bool(column_run and column_run % self._panel_width)  # Its runs straddle panels.
        # With constant weights there are no gradients, and only padding is likely to be zero.
        self._skips_zeros = node.dtype.is_float and not (self._prepacked and left.stride is not None)
        self._skips_zeros &= bool(roles.batch) or hint_of(self._depth) >= _SHALLOWEST_SEARCHED
        self._skips_zeros &= not self._left_in_place
        self._depth_run = next((each.run for each in (left, right) if each.runs_along_depth and each.run), None)
        is_unmoved = self._right_in_place or self._prepacked
        problem = Problem(
            microkernel,
            batch,
            self._rows,
            self._columns,
            self._depth,
            row_multiple=max((each.attrs["block"] for each in body.outputs if each.op is BLOCK_REDUCE), default=0),
            column_multiple=column_run or self._panel_width,
            depth_multiple=math.lcm(self._depth_run or 32, self._group),
            left_cycles=0.1 if left.runs_along_depth and left.stride is not None else 0.5 + left.cost / lanes / 2,
            right_cycles=0.05 if is_unmoved else 0.5 + 0.4 * right.runs_along_depth + right.cost / lanes / 2,
            prepacked=self._prepacked,
        )
        self._blocks = choose_blocks(problem, cpu, threads)
        self._block_steps = self._blocks.depth // self._group
        self._padded_width = ceil_divide(self._blocks.columns, self._panel_width) * self._panel_width + _PADDING
        self._grid = batch, ceil_divide(self._rows, self._blocks.rows), ceil_divide(self._columns, self._blocks.columns)
        self._notes = self.program.scratch(DType.I64, 2 * NOTE_WORDS)  # for whole panels, and for a short last one
        self.program.cycles = batch * self._rows * self._columns * self._depth // microkernel.multiply_adds_per_cycle

    def _index(self, letters: str, parts: dict[str, Size]) -> Shape:
        """The index of a term, from a flat index for each group of letters."""
        found: dict[str, Size] = {}
        for group, position in parts.items():
            sizes = tuple(self._roles.sizes[each] for each in group)
            found |= zip(group, unflatten(bounded(position, product(sizes)), sizes), strict=True)
        return tuple(found[letter] for letter in letters)

    def _operand(self, side: int, own: str, dtype: DType) -> Operand:
        node, term, roles = self._node.inputs[side], self._node.attrs[("left", "right")[side]], self._roles

        def element(batch: Size, outer: Size, k: Size) -> Value:
            parts = {roles.batch: batch, own: outer, roles.summed: k}
            return self._elements.at(node, self._index(term, parts)).cast(dtype)

        if self._prepacked and side:
            return Operand(element, dtype, False, None, None, 0)
        batch, outer, depth = (tuple(map(roles.sizes.__getitem__, each)) for each in (roles.batch, own, roles.summed))
        return probe(element, self.program, (batch, outer, depth), self._lanes)

    def _word(self, operand: Operand, batch: Size, outer: Size, depth: _Span, step: Size) -> Value:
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
    def _steps(self, depth: _Span) -> Iterator[Size]:
        with self.program.loop(ceil_divide(depth.length, self._group), self._block_steps) as step:
            yield step

    def _call(self, routine: Routine, addresses: list[Place], numbers: list[Size]) -> None:
        self.routines[routine] = None
        self.program.add(Intrinsic(routine.name, addresses, numbers))

    @contextmanager
    def _blocks_of(self, whole: _Span, length: int, longest: int) -> Iterator[tuple[Size, _Span]]:
        with self.program.loop(ceil_divide(whole.length, length), ceil_divide(longest, length)) as number:
            yield number, _block(whole, length, number)

    @contextmanager
    def _along(self, span: _Span, longest: int, run: int | None) -> Iterator[Size]:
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

    def _work_of(self, unit: Size, number: Size) -> _Work:
        blocks = self._blocks
        batch, row_block, column_block = map(self.program.named, unflatten(unit, self._grid), self._grid)
        return _Work(
            batch,
            _block(_Span(0, self._rows), blocks.rows, row_block),
            _block(_Span(0, self._columns), blocks.columns, column_block),
            _block(_Span(0, self._depth), blocks.depth, number),
        )

    def build(self) -> None:
        program, blocks, stride = self.program, self._blocks, self._padded_width
        unit, passes = program.grid(product(self._grid)), maximum(1, ceil_divide(self._depth, blocks.depth))
        partial = program.scratch(self._dtype, (self._panel_height if passes == 1 else blocks.rows) * stride)
        with program.loop(passes) as number:
            batch, rows, columns, depth = work = self._work_of(unit, number)
            following = self._work_of(unit + (number + 1) // passes, (number + 1) % passes)
            right = self._right_panels(batch, columns, depth)
            for word, value in enumerate((0, blocks.columns) * 2):  # Nothing is checked yet, and no panel is masked.
                program.add(Store(self._notes, word, Index(value)))
            with self._left_panels(batch, rows, depth) as (panel, left):
                totals = _Matrix((partial, 0 if passes == 1 else (panel.first - rows.first) * stride), stride)
                if passes == 1 and self._skips_zeros and self._roles.batch:
                    self._note_masked_panels(batch, panel, columns)
                is_last = Index(number).equals(Index(passes - 1))
                wanted, counts = self._prefetches(work, following, panel, is_last)
                later, rate = self._later_weights(work, following, panel) if self._prepacked else (right, 0)
                numbers = [depth.length, number, *counts, rate]
                self._multiply(left, right, later, totals, wanted, panel.length, columns.length, numbers)
                with (
                    program.inside(When(is_last)),
                    program.loop(panel.length, self._panel_height) as i,
                    program.loop(columns.length, blocks.columns, tiled=True) as j,
                ):
                    total = Load(*totals.shifted(i * stride + j))
                    for statement in self._epilogue(batch, panel.first + i, columns.first + j, total):
                        program.add(statement)

    def _position(self, batch: Size, row: Size, column: Size) -> Size:
        roles, node = self._roles, self._node
        parts = {roles.batch: batch, roles.rows: row, roles.columns: column}
        return flatten(self._index(node.attrs["result"], parts), node.shape)

    def _epilogue(self, batch: Size, row: Size, column: Size, total: Value) -> list[Statement]:
        elements, position = self._elements, self._position(batch, row, column)
        elements.give(self._node, total)
        return [elements.write(number, position, row, column) for number in range(len(elements.body.outputs))]

    def _note_masked_panels(self, batch: Size, rows: _Span, columns: _Span) -> None:
        """Tells the dot routine where the columns begin that a mask hides from all of these rows."""
        program, masks = self.program, Masks(self._elements.body, self._node)
        if not masks:
            return

        def is_hidden(row: int, column: Size) -> Value:
            last = rows.first + minimum(row, rows.length - 1)
            return masks.hide(self._elements, self._position(batch, last, columns.first + column))

        over = program.range(columns.length, self._blocks.columns, tiled=True)
        hidden = functools.reduce(operator.and_, (is_hidden(row, over.index) for row in range(self._panel_height)))
        panels = hidden.select(Constant(0, DType.I32), Index(over.index // self._panel_width + 1, DType.I32))
        program.add(Store(self._notes, 1, Index(self._blocks.columns)))
        with program.inside(When(is_hidden(self._panel_height - 1, columns.length - 1))):
            program.add(Store(self._notes, 1, Reduction("max", panels, over).cast(DType.I64)))

    def _prefetches(self, work: _Work, following: _Work, panel: _Span, is_last: Value) -> tuple[Place, list[Size]]:
        """The next rows of the left operand, a share of the next right block, and this panel's epilogue."""
        program, blocks, left, right = self.program, self._blocks, self._left, self._right
        width, depth = min(blocks.columns, hint_of(self._columns)), min(blocks.depth, hint_of(self._depth))
        wanted = PrefetchList(program, -(-width // self._panel_width) * (depth // self._group // STEPS_PER_PREFETCH))
        number = (panel.first - work.rows.first) // self._panel_height

        def add(operand: Operand, batch: Size, outer: _Span, inner: _Span, share: Size, shares: int) -> None:
            """One of several equal shares of a block, cut across its contiguous axis."""
            across, along = (outer, inner) if operand.runs_along_depth else (inner, outer)
            count = -(-hint_of(across.length) // shares)

            def accesses(i: Size, j: Size) -> list[Access]:
                index = across.first + share * count + i, along.first + j
                return accesses_in([operand.element(batch, *(index if operand.runs_along_depth else index[::-1]))])

            wanted.add_block(count, hint_of(along.length), accesses)

        if left.runs_along_depth:
            add(
                left,
                work.batch,
                _Span(panel.first + self._panel_height, self._panel_height),
                _Span(work.depth.first, depth),
                0,
                1,
            )
        else:
            together = _PANELS_PACKED_TOGETHER
            group = _Span(
                work.rows.first + (number // together + 1) * together * self._panel_height,
                together * self._panel_height,
            )
            add(left, work.batch, group, _Span(work.depth.first, depth), number % together, together)
        if not self._prepacked:
            block = _Span(following.columns.first, width), _Span(following.depth.first, depth)
            add(
                right,
                following.batch,
                *block,
                number,
                max(min(blocks.rows, hint_of(self._rows)) // self._panel_height, 1),
            )
        always, nothing = wanted.length, Constant(0, self._dtype)
        with program.inside(When(is_last)):
            wanted.add_block(
                self._panel_height,
                width,
                lambda i, j: accesses_in(
                    [], self._epilogue(work.batch, panel.first + i, work.columns.first + j, nothing)
                ),
            )
        count = program.indirect(is_last.select(Index(wanted.length), Index(always)), wanted.length + 1)
        return (wanted.buffer, 0), [count, always]

    def _later_weights(self, work: _Work, following: _Work, panel: _Span) -> tuple[_Matrix, Size]:
        """Each panel of rows fetches its share of every panel of the next block: where it starts, and its rate."""
        later = self._right_panels(following.batch, following.columns, following.depth)
        shares = maximum(ceil_divide(work.rows.length - 1, self._panel_height), 1)
        skipped = (
            (panel.first - work.rows.first) // self._panel_height * (work.depth.length * self._panel_width // shares)
        )
        return _Matrix(later.shifted(skipped), later.stride), ceil_divide(self._microkernel.step_bytes, shares)

    def _fetches(self) -> int:
        """Enough to touch every line. With one panel of rows, the CPU's own prefetcher has to help."""
        rows = min(self._rows, self._blocks.rows) if isinstance(self._rows, int) else 0
        shares = max(-((1 - rows) // self._panel_height), 2)
        return -(-STEPS_PER_PREFETCH * self._microkernel.step_bytes // (ALIGNMENT * shares)) if self._prepacked else 0

    def _right_panels(self, batch: Size, columns: _Span, depth: _Span) -> _Matrix:
        program, blocks, right, width = self.program, self._blocks, self._right, self._panel_width
        if self._prepacked:
            return _Matrix(right.address(batch, columns.first, depth.first), self._panel_stride)
        if self._right_in_place and right.stride is not None:
            return _Matrix(right.address(batch, columns.first, depth.first), right.stride)
        word = self._microkernel.word(self._microkernel.right)
        if self._right_staged:
            staged, stride = program.scratch(word, self._block_steps * self._padded_width), self._padded_width
            with self._steps(depth) as step, self._along(columns, blocks.columns, right.run) as j:
                value = self._word(right, batch, columns.first + j, depth, step)
                program.add(Store(staged, step * stride + j, value, padded=True))
            return _Matrix((staged, 0), stride)
        stride = ceil_divide(self._block_steps, self._lanes) * self._lanes * width + _PADDING
        packed = program.scratch(word, blocks.columns // width * stride)

        def place(column: Size, step: Size) -> Place:
            return packed, column // width * stride + step * width + column % width

        if right.runs_along_depth:
            with self._blocks_of(columns, self._lanes, blocks.columns) as (number, group):
                source = self._rows_along_depth(right, batch, group, self._lanes, depth)
                addresses = [source.corner, place(number * self._lanes, 0)]
                numbers = [source.stride_bytes, width * word.itemsize, group.length, depth.length]
                self._call(Transpose(self._microkernel.right, word), addresses, numbers)
        else:
            with self._steps(depth) as step, self._along(columns, blocks.columns, right.run) as j:
                value = self._word(right, batch, columns.first + j, depth, step)
                program.add(Store(*place(j, step), value, padded=True))
        return _Matrix((packed, 0), stride)

    def _rows_along_depth(self, operand: Operand, batch: Size, rows: _Span, most: int, depth: _Span) -> _Matrix:
        """Some rows, each contiguous along the depth. Those that have to be computed go to scratch."""
        if operand.stride is not None:
            return _Matrix(operand.address(batch, rows.first, depth.first), operand.stride)
        program, line = self.program, max(_PADDING, ALIGNMENT // operand.dtype.itemsize)
        stride = ceil_divide(self._blocks.depth, line) * line + line
        staged = program.scratch(operand.dtype, most * stride)
        run = operand.run if operand.run == self._depth_run else None
        with program.loop(rows.length, most) as i, self._along(depth, self._blocks.depth, run) as k:
            value = operand.element(batch, rows.first + i, depth.first + k)
            program.add(Store(staged, i * stride + k, value, padded=True))
        return _Matrix((staged, 0), stride)

    @contextmanager
    def _left_panels(self, batch: Size, rows: _Span, depth: _Span) -> Iterator[tuple[_Span, _Matrix]]:
        """Loops over the rows, one register tile's worth at a time."""
        program, blocks, left = self.program, self._blocks, self._left
        if left.runs_along_depth:
            with self._blocks_of(rows, self._panel_height, blocks.rows) as (_, panel):
                yield panel, self._rows_along_depth(left, batch, panel, self._panel_height, depth)
            return
        if self._left_in_place and left.stride is not None:
            with self._blocks_of(rows, self._panel_height, blocks.rows) as (_, panel):
                yield panel, _Matrix(left.address(batch, panel.first, depth.first), left.stride)
            return
        slots = self._microkernel.slots
        together, stride = _PANELS_PACKED_TOGETHER * self._panel_height, self._block_steps * slots + _PADDING
        packed = program.scratch(self._microkernel.word(left.dtype), _PADDING + _PANELS_PACKED_TOGETHER * stride)
        with self._blocks_of(rows, together, blocks.rows) as (_, group):

            def pack(number: Size, first: Size, step: Size) -> None:
                """Slots that start early spill into the unused ones of the step before, and so need no mask."""
                early = group.first + number * self._panel_height - first
                start = _PADDING + number * stride + step * slots - early
                with program.loop(minimum(slots, self._rows), slots, tiled=True) as i:
                    program.add(Store(packed, start + i, self._word(left, batch, first + i, depth, step), padded=True))

            is_whole = Index(group.length).equals(together if left.cost <= _CHEAP_OPERAND else -1)
            if left.cost <= _CHEAP_OPERAND and not at_most(self._rows, together - 1):
                with program.inside(When(is_whole)), self._steps(depth) as step:
                    for whole in range(_PANELS_PACKED_TOGETHER):
                        pack(whole, group.first + min(whole * self._panel_height, together - slots), step)
            with (
                program.inside(When(is_whole.equals(False))),
                self._blocks_of(group, self._panel_height, together) as (number, panel),
                self._steps(depth) as step,
            ):
                pack(number, minimum(panel.first, maximum(self._rows - slots, 0)), step)
            with self._blocks_of(group, self._panel_height, together) as (number, panel):
                yield panel, _Matrix((packed, _PADDING + number * stride), 1)

    def _heights(self) -> list[int]:
        """How many rows a panel can have."""
        if not isinstance(self._rows, int):
            return list(range(self._panel_height, 0, -1))
        talls = min(self._blocks.rows, self._rows), self._rows % self._blocks.rows
        return sorted(
            {each for tall in talls for each in (min(tall, self._panel_height), tall % self._panel_height)} - {0}
        )[::-1]

    def _multiply(
        self,
        left: _Matrix,
        right: _Matrix,
        later: _Matrix,
        totals: _Matrix,
        wanted: Place,
        rows: Size,
        width: Size,
        rest: list[Size],
    ) -> None:
        """Calls the routine for this many rows, and a narrower one for a short last panel."""
        panel = self._panel_width
        widths_differ = self._blocks.columns % panel and not at_most(self._columns, self._blocks.columns)
        last = 0 if widths_differ or not isinstance(self._columns, int) else -(-(self._columns % panel) // self._lanes)
        row_major = self._right_in_place or self._right_staged
        whole = width // panel if last else ceil_divide(width, panel)
        parts: list[tuple[int, Size, Size]] = [
            (self._microkernel.vectors, 0, whole),
            (last, whole, ceil_divide(width, panel) - whole),
        ]
        for height in self._heights():
            with self.program.inside(When(Index(rows).equals(height))):
                for part, (vectors, skipped, count) in enumerate(parts):
                    if count != 0:
                        routine = Dot(
                            self._microkernel,
                            height,
                            vectors,
                            not self._left.runs_along_depth,
                            row_major,
                            self._skips_zeros and height == self._panel_height,
                            self._fetches(),
                            self._left_in_place,
                            not divides(self._group, self._depth),
                        )
                        offset = skipped * (panel if row_major else right.stride)
                        addresses = [
                            left.corner,
                            right.shifted(offset),
                            totals.shifted(skipped * panel),
                            wanted,
                            later.shifted(offset),
                            (self._notes, part * NOTE_WORDS),
                        ]
                        self._call(
                            routine,
                            addresses,
                            [left.stride_bytes, right.stride_bytes, totals.stride_bytes, count, *rest],
                        )


def contraction_program(body: Graph, node: Node, cpu: Cpu, threads: int) -> tuple[Program, list[Routine]]:
    contraction = _Contraction(body, node, cpu, threads)
    contraction.build()
    return contraction.program, list(contraction.routines)
