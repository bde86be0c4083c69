"""Grouped matrix multiplications and triangular solves."""

from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, fit, lowers, lowers_foreign
from graphkiln.ir import Node, ops
from graphkiln.ir.library.linalg import grouped, triangular
from graphkiln.ir.symbolic import at_most, product


def _swapped(x: Node) -> Node:
    """Undoes a transpose, so that the stored order stays visible."""
    if x.rank == 3 and grouped.is_column_major(x):
        return x.inputs[0]
    return ops.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _groups(context: Context, ends: Node, x: Node) -> grouped.Groups:
    context.effects.check(ends >= grouped.group_starts(ends), RuntimeError, "the offsets of groups must rise from 0")
    return grouped.Groups(ends, x.shape[0])


def _matching(x: Node, axis: int, other: Node, other_axis: int) -> Node:
    """Sizes that are equal under a guard may differ in form."""
    return ops.reshape(x, (*x.shape[:axis], other.shape[other_axis], *x.shape[axis + 1 :]))


@lowers("_grouped_mm")
@lowers_foreign("transformers.grouped_mm_fallback.default")
def _grouped_matmul(context: Context, a: Node, b: Node, ends: Node | None, bias: Any = None, _: Any = None) -> Any:
    if bias or a.dtype is not b.dtype or not (ends and at_most(1, ends.numel)):
        return NotImplemented
    if a.rank == 3:
        return _swapped(_grouped_matmul(context, _swapped(b), _swapped(a), ends))
    if b.rank == 3:
        return _groups(context, ends, a).matmul(_matching(a, 1, b, 1), b)
    return _groups(context, ends, b).summed_outer_products(_matching(_swapped(a), 0, b, 0), b)


@lowers_foreign("transformers.grouped_mm_fallback_backward.default")
def _grouped_matmul_backward(context: Context, x: Node, matrices: Node, ends: Node, grad: Node) -> Any:
    groups, grad = _groups(context, ends, x), fit(grad, (x.shape[0], matrices.shape[2]))
    to_x = groups.matmul(grad, _swapped(matrices))
    if grouped.is_column_major(matrices):
        return to_x, _swapped(groups.summed_outer_products(grad, x))
    return to_x, groups.summed_outer_products(x, grad)


@lowers("linalg_solve_triangular")
def _solve_triangular(
    context: Context, a: Node, b: Node, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    order, batch = a.shape[-1], context.shape[:-2]
    is_small = isinstance(order, int) and 0 < order <= triangular.LARGEST_ORDER
    if not is_small or a.dtype is not b.dtype or a.dtype.is_half or not a.dtype.is_float:
        return NotImplemented
    a = ops.reshape(fit(a, (*batch, order, order)), (product(batch), order, order))
    b = ops.reshape(fit(b, context.shape), (product(batch), *context.shape[-2:]))
    if left:
        return ops.reshape(triangular.solve(a, b, upper, unitriangular), context.shape)
    return ops.reshape(_swapped(triangular.solve(_swapped(a), _swapped(b), not upper, unitriangular)), context.shape)


@lowers("triangular_solve")
def _solve_triangular_legacy(context: Context, b: Node, a: Node, upper: bool, transposes: bool, unit: bool) -> Any:
    used = _swapped(a) if transposes else a
    solutions = _solve_triangular(context, used, b, upper=upper != transposes, unitriangular=unit)
    return solutions if solutions is NotImplemented else (solutions, a)
