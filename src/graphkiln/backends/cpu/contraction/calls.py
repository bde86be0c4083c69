"""Calls the variant of the dot routine that suits a panel's height and width."""

import itertools

from graphkiln.backends.cpu.contraction.dot import Dot
from graphkiln.backends.cpu.contraction.lookahead import Lookahead
from graphkiln.backends.cpu.contraction.microkernels import Engine
from graphkiln.backends.cpu.contraction.operands import Place
from graphkiln.backends.cpu.contraction.panels import Matrix
from graphkiln.backends.cpu.contraction.plan import GemmPlan, Work
from graphkiln.backends.cpu.contraction.routines import Routine
from graphkiln.backends.cpu.contraction.zeros import NOTE_WORDS
from graphkiln.ir import DType
from graphkiln.ir.symbolic import Size, at_most, ceil_divide, divides
from graphkiln.tile.program import Index, Intrinsic, When


class DotCalls:
    def __init__(self, plan: GemmPlan) -> None:
        self._plan = plan
        self.routines: dict[Routine, None] = {}
        self.has_any_height = False  # Data decides where the rows end.
        self._rates = Lookahead(plan).prefetch_rates

    def _scales(self, work: Work, column: Size) -> list[Place]:
        """Where the scales and offsets of a tile of a block-scaled contraction start."""
        plan = self._plan
        left_scales, right_scales, *offsets = plan.node.inputs[2:]
        block = work.depth.first // plan.scale_block
        of_left = [plan.place(node, work.rows.first, block) for node in (left_scales, *offsets)]
        return [of_left[0], plan.place(right_scales, block, work.columns.first + column), *of_left[1:]]

    def _heights(self, step: int) -> list[int]:
        """How many rows a panel can have, rounded up to a multiple of the step."""
        plan = self._plan
        heights = set(range(plan.height + 1))
        if isinstance(plan.rows, int) and not self.has_any_height:
            talls = {tall for block in plan.blocks.heights for tall in (min(block, plan.rows), plan.rows % block)}
            heights = {height for tall in talls for height in (min(tall, plan.height), tall % plan.height)}
        return sorted({height + -height % step for height in heights} - {0}, reverse=True)

    def _routine(self, height: int, vectors: int, fetches: int, is_packed: bool) -> Dot:
        plan = self._plan
        scaling = plan.node.inputs[2:]
        return Dot(
            plan.microkernel,
            height,
            vectors,
            packed=not plan.left.runs_along_depth,
            in_place=(plan.right_in_place or plan.right_staged) and not is_packed,
            skips_zeros=plan.skips_zeros and height == plan.height,
            fetches=fetches * (not is_packed),
            strided=plan.left_in_place,
            ragged=not divides(plan.group, plan.depth),
            run=(plan.left.run or 0) * plan.is_indirect,
            block=plan.scale_block,
            scale=scaling[1].dtype if scaling else DType.F32,
            has_offsets=len(scaling) > 2,
        )

    def multiply(
        self,
        left: Matrix,
        rights: tuple[Matrix, Matrix | None],
        later: Matrix,
        totals: Matrix,
        wanted: Place,
        work: Work,
        rest: list[Size],
    ) -> None:
        """Calls the routine for this many rows, and a narrower one for a short last panel, which may lie apart."""
        plan = self._plan
        right, apart = rights
        panel, rows, width = plan.panel_width, work.rows.length, work.columns.length
        widths_differ = not (divides(panel, plan.blocks.width) or at_most(plan.columns, plan.blocks.width))
        last = 0 if widths_differ or not isinstance(plan.columns, int) else -(-(plan.columns % panel) // plan.lanes)
        last = last or plan.microkernel.vectors * bool(apart)
        whole = width // panel if last else ceil_divide(width, panel)
        parts: list[tuple[int, Size, Size]] = [
            (plan.microkernel.vectors, 0, whole),
            (last, whole, ceil_divide(width, panel) - whole),
        ]
        is_amx = plan.microkernel.engine is Engine.AMX
        step = plan.lanes if is_amx else 1  # A tile is as high as it is wide.
        variants = [(height, *rate) for height in self._heights(step) for rate in self._rates(height)]
        for (height, fetches, lowest, highest), (part, (vectors, skipped, count)) in itertools.product(
            variants, enumerate(parts)
        ):
            if count == 0:
                continue
            matrix = apart if part and apart else right
            self.routines[routine := self._routine(height, vectors, fetches, matrix is apart)] = None
            offset = 0 if matrix is apart else skipped * (panel if routine.in_place else right.stride)
            addresses = [left.corner, matrix.shifted(offset), totals.shifted(skipped * panel), wanted]
            addresses += [later.shifted(offset), (plan.notes, part * NOTE_WORDS)]
            numbers = [left.stride_bytes, matrix.stride_bytes, totals.stride_bytes, count, *rest, *[rows] * is_amx]
            if plan.scale_block:
                addresses += self._scales(work, skipped * panel)
                numbers.append(plan.depth // plan.scale_block)
            suits = Index(ceil_divide(rows, step) * step).equals(height)
            if len(self._rates(height)) > 1:
                suits &= (Index(lowest) <= Index(plan.blocks.height)) & (Index(plan.blocks.height) <= highest)
            with plan.program.inside(When(suits)):
                plan.program.add(Intrinsic(routine.name, addresses, numbers))
