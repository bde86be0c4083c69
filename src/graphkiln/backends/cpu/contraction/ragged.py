"""Ragged batches: finds, for one matrix of a batch, how many leading rows or terms of the sum matter.

Rows end where the epilogue's mask does. The sum ends where the masks of both operands do, since only zeros follow.
"""

from graphkiln.backends.cpu.contraction.masking import Masks
from graphkiln.backends.cpu.contraction.panels import Span
from graphkiln.backends.cpu.contraction.plan import GemmPlan
from graphkiln.ir import DType
from graphkiln.ir.symbolic import Size, ceil_divide, maximum, minimum
from graphkiln.tile.program import Apply, Constant, Index, Range, Value


def _bound(condition: Value, index: Range, other: Range) -> Value | None:
    """The `n` of `index < n`, if it is the same throughout the matrix."""
    match condition:
        case Apply(op="lt", operands=(Index(positions=(position,), dtype=DType.I64), bound)):
            return bound if position == index.index and bound.free.isdisjoint((index.symbol, other.symbol)) else None
    return None


def _zero_from(term: Value, index: Range, other: Range) -> Value | None:
    match term:
        case Apply(op="cast", operands=(inner,)):
            return _zero_from(inner, index, other)
        case Apply(op="select", operands=(condition, _, Constant(number=0))):
            return _bound(condition, index, other)
    return None


def _leading(plan: GemmPlan, span: Span, bound: Value, extent: Size, multiple: int, most: int) -> Span:
    clamped = Apply("max", [Apply("min", [bound, Index(extent)]), Constant(0, DType.I64)])
    stop = ceil_divide(plan.program.indirect(clamped, extent + 1), multiple) * multiple
    return Span(span.first, plan.program.computed_once(minimum(span.length, maximum(stop - span.first, 0)), most))


def live_rows(plan: GemmPlan, batch: Size, rows: Span) -> Span | None:
    if not plan.roles.batch or plan.prepacked:
        return None
    row, column = map(plan.program.range, (plan.rows, plan.columns))
    position = plan.position(batch, row.index, column.index)
    conditions = Masks(plan.elements.body, plan.node).conditions(plan.elements, position)
    bound = next(filter(None, (_bound(condition, row, column) for condition in conditions)), None)
    return _leading(plan, rows, bound, plan.rows, 1, plan.blocks.rows) if bound else None


def live_depth(plan: GemmPlan, batch: Size, depth: Span) -> Span:
    if not plan.roles.batch or plan.prepacked or plan.left.run or plan.right.run:
        return depth
    row, column, k = map(plan.program.range, (plan.rows, plan.columns, plan.depth))
    sides = (plan.left, row), (plan.right, column)
    left, right = (_zero_from(operand.element(batch, outer.index, k.index), k, outer) for operand, outer in sides)
    if not (left and right):
        return depth
    return _leading(plan, depth, Apply("max", [left, right]), plan.depth, plan.group, plan.blocks.depth)
