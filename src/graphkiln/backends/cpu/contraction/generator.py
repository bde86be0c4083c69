"""Generates a GEMM kernel. Producers fuse into operand packing, and the epilogue runs on each panel while in cache."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphkiln.backends.cpu.contraction.blocking import Problem, plan_blocks
from graphkiln.backends.cpu.contraction.dot import STEPS_PER_PREFETCH, Dot
from graphkiln.backends.cpu.contraction.indirection import address_table, suits_indirection
from graphkiln.backends.cpu.contraction.masking import Masks
from graphkiln.backends.cpu.contraction.microkernels import Engine, choose_microkernel, widening_microkernel
from graphkiln.backends.cpu.contraction.operands import Operand, Place, probe
from graphkiln.backends.cpu.contraction.panels import PANELS_PACKED_TOGETHER, Matrix, Packer, Span, block_of
from graphkiln.backends.cpu.contraction.prefetch import Access, PrefetchList, accesses_in
from graphkiln.backends.cpu.contraction.routines import Routine
from graphkiln.backends.cpu.contraction.stages import Stages
from graphkiln.backends.cpu.contraction.zeros import NOTE_WORDS
from graphkiln.backends.cpu.gemm_blocks import THREADS, Gemm
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.packed import panel_memory, panels_of
from graphkiln.ir.ops.quantized import DECODE, NIBBLES
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import (
    Shape,
    Size,
    at_most,
    ceil_divide,
    divides,
    hint_of,
    maximum,
    minimum,
    of_atom,
    product,
    terms_of,
)
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import (
    ALIGNMENT,
    Apply,
    Buffer,
    Constant,
    FlushingCast,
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

_SHALLOWEST_SEARCHED = 64  # Looking for zeros costs a shallower product more than it can save.
_TOO_SHALLOW_TO_PREFETCH = 96  # The inner loop has no time for the lines of the result.
_MOST_STREAMING_ROWS = 16
_STREAMED_AHEAD = 32  # rows


class _Work(NamedTuple):
    """One pass of one unit."""

    batch: Size
    rows: Span
    columns: Span
    depth: Span


class _Contraction:
    def __init__(self, body: Graph, node: Node, cpu: Cpu) -> None:
        self.program = Program()
        self.routines: dict[Routine, None] = {}
        self._elements = Elements(body, self.program)
        self._node, self._dtype = node, node.dtype
        roles = self._roles = roles_of(node)
        batch, self._rows, self._columns, self._depth = map(roles.extent, roles[:4])
        panels = panels_of(node)
        self._prepacked, self._panels = bool(panels), panels and panel_memory(panels)
        self._sides = (0, 1) if roles.columns[0] in node.attrs["right"] else (1, 0)
        self._scale_block = node.attrs.get("block", 0)
        left_dtype, right_dtype = (node.inputs[side].dtype for side in self._sides)
        total = DType.I32 if self._scale_block else node.dtype
        nibbles = bool(panels and panels.inputs[0].op is NIBBLES)
        microkernel = self._microkernel = choose_microkernel(
            cpu,
            left_dtype,
            right_dtype,
            total,
            prepacked=self._prepacked,
            scaled=bool(self._scale_block),
            nibbles=nibbles,
        )
        is_streamed = self._is_streamed = self._streams_halves(cpu)
        if is_streamed:
            microkernel = self._microkernel = widening_microkernel(cpu, total, right_dtype)
        lanes = self._lanes = microkernel.lanes
        self._panel_width, self._height, self._group = microkernel.columns, microkernel.rows, microkernel.group
        left = self._left = self._operand(self._sides[0], roles.rows, microkernel.left)
        right = self._right = self._operand(self._sides[1], roles.columns, microkernel.right)
        # Packing a narrow matrix gains no locality, and pays only if it is read many times.
        self._left_in_place = (
            self._group == 1
            and not left.runs_along_depth
            and left.stride is not None
            and max(hint_of(left.stride), hint_of(self._columns)) <= 2 * self._panel_width
        )
        self._right_in_place = is_streamed or (
            self._group == 1
            and right.stride is not None
            and not right.runs_along_depth
            and self._fills_vectors()
            and hint_of(self._rows) <= self._height  # Packing pays as soon as a panel is read twice.
        )
        # The columns may end inside a vector, which must not be read whole. That panel is packed.
        self._packs_last_panel = is_streamed and not self._fills_vectors()
        self._is_indirect = microkernel.engine is not Engine.AMX and suits_indirection(
            left, self.program, self._axes(roles.rows), self._group
        )
        column_run = None if right.runs_along_depth else right.run
        self._right_staged = bool(column_run and column_run % self._panel_width)  # Its runs straddle panels.
        # With constant weights there are no gradients, and only padding is likely to be zero.
        self._skips_zeros = total.is_float and not (self._prepacked and left.stride is not None)
        self._skips_zeros &= bool(roles.batch) or hint_of(self._depth) >= _SHALLOWEST_SEARCHED
        self._skips_zeros &= not (self._left_in_place or self._is_indirect or is_streamed)
        self._skips_zeros &= microkernel.engine is not Engine.AMX
        depth_run = next((operand.run for operand in (left, right) if operand.runs_along_depth and operand.run), None)
        is_left_unmoved = self._is_indirect or (left.runs_along_depth and left.stride is not None)
        is_unmoved = self._right_in_place or self._prepacked
        problem = Problem(
            microkernel,
            batch,
            self._rows,
            self._columns,
            self._depth,
            row_multiple=max(
                (output.attrs["block"] for output in body.outputs if output.op is BLOCK_REDUCE), default=0
            ),
            column_multiple=column_run or self._panel_width,
            depth_multiple=math.lcm(depth_run or 32, self._group, self._scale_block or 1),
            left_cycles=0.1 if is_left_unmoved else 0.5 + left.cost / lanes / 2,
            right_cycles=0.05 if is_unmoved else 0.5 + 0.4 * right.runs_along_depth + right.cost / lanes / 2,
            prepacked=self._prepacked,
            is_scaled=bool(self._scale_block),
            is_decoded=node.inputs[self._sides[1]].op is DECODE,
        )
        blocks = self.blocks = plan_blocks(problem, cpu)
        self.packer = Packer(self.program, problem, blocks, depth_run, cpu)
        self._grid = batch, ceil_divide(self._rows, blocks.height), ceil_divide(self._columns, blocks.width)
        self._passes = maximum(1, ceil_divide(self._depth, blocks.depth))
        self._may_split = bool(blocks.gemm and blocks.gemm.pass_depth)
        self._notes = self.program.scratch(DType.I64, 2 * NOTE_WORDS)  # for whole panels, and for a short last one
        self.program.prefetches = not at_most(self._depth, _TOO_SHALLOW_TO_PREFETCH)
        if problem.is_decoded:
            self.program.streams = {buffer for buffer, _ in accesses_in([right.element(0, 0, 0)])}
        self.program.cycles = batch * self._rows * self._columns * self._depth // microkernel.multiply_adds_per_cycle

    def _streams_halves(self, cpu: Cpu) -> bool:
        """A few rows, such as one token's queries, read a matrix of halves where it lies, and widen it in registers."""
        dtype = self._node.inputs[self._sides[1]].dtype
        if self._prepacked or not dtype.is_half or not at_most(self._rows, _MOST_STREAMING_ROWS):
            return False
        self._lanes, self._group = cpu.lanes(self._dtype), 1
        right = self._operand(self._sides[1], self._roles.columns, dtype)
        return self._dtype is DType.F32 and right.stride is not None and not right.runs_along_depth

    def _fills_vectors(self) -> bool:
        return divides(self._lanes if isinstance(self._columns, int) else self._panel_width, self._columns)

    def _index(self, letters: str, parts: dict[str, Size]) -> Shape:
        """The index of a term, from a flat index for each group of letters."""
        found: dict[str, Size] = {}
        for group, position in parts.items():
            sizes = tuple(self._roles.sizes[letter] for letter in group)
            found |= zip(group, unflatten(bounded(position, product(sizes)), sizes), strict=True)
        return tuple(found[letter] for letter in letters)

    def _operand(self, side: int, own: str, dtype: DType) -> Operand:
        node, term, roles = self._node.inputs[side], self._node.attrs[("left", "right")[side]], self._roles

        def element(batch: Size, outer: Size, k: Size) -> Value:
            parts = {roles.batch: batch, own: outer, roles.summed: k}
            value = self._elements.at(node, self._index(term, parts)).cast(dtype)
            is_rounded = isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype is DType.F32
            return FlushingCast(value.operands[0]) if is_rounded and dtype is DType.BF16 and self._group > 1 else value

        if self._prepacked and side:
            return Operand(element, dtype, False, None, None, 0)
        return probe(element, self.program, self._axes(own), self._lanes)

    def _axes(self, own: str) -> tuple[Shape, Shape, Shape]:
        roles = self._roles
        batch, outer, depth = (tuple(map(roles.sizes.__getitem__, part)) for part in (roles.batch, own, roles.summed))
        return batch, outer, depth

    def _place(self, node: Node, *index: Size) -> Place:
        element = self._elements.at(node, index)
        assert isinstance(element, Load), f"{node} is not in memory"
        return element.buffer, element.position

    def _scales(self, work: _Work, column: Size) -> list[Place]:
        """Where the scales and offsets of a tile of a block-scaled contraction start."""
        left_scales, right_scales, *offsets = self._node.inputs[2:]
        block = work.depth.first // self._scale_block
        of_left = [self._place(node, work.rows.first, block) for node in (left_scales, *offsets)]
        return [of_left[0], self._place(right_scales, block, work.columns.first + column), *of_left[1:]]

    def _block(self, extent: Size, side: Size, number: Size) -> Span:
        """If a call chooses the side, the start is one index times its known factor, which keeps addresses short."""
        first, length = span = block_of(Span(0, extent), side, number)
        if isinstance(side, int) or first == 0:
            return span
        ((_, multiple),) = terms_of(side)
        return Span(multiple * self.program.computed_once(first // multiple, (extent - 1) // multiple), length)

    def _work_of(self, unit: Size, number: Size) -> _Work:
        blocks = self.blocks
        batch, row_block, column_block = map(self.program.named, unflatten(unit, self._grid), self._grid)
        return _Work(
            batch,
            self._block(self._rows, blocks.height, row_block),
            self._block(self._columns, blocks.width, column_block),
            block_of(Span(0, self._depth), blocks.depth, number),
        )

    def build(self) -> None:
        program, blocks, stride, passes = self.program, self.blocks, self.packer.padded_width, self._passes
        threads = of_atom(THREADS) if blocks.gemm else 1
        stages = Stages(program, product(self._grid), passes, self._may_split, threads)
        panel_count = 1 if passes == 1 else ceil_divide(blocks.height, self._height)
        partial = program.scratch(self._dtype, panel_count * self._height * stride)
        with program.loop(stages.trips, passes) as trip:
            number, later_unit, later_number = stages.step(trip)
            batch, rows, columns, depth = work = self._work_of(stages.unit, number)
            following = self._work_of(later_unit, later_number)
            right = self._right_panels(batch, columns, depth)
            last = self._last_panel(work) if self._packs_last_panel else None
            for word, value in enumerate((0, blocks.columns) * 2):  # Nothing is checked yet, and no panel is masked.
                program.add(Store(self._notes, word, Index(value)))
            with self._left_panels(batch, rows, depth) as (panel, left):
                totals = Matrix((partial, 0 if passes == 1 else (panel.first - rows.first) * stride), stride)
                if passes == 1 and self._skips_zeros and self._roles.batch:
                    self._note_masked_panels(batch, panel, columns)
                is_last = stages.ends_sum(trip)
                with stages.multiplying():
                    wanted, counts = self._prefetches(work, following, panel, is_last)
                    later, rate = self._later_weights(work, following, panel) if self._prepacked else (right, 0)
                    rate = self._bytes_ahead(right) if self._is_streamed else rate
                    numbers = [depth.length, trip, *counts, rate]
                    self._multiply(left, (right, last), later, totals, wanted, work._replace(rows=panel), numbers)
                if self._may_split:
                    self._exchange_passes(stages, number, totals, panel, columns)
                with program.inside(When(is_last)), self._cells(panel, columns) as (i, j):
                    total = Load(*totals.shifted(i * stride + j))
                    for statement in self._epilogue(batch, panel.first + i, columns.first + j, total):
                        program.add(statement)

    @contextmanager
    def _cells(self, rows: Span, columns: Span) -> Iterator[tuple[Size, Size]]:
        with (
            self.program.loop(rows.length, self._height) as i,
            self.program.loop(columns.length, self.blocks.columns, tiled=True) as j,
        ):
            yield i, j

    def _exchange_passes(self, stages: Stages, number: Size, totals: Matrix, rows: Span, columns: Span) -> None:
        """A pass that is a unit of its own leaves its sums in the shared buffer, and the last stage adds them up."""
        program, body, area = self.program, self._elements.body, self._rows * self._columns
        shared = Buffer(self._dtype, self._passes * area, len(body.parameters) + len(body.outputs))

        def places(number: Size, i: Size, j: Size) -> tuple[Place, Place]:
            position = number * area + (rows.first + i) * self._columns + columns.first + j
            return totals.shifted(i * totals.stride + j), (shared, position)

        with program.inside(When(stages.is_lone_pass)), self._cells(rows, columns) as cell:
            own, common = places(number, *cell)
            program.add(Store(*common, Load(*own)))
        with program.inside(When(stages.is_adding)), self._cells(rows, columns) as cell:
            first, *others = (Load(*places(earlier, *cell)[1]) for earlier in range(hint_of(self._passes)))
            program.add(Store(*places(0, *cell)[0], sum(others, start=first)))

    def _position(self, batch: Size, row: Size, column: Size) -> Size:
        roles, node = self._roles, self._node
        parts = {roles.batch: batch, roles.rows: row, roles.columns: column}
        return flatten(self._index(node.attrs["result"], parts), node.shape)

    def _epilogue(self, batch: Size, row: Size, column: Size, total: Value) -> list[Statement]:
        elements, position = self._elements, self._position(batch, row, column)
        elements.give(self._node, total)
        return [elements.write(number, position, row, column) for number in range(len(elements.body.outputs))]

    def _note_masked_panels(self, batch: Size, rows: Span, columns: Span) -> None:
        """Tells the dot routine where the columns begin that a mask hides from all of these rows."""
        program, masks = self.program, Masks(self._elements.body, self._node)
        if not masks:
            return

        def is_hidden(row: int, column: Size) -> Value:
            last = rows.first + minimum(row, rows.length - 1)
            return masks.hide(self._elements, self._position(batch, last, columns.first + column))

        over = program.range(columns.length, self.blocks.columns, tiled=True)
        hidden = functools.reduce(operator.and_, (is_hidden(row, over.index) for row in range(self._height)))
        panels = hidden.select(Constant(0, DType.I32), Index(over.index // self._panel_width + 1, DType.I32))
        program.add(Store(self._notes, 1, Index(self.blocks.columns)))
        with program.inside(When(is_hidden(self._height - 1, columns.length - 1))):
            program.add(Store(self._notes, 1, Reduction("max", panels, over).cast(DType.I64)))

    def _prefetches(self, work: _Work, following: _Work, panel: Span, is_last: Value) -> tuple[Place, list[Size]]:
        """The next rows of the left operand, a share of the next right block, and this panel's epilogue."""
        program, blocks, left, right, height = self.program, self.blocks, self._left, self._right, self._height
        width, depth = min(blocks.columns, hint_of(self._columns)), min(blocks.depth, hint_of(self._depth))
        tall: Size = min(blocks.rows, hint_of(self._rows))
        wide: Size = width
        if blocks.gemm:
            tall, wide, width = minimum(blocks.height, self._rows), minimum(blocks.width, self._columns), blocks.columns
        per_panel = depth // self._group // STEPS_PER_PREFETCH * self._microkernel.prefetches
        capacities = (ceil_divide(columns, self._panel_width) * per_panel for columns in (wide, width))
        wanted = PrefetchList(program, *capacities)
        number = (panel.first - work.rows.first) // self._height

        def add(operand: Operand, batch: Size, outer: Span, inner: Span, share: Size, shares: Size) -> None:
            """One of several equal shares of a block, cut across its contiguous axis."""
            across, along = (outer, inner) if operand.runs_along_depth else (inner, outer)
            count = program.computed_once(ceil_divide(across.length, shares), max(width, depth, together * height))

            def accesses(i: Size, j: Size) -> list[Access]:
                index = across.first + share * count + i, along.first + j
                return accesses_in([operand.element(batch, *(index if operand.runs_along_depth else index[::-1]))])

            wanted.add_block(count, along.length, accesses)

        together = PANELS_PACKED_TOGETHER
        if left.runs_along_depth:
            add(left, work.batch, Span(panel.first + height, height), Span(work.depth.first, depth), 0, 1)
        else:
            group = Span(work.rows.first + (number // together + 1) * together * height, together * height)
            add(left, work.batch, group, Span(work.depth.first, depth), number % together, together)
        wide = program.computed_once(wide, width)
        if not self._prepacked:
            block = Span(following.columns.first, wide), Span(following.depth.first, depth)
            add(right, following.batch, *block, number, maximum(tall // height, 1))
        always, nothing = wanted.length, Constant(0, self._dtype)
        with program.inside(When(is_last)):
            wanted.add_block(
                self._height,
                wide,
                lambda i, j: accesses_in(
                    [], self._epilogue(work.batch, panel.first + i, work.columns.first + j, nothing)
                ),
            )
        count = program.indirect(is_last.select(Index(wanted.length), Index(always)), wanted.limit + 1)
        return (wanted.buffer, 0), [count, always]

    def _later_weights(self, work: _Work, following: _Work, panel: Span) -> tuple[Matrix, Size]:
        """Each panel of rows fetches its share of every panel of the next block: where it starts, and its rate."""
        later = self._right_panels(following.batch, following.columns, following.depth)
        shares = maximum(ceil_divide(work.rows.length - 1, self._height), 1)
        stored = work.depth.length * self._panel_width // (1 + self._microkernel.nibbles)
        skipped = (panel.first - work.rows.first) // self._height * (stored // shares)
        return Matrix(later.shifted(skipped), later.stride), ceil_divide(self._microkernel.step_bytes, shares)

    def _bytes_ahead(self, right: Matrix) -> Size:
        """To the next panel, or to later rows of the only one."""
        is_narrow = at_most(self._columns, self._panel_width)
        return _STREAMED_AHEAD * right.stride_bytes if is_narrow else self._microkernel.step_bytes

    def _fetches(self, block_height: int) -> int:
        """Enough to touch every line. With one panel of rows, the CPU's own prefetcher has to help."""
        if self._is_streamed:
            return 1
        shares = max(-((1 - block_height) // self._height), 2)
        return -(-STEPS_PER_PREFETCH * self._microkernel.step_bytes // (ALIGNMENT * shares)) if self._prepacked else 0

    def _prefetch_rates(self, height: int) -> list[tuple[int, int, int]]:
        """For panels of this height: a routine's `fetches`, and the range of block heights that it serves."""
        is_open, tallest = not isinstance(self._rows, int), self.blocks.rows
        fewest, most = self._fetches(tallest if is_open else min(tallest, hint_of(self._rows))), self._fetches(0)
        if height < self._height:
            return [(most if is_open else fewest, 0, tallest)]

        def rate(block_height: int) -> int:
            needed = self._fetches(block_height)
            return fewest if needed <= fewest or block_height == tallest else min(1 << (needed - 1).bit_length(), most)

        runs = [(fetches, [*run]) for fetches, run in itertools.groupby(self.blocks.heights, rate)]
        return [(fetches, run[0], run[-1]) for fetches, run in runs]

    @contextmanager
    def _left_panels(self, batch: Size, rows: Span, depth: Span) -> Iterator[tuple[Span, Matrix]]:
        if self._is_indirect:
            with self.packer.blocks_of(rows, self._height, self.blocks.rows) as (_, panel):
                most = self._height, self.blocks.depth
                yield panel, address_table(self.program, self._left, batch, panel, depth, most)
        else:
            with self.packer.left_panels(self._left, batch, rows, depth, self._left_in_place) as packed:
                yield packed

    def _right_panels(self, batch: Size, columns: Span, depth: Span) -> Matrix:
        right = self._right
        if self._panels:
            word = depth.first // (self._group << self._microkernel.nibbles)
            corner = self._place(self._panels, batch, columns.first // self._panel_width, word, 0, 0)
            return Matrix(corner, product(self._panels.shape[2:]))
        if self._right_in_place and right.stride is not None:
            return Matrix(right.address(batch, columns.first, depth.first), right.stride)
        pack = self.packer.right_rows if self._right_staged else self.packer.right_panels
        return pack(right, batch, columns, depth)

    def _last_panel(self, work: _Work) -> Matrix:
        whole = work.columns.length // self._panel_width * self._panel_width
        rest = Span(work.columns.first + whole, work.columns.length - whole)
        with self.program.inside(When(Index(0) < Index(rest.length))):
            return self.packer.right_panels(self._right, work.batch, rest, work.depth)

    def _heights(self, step: int) -> list[int]:
        """How many rows a panel can have, rounded up to a multiple of the step."""
        heights = set(range(self._height + 1))
        if isinstance(self._rows, int):
            talls = {tall for block in self.blocks.heights for tall in (min(block, self._rows), self._rows % block)}
            heights = {height for tall in talls for height in (min(tall, self._height), tall % self._height)}
        return sorted({height + -height % step for height in heights} - {0}, reverse=True)

    def _routine(self, height: int, vectors: int, fetches: int, is_packed: bool) -> Dot:
        scaling = self._node.inputs[2:]
        return Dot(
            self._microkernel,
            height,
            vectors,
            packed=not self._left.runs_along_depth,
            in_place=(self._right_in_place or self._right_staged) and not is_packed,
            skips_zeros=self._skips_zeros and height == self._height,
            fetches=fetches * (not is_packed),
            strided=self._left_in_place,
            ragged=not divides(self._group, self._depth),
            run=(self._left.run or 0) * self._is_indirect,
            block=self._scale_block,
            scale=scaling[1].dtype if scaling else DType.F32,
            has_offsets=len(scaling) > 2,
        )

    def _multiply(
        self,
        left: Matrix,
        rights: tuple[Matrix, Matrix | None],
        later: Matrix,
        totals: Matrix,
        wanted: Place,
        work: _Work,
        rest: list[Size],
    ) -> None:
        """Calls the routine for this many rows, and a narrower one for a short last panel, which may lie apart."""
        right, apart = rights
        panel, rows, width = self._panel_width, work.rows.length, work.columns.length
        widths_differ = not (divides(panel, self.blocks.width) or at_most(self._columns, self.blocks.width))
        last = 0 if widths_differ or not isinstance(self._columns, int) else -(-(self._columns % panel) // self._lanes)
        last = last or self._microkernel.vectors * bool(apart)
        whole = width // panel if last else ceil_divide(width, panel)
        parts: list[tuple[int, Size, Size]] = [
            (self._microkernel.vectors, 0, whole),
            (last, whole, ceil_divide(width, panel) - whole),
        ]
        is_amx = self._microkernel.engine is Engine.AMX
        step = self._lanes if is_amx else 1  # A tile is as high as it is wide.
        variants = [(height, *rate) for height in self._heights(step) for rate in self._prefetch_rates(height)]
        for (height, fetches, lowest, highest), (part, (vectors, skipped, count)) in itertools.product(
            variants, enumerate(parts)
        ):
            if count == 0:
                continue
            matrix = apart if part and apart else right
            self.routines[routine := self._routine(height, vectors, fetches, matrix is apart)] = None
            offset = 0 if matrix is apart else skipped * (panel if routine.in_place else right.stride)
            addresses = [left.corner, matrix.shifted(offset), totals.shifted(skipped * panel), wanted]
            addresses += [later.shifted(offset), (self._notes, part * NOTE_WORDS)]
            numbers = [left.stride_bytes, matrix.stride_bytes, totals.stride_bytes, count, *rest, *[rows] * is_amx]
            if self._scale_block:
                addresses += self._scales(work, skipped * panel)
                numbers.append(self._depth // self._scale_block)
            suits = Index(ceil_divide(rows, step) * step).equals(height)
            if len(self._prefetch_rates(height)) > 1:
                suits &= (Index(lowest) <= Index(self.blocks.height)) & (Index(self.blocks.height) <= highest)
            with self.program.inside(When(suits)):
                self.program.add(Intrinsic(routine.name, addresses, numbers))


def contraction_program(body: Graph, node: Node, cpu: Cpu) -> tuple[Program, list[Routine], Gemm | None]:
    """With a `Gemm`, the kernel takes the shared scratch as a last buffer, and `BLOCK_SIZES` as its last sizes."""
    contraction = _Contraction(body, node, cpu)
    contraction.build()
    return contraction.program, [*contraction.routines, *contraction.packer.routines], contraction.blocks.gemm
