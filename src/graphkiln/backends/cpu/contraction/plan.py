"""The decisions behind one GEMM kernel: its microkernel, how it reads each operand, and its blocks."""

import math
from typing import NamedTuple

from graphkiln.backends.cpu.contraction.blocking import Problem, plan_blocks
from graphkiln.backends.cpu.contraction.indirection import suits_indirection
from graphkiln.backends.cpu.contraction.microkernels import Engine, choose_microkernel, widening_microkernel
from graphkiln.backends.cpu.contraction.operands import Operand, Place, probe
from graphkiln.backends.cpu.contraction.panels import Matrix, Packer, Span, block_of
from graphkiln.backends.cpu.contraction.prefetch import accesses_in
from graphkiln.backends.cpu.contraction.zeros import NOTE_WORDS
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.packed import panel_memory, panels_of
from graphkiln.ir.ops.quantized import DECODE, NIBBLES
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, divides, hint_of, maximum, product, terms_of
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Apply, FlushingCast, Load, Program, Statement, Value, bounded

_SHALLOWEST_SEARCHED = 64  # Looking for zeros costs a shallower product more than it can save.
_TOO_SHALLOW_TO_PREFETCH = 96  # The inner loop has no time for the lines of the result.
_MOST_STREAMING_ROWS = 16


class Work(NamedTuple):
    """One pass of one unit."""

    batch: Size
    rows: Span
    columns: Span
    depth: Span


