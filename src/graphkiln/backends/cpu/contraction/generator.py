"""Generates a GEMM kernel. Producers fuse into operand packing, and the epilogue runs on each panel while in cache."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.backends.cpu.contraction.calls import DotCalls
from graphkiln.backends.cpu.contraction.indirection import address_table
from graphkiln.backends.cpu.contraction.lookahead import Lookahead
from graphkiln.backends.cpu.contraction.masking import Masks
from graphkiln.backends.cpu.contraction.operands import Place
from graphkiln.backends.cpu.contraction.panels import Matrix, Span
from graphkiln.backends.cpu.contraction.plan import GemmPlan, Work
from graphkiln.backends.cpu.contraction.ragged import live_depth, live_rows
from graphkiln.backends.cpu.contraction.routines import Routine
from graphkiln.backends.cpu.contraction.stages import Stages
from graphkiln.backends.cpu.gemm_blocks import THREADS, Gemm
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of, minimum, of_atom, product
from graphkiln.tile.program import Buffer, Constant, Index, Load, Program, Reduction, Store, Value, When


class _Generator:
    def __init__(self, plan: GemmPlan) -> None:
        self._plan = plan
        self._lookahead, self.calls = Lookahead(plan), DotCalls(plan)

    def build(self) -> None:
        plan = self._plan
        program, blocks = plan.program, plan.blocks
        stages = Stages(
            program, product(plan.grid), plan.passes, plan.may_split, of_atom(THREADS) if blocks.gemm else 1
        )
        with program.loop(stages.trips, plan.passes) as trip:
            number, later_unit, later_number = stages.step(trip)
            work, following = plan.work_of(stages.unit, number), plan.work_of(later_unit, later_number)
            work = work._replace(depth=live_depth(plan, work.batch, work.depth))
            if not (live := live_rows(plan, work.batch, work.rows)):
                self._add_pass(stages, trip, number, work, following)
                return
            self.calls.has_any_height = True
            with program.inside(When(Index(0) < Index(live.length))):
                self._add_pass(stages, trip, number, work._replace(rows=live), following)
            masked = Span(live.first + live.length, work.rows.length - live.length)
            with program.inside(When(stages.ends_sum(trip))), self._cells(masked, work.columns, blocks.rows) as (i, j):
                self._add_epilogue(work.batch, masked.first + i, work.columns.first + j, Constant(0, plan.dtype))

    def _add_pass(self, stages: Stages, trip: Size, number: Size, work: Work, following: Work) -> None:
        """Multiplies one block of the depth. The last pass runs the epilogue on each panel."""
        plan, (batch, rows, columns, depth) = self._plan, work
        program, blocks, stride, passes = plan.program, plan.blocks, plan.packer.padded_width, plan.passes
        panel_count = 1 if passes == 1 else ceil_divide(blocks.height, plan.height)
        partial = program.scratch(plan.dtype, panel_count * plan.height * stride)
        right = plan.right_panels(batch, columns, depth)
        last = self._last_panel(work) if plan.packs_last_panel else None
        for word, value in enumerate((0, blocks.columns) * 2):  # Nothing is checked yet, and no panel is masked.
            program.add(Store(plan.notes, word, Index(value)))
        with self._left_panels(batch, rows, depth) as (panel, left):
            totals = Matrix((partial, 0 if passes == 1 else (panel.first - rows.first) * stride), stride)
            if passes == 1 and plan.skips_zeros and plan.roles.batch:
                self._note_masked_panels(batch, panel, columns)
            is_last = stages.ends_sum(trip)
            with stages.multiplying():
                wanted, counts = self._lookahead.prefetches(work, following, panel, is_last)
                later, rate = self._lookahead.later_right(work, following, panel, right)
                numbers = [depth.length, trip, *counts, rate]
                self.calls.multiply(left, (right, last), later, totals, wanted, work._replace(rows=panel), numbers)
            if plan.may_split:
                self._exchange_passes(stages, number, totals, panel, columns)
            with program.inside(When(is_last)), self._cells(panel, columns) as (i, j):
                self._add_epilogue(batch, panel.first + i, columns.first + j, Load(*totals.shifted(i * stride + j)))

    def _add_epilogue(self, batch: Size, row: Size, column: Size, total: Value) -> None:
        for statement in self._plan.epilogue(batch, row, column, total):
            self._plan.program.add(statement)

    @contextmanager
    def _cells(self, rows: Span, columns: Span, most_rows: int = 0) -> Iterator[tuple[Size, Size]]:
        plan = self._plan
        with (
            plan.program.loop(rows.length, most_rows or plan.height) as i,
            plan.program.loop(columns.length, plan.blocks.columns, tiled=True) as j,
        ):
            yield i, j

    def _exchange_passes(self, stages: Stages, number: Size, totals: Matrix, rows: Span, columns: Span) -> None:
        """A pass that is a unit of its own leaves its sums in the shared buffer, and the last stage adds them up."""
        plan = self._plan
        program, body, area = plan.program, plan.elements.body, plan.rows * plan.columns
        shared = Buffer(plan.dtype, plan.passes * area, len(body.parameters) + len(body.outputs))

        def places(number: Size, i: Size, j: Size) -> tuple[Place, Place]:
            position = number * area + (rows.first + i) * plan.columns + columns.first + j
            return totals.shifted(i * totals.stride + j), (shared, position)

        with program.inside(When(stages.is_lone_pass)), self._cells(rows, columns) as cell:
            own, common = places(number, *cell)
            program.add(Store(*common, Load(*own)))
        with program.inside(When(stages.is_adding)), self._cells(rows, columns) as cell:
            first, *others = (Load(*places(earlier, *cell)[1]) for earlier in range(hint_of(plan.passes)))
            program.add(Store(*places(0, *cell)[0], sum(others, start=first)))

    def _note_masked_panels(self, batch: Size, rows: Span, columns: Span) -> None:
        """Tells the dot routine where the columns begin that a mask hides from all of these rows."""
        plan = self._plan
        program, masks = plan.program, Masks(plan.elements.body, plan.node)
        if not masks:
            return

        def is_hidden(row: int, column: Size) -> Value:
            last = rows.first + minimum(row, rows.length - 1)
            return masks.hide(plan.elements, plan.position(batch, last, columns.first + column))

        over = program.range(columns.length, plan.blocks.columns, tiled=True)
        hidden = functools.reduce(operator.and_, (is_hidden(row, over.index) for row in range(plan.height)))
        panels = hidden.select(Constant(0, DType.I32), Index(over.index // plan.panel_width + 1, DType.I32))
        program.add(Store(plan.notes, 1, Index(plan.blocks.columns)))
        with program.inside(When(is_hidden(plan.height - 1, columns.length - 1))):
            program.add(Store(plan.notes, 1, Reduction("max", panels, over).cast(DType.I64)))

    @contextmanager
    def _left_panels(self, batch: Size, rows: Span, depth: Span) -> Iterator[tuple[Span, Matrix]]:
        plan = self._plan
        if plan.is_indirect:
            with plan.packer.blocks_of(rows, plan.height, plan.blocks.rows) as (_, panel):
                most = plan.height, plan.blocks.depth
                yield panel, address_table(plan.program, plan.left, batch, panel, depth, most)
        else:
            with plan.packer.left_panels(plan.left, batch, rows, depth, plan.left_in_place) as packed:
                yield packed

    def _last_panel(self, work: Work) -> Matrix:
        plan = self._plan
        whole = work.columns.length // plan.panel_width * plan.panel_width
        rest = Span(work.columns.first + whole, work.columns.length - whole)
        with plan.program.inside(When(Index(0) < Index(rest.length))):
            return plan.packer.right_panels(plan.right, work.batch, rest, work.depth)


def contraction_program(body: Graph, node: Node, cpu: Cpu) -> tuple[Program, list[Routine], Gemm | None]:
    """With a `Gemm`, the kernel takes the shared scratch as a last buffer, and `BLOCK_SIZES` as its last sizes."""
    generator = _Generator(plan := GemmPlan(body, node, cpu))
    generator.build()
    return plan.program, [*generator.calls.routines, *plan.packer.routines], plan.blocks.gemm
