"""Decides what a GEMM's inner loop prefetches: the next operands, and the epilogue's cache lines."""

import itertools

from graphkiln.backends.cpu.contraction.dot import STEPS_PER_PREFETCH
from graphkiln.backends.cpu.contraction.microkernels import Engine
from graphkiln.backends.cpu.contraction.operands import Operand, Place
from graphkiln.backends.cpu.contraction.panels import PANELS_PACKED_TOGETHER, Matrix, Span
from graphkiln.backends.cpu.contraction.plan import GemmPlan, Work
from graphkiln.backends.cpu.contraction.prefetch import Access, PrefetchList, accesses_in
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, hint_of, maximum, minimum
from graphkiln.tile.program import ALIGNMENT, Constant, Index, Value, When

_STREAMED_AHEAD = 32  # rows
_NEAR_BYTES = 8192


class Lookahead:
    def __init__(self, plan: GemmPlan) -> None:
        self._plan = plan
        self._low = range(0) if plan.microkernel.engine is Engine.AMX else range(3, plan.height * 3 // 2 + 1)  # rows

    def prefetches(self, work: Work, following: Work, panel: Span, is_last: Value) -> tuple[Place, list[Size]]:
        """The next rows of the left operand, a share of the next right block, and this panel's epilogue."""
        plan = self._plan
        program, blocks, left, right, height = plan.program, plan.blocks, plan.left, plan.right, plan.height
        width, depth = min(blocks.columns, hint_of(plan.columns)), min(blocks.depth, hint_of(plan.depth))
        tall: Size = min(blocks.rows, hint_of(plan.rows))
        wide: Size = width
        if blocks.gemm:
            tall, wide, width = minimum(blocks.height, plan.rows), minimum(blocks.width, plan.columns), blocks.columns
        per_panel = depth // plan.group // STEPS_PER_PREFETCH * plan.microkernel.prefetches
        capacities = (ceil_divide(columns, plan.panel_width) * per_panel for columns in (wide, width))
        wanted = PrefetchList(program, *capacities)
        number = (panel.first - work.rows.first) // plan.height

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
        if not plan.prepacked:
            block = Span(following.columns.first, wide), Span(following.depth.first, depth)
            add(right, following.batch, *block, number, maximum(tall // height, 1))
        always, nothing = wanted.length, Constant(0, plan.dtype)
        with program.inside(When(is_last)):
            wanted.add_block(
                plan.height,
                wide,
                lambda i, j: accesses_in(
                    [], plan.epilogue(work.batch, panel.first + i, work.columns.first + j, nothing)
                ),
            )
        count = program.indirect(is_last.select(Index(wanted.length), Index(always)), wanted.limit + 1)
        return (wanted.buffer, 0), [count, always]

    def later_right(self, work: Work, following: Work, panel: Span, right: Matrix) -> tuple[Matrix, Size]:
        """What the routine fetches of the right operand on its own: a corner, and its last number."""
        if self._plan.prepacked:
            return self._later_weights(work, following, panel, right)
        return right, self._bytes_ahead(right) if self._plan.is_streamed else 0

    def _later_weights(self, work: Work, following: Work, panel: Span, right: Matrix) -> tuple[Matrix, Size]:
        """Each panel of rows fetches its share of every panel of the next block: where it starts, and its rate.

        The first panel of a low block has too little arithmetic to hide that, and fetches just ahead of its own loads.
        """
        plan = self._plan
        later = plan.right_panels(following.batch, following.columns, following.depth)
        shares = maximum(ceil_divide(work.rows.length - 1, plan.height), 1)
        stored = work.depth.length * plan.panel_width // (1 + plan.microkernel.nibbles)
        skipped = (panel.first - work.rows.first) // plan.height * (stored // shares)
        (buffer, far), rate = later.shifted(skipped), ceil_divide(plan.microkernel.step_bytes, shares)
        _, near = right.shifted(_NEAR_BYTES // plan.microkernel.right.itemsize)
        low, reach = self._low, work.rows.length + self._low.stop * (panel.first - work.rows.first)
        is_near = minimum(maximum(minimum(reach - low.start + 1, low.stop - reach), 0), 1)
        corner = buffer, far + is_near * (near - far)
        return Matrix(corner, later.stride), rate + is_near * (plan.microkernel.step_bytes - rate)

    def _bytes_ahead(self, right: Matrix) -> Size:
        """To the next panel, or to later rows of the only one."""
        plan = self._plan
        is_narrow = at_most(plan.columns, plan.panel_width)
        return _STREAMED_AHEAD * right.stride_bytes if is_narrow else plan.microkernel.step_bytes

    def _fetches(self, block_height: int) -> int:
        """Enough to touch every line. For fewer rows than a low block's, the CPU's own prefetcher has to help.

        Nibbles take long enough to unpack that all of their lines can be fetched.
        """
        plan = self._plan
        if plan.is_streamed:
            return 1
        is_rounded_up = not isinstance(plan.rows, int) and block_height > plan.height
        is_low = block_height - (plan.height - 1) * is_rounded_up in self._low
        shares = 1 if is_low else max(-((1 - block_height) // plan.height), 2 - plan.microkernel.nibbles)
        return -(-STEPS_PER_PREFETCH * plan.microkernel.step_bytes // (ALIGNMENT * shares)) if plan.prepacked else 0

    def prefetch_rates(self, height: int) -> list[tuple[int, int, int]]:
        """For panels of this height: a routine's `fetches`, and the range of block heights that it serves."""
        plan = self._plan
        is_open, tallest = not isinstance(plan.rows, int), plan.blocks.rows
        fewest, most = self._fetches(tallest if is_open else min(tallest, hint_of(plan.rows))), self._fetches(height)
        if height < plan.height:
            return [(most if is_open else fewest, 0, tallest)]

        def rate(block_height: int) -> int:
            needed = self._fetches(block_height)
            return fewest if needed <= fewest or block_height == tallest else min(1 << (needed - 1).bit_length(), most)

        runs = [(fetches, [*run]) for fetches, run in itertools.groupby(plan.blocks.heights, rate)]
        return [(fetches, run[0], run[-1]) for fetches, run in runs]