class GemmPlan:
    def __init__(self, body: Graph, node: Node, cpu: Cpu) -> None:
        self.program = Program()
        self.elements = Elements(body, self.program)
        self.node, self.dtype = node, node.dtype
        roles = self.roles = roles_of(node)
        batch, self.rows, self.columns, self.depth = map(roles.extent, roles[:4])
        panels = panels_of(node)
        self.prepacked, self.panels = bool(panels), panels and panel_memory(panels)
        self._sides = (0, 1) if roles.columns[0] in node.attrs["right"] else (1, 0)
        self.scale_block = node.attrs.get("block", 0)
        left_dtype, right_dtype = (node.inputs[side].dtype for side in self._sides)
        total = DType.I32 if self.scale_block else node.dtype
        nibbles = bool(panels and panels.inputs[0].op is NIBBLES)
        microkernel = self.microkernel = choose_microkernel(
            cpu,
            left_dtype,
            right_dtype,
            total,
            prepacked=self.prepacked,
            scaled=bool(self.scale_block),
            nibbles=nibbles,
        )
        is_streamed = self.is_streamed = self._streams_halves(cpu)
        if is_streamed:
            microkernel = self.microkernel = widening_microkernel(cpu, total, right_dtype)
        lanes = self.lanes = microkernel.lanes
        self.panel_width, self.height, self.group = microkernel.columns, microkernel.rows, microkernel.group
        left = self.left = self._operand(self._sides[0], roles.rows, microkernel.left)
        right = self.right = self._operand(self._sides[1], roles.columns, microkernel.right)
        # Packing a narrow matrix gains no locality, and pays only if it is read many times.
        self.left_in_place = (
            self.group == 1
            and not left.runs_along_depth
            and left.stride is not None
            and max(hint_of(left.stride), hint_of(self.columns)) <= 2 * self.panel_width
        )
        self.right_in_place = is_streamed or (
            self.group == 1
            and right.stride is not None
            and not right.runs_along_depth
            and self._fills_vectors()
            and hint_of(self.rows) <= self.height  # Packing pays as soon as a panel is read twice.
        )
        # The columns may end inside a vector, which must not be read whole. That panel is packed.
        self.packs_last_panel = is_streamed and not self._fills_vectors()
        self.is_indirect = microkernel.engine is not Engine.AMX and suits_indirection(
            left, self.program, self._axes(roles.rows), self.group
        )
        column_run = None if right.runs_along_depth else right.run
        self.right_staged = bool(column_run and column_run % self.panel_width)  # Its runs straddle panels.
        # With constant weights there are no gradients, and only padding is likely to be zero.
        self.skips_zeros = total.is_float and not (self.prepacked and left.stride is not None)
        self.skips_zeros &= bool(roles.batch) or hint_of(self.depth) >= _SHALLOWEST_SEARCHED
        self.skips_zeros &= not (self.left_in_place or self.is_indirect or is_streamed)
        self.skips_zeros &= microkernel.engine is not Engine.AMX
        depth_run = next((operand.run for operand in (left, right) if operand.runs_along_depth and operand.run), None)
        is_left_unmoved = self.is_indirect or (left.runs_along_depth and left.stride is not None)
        is_unmoved = self.right_in_place or self.prepacked
        problem = Problem(
            microkernel,
            batch,
            self.rows,
            self.columns,
            self.depth,
            row_multiple=max(
                (output.attrs["block"] for output in body.outputs if output.op is BLOCK_REDUCE), default=0
            ),
            column_multiple=column_run or self.panel_width,
            depth_multiple=math.lcm(depth_run or 32, self.group, self.scale_block or 1),
            left_cycles=0.1 if is_left_unmoved else 0.5 + left.cost / lanes / 2,
            right_cycles=0.05 if is_unmoved else 0.5 + 0.4 * right.runs_along_depth + right.cost / lanes / 2,
            prepacked=self.prepacked,
            is_scaled=bool(self.scale_block),
            is_decoded=node.inputs[self._sides[1]].op is DECODE,
        )
        blocks = self.blocks = plan_blocks(problem, cpu)
        self.packer = Packer(self.program, problem, blocks, depth_run, cpu)
        self.grid = batch, ceil_divide(self.rows, blocks.height), ceil_divide(self.columns, blocks.width)
        self.passes = maximum(1, ceil_divide(self.depth, blocks.depth))
        self.may_split = bool(blocks.gemm and blocks.gemm.pass_depth)
        self.notes = self.program.scratch(DType.I64, 2 * NOTE_WORDS)  # for whole panels, and for a short last one
        self.program.prefetches = not at_most(self.depth, _TOO_SHALLOW_TO_PREFETCH)
        if problem.is_decoded:
            self.program.streams = {buffer for buffer, _ in accesses_in([right.element(0, 0, 0)])}
        self.program.cycles = batch * self.rows * self.columns * self.depth // microkernel.multiply_adds_per_cycle

    def _streams_halves(self, cpu: Cpu) -> bool:
        """A few rows, such as one token's queries, read a matrix of halves where it lies, and widen it in registers."""
        dtype = self.node.inputs[self._sides[1]].dtype
        if self.prepacked or not dtype.is_half or not at_most(self.rows, _MOST_STREAMING_ROWS):
            return False
        self.lanes, self.group = cpu.lanes(self.dtype), 1
        right = self._operand(self._sides[1], self.roles.columns, dtype)
        return self.dtype is DType.F32 and right.stride is not None and not right.runs_along_depth

    def _fills_vectors(self) -> bool:
        return divides(self.lanes if isinstance(self.columns, int) else self.panel_width, self.columns)

    def _index(self, letters: str, parts: dict[str, Size]) -> Shape:
        """The index of a term, from a flat index for each group of letters."""
        found: dict[str, Size] = {}
        for group, position in parts.items():
            sizes = tuple(self.roles.sizes[letter] for letter in group)
            found |= zip(group, unflatten(bounded(position, product(sizes)), sizes), strict=True)
        return tuple(found[letter] for letter in letters)

    def _operand(self, side: int, own: str, dtype: DType) -> Operand:
        node, term, roles = self.node.inputs[side], self.node.attrs[("left", "right")[side]], self.roles

        def element(batch: Size, outer: Size, k: Size) -> Value:
            parts = {roles.batch: batch, own: outer, roles.summed: k}
            value = self.elements.at(node, self._index(term, parts)).cast(dtype)
            is_rounded = isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype is DType.F32
            return FlushingCast(value.operands[0]) if is_rounded and dtype is DType.BF16 and self.group > 1 else value

        if self.prepacked and side:
            return Operand(element, dtype, False, None, None, 0)
        return probe(element, self.program, self._axes(own), self.lanes)

    def _axes(self, own: str) -> tuple[Shape, Shape, Shape]:
        roles = self.roles
        batch, outer, depth = (tuple(map(roles.sizes.__getitem__, part)) for part in (roles.batch, own, roles.summed))
        return batch, outer, depth

    def place(self, node: Node, *index: Size) -> Place:
        element = self.elements.at(node, index)
        assert isinstance(element, Load), f"{node} is not in memory"
        return element.buffer, element.position

    def _block(self, extent: Size, side: Size, number: Size) -> Span:
        """If a call chooses the side, the start is one index times its known factor, which keeps addresses short."""
        first, length = span = block_of(Span(0, extent), side, number)
        if isinstance(side, int) or first == 0:
            return span
        ((_, multiple),) = terms_of(side)
        return Span(multiple * self.program.computed_once(first // multiple, (extent - 1) // multiple), length)

    def work_of(self, unit: Size, number: Size) -> Work:
        blocks = self.blocks
        batch, row_block, column_block = map(self.program.named, unflatten(unit, self.grid), self.grid)
        return Work(
            batch,
            self._block(self.rows, blocks.height, row_block),
            self._block(self.columns, blocks.width, column_block),
            block_of(Span(0, self.depth), blocks.depth, number),
        )

    def position(self, batch: Size, row: Size, column: Size) -> Size:
        roles, node = self.roles, self.node
        parts = {roles.batch: batch, roles.rows: row, roles.columns: column}
        return flatten(self._index(node.attrs["result"], parts), node.shape)

    def epilogue(self, batch: Size, row: Size, column: Size, total: Value) -> list[Statement]:
        elements, position = self.elements, self.position(batch, row, column)
        elements.give(self.node, total)
        return [elements.write(number, position, row, column) for number in range(len(elements.body.outputs))]

    def right_panels(self, batch: Size, columns: Span, depth: Span) -> Matrix:
        right = self.right
        if self.panels:
            word = depth.first // (self.group << self.microkernel.nibbles)
            corner = self.place(self.panels, batch, columns.first // self.panel_width, word, 0, 0)
            return Matrix(corner, product(self.panels.shape[2:]))
        if self.right_in_place and right.stride is not None:
            return Matrix(right.address(batch, columns.first, depth.first), right.stride)
        pack = self.packer.right_rows if self.right_staged else self.packer.right_panels
        return pack(right, batch, columns, depth)
