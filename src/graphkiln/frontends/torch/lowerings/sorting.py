"""Sorting, selection by rank, and binary search."""

import functools
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, at_least_1d, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic, indexing, sorting
from graphkiln.ir.symbolic import Size, at_most

_MOST_COMPARED = 64  # More members than this are sorted and searched.


def _as_rows(x: Node, dim: int) -> Node:
    """Swaps an axis with the last."""
    x = at_least_1d(x)
    order = list(range(x.rank))
    order[dim], order[-1] = order[-1], order[dim]
    return ops.transpose(x, order)


def _picked(context: Context, rows: Node, positions: Node, dim: int) -> list[Node]:
    """The values, and their positions."""
    return [
        ops.reshape(_as_rows(x, dim), context.shape) for x in (indexing.take_along_rows(rows, positions), positions)
    ]


@lowers("sort.default sort.stable")
def _sort(context: Context, x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Node]:
    rows = _as_rows(x, dim)
    return _picked(context, rows, sorting.sorting_order(context.effects, rows, descending), dim)


@lowers("topk")
def _top(context: Context, x: Node, count: Size, dim: int, largest: bool, _: bool) -> Any:
    if x.dtype is DType.BOOL:
        return NotImplemented
    rows = _as_rows(x, dim)
    return _picked(context, rows, sorting.sorting_order(context.effects, rows, largest, count), dim)


def _median(skips_nan: bool, context: Context, x: Node, dim: int | None = None, *_: Any) -> Any:
    """The lower of the two middle elements, or else the first NaN."""
    rows = ops.reshape(x, [x.numel]) if dim is None else _as_rows(x, dim)
    if x.dtype is DType.BOOL or not at_most(1, rows.shape[-1]):
        return NotImplemented
    numbers = ops.reduce("add", ops.cast(~arithmetic.is_nan(rows), DType.I64), [-1], keep_axes=True)
    place = (numbers - 1) / 2
    if not skips_nan:
        place = ops.select(numbers < ops.size_value(rows.shape[-1]), numbers, place)
    positions = indexing.take_along_rows(sorting.sorting_order(context.effects, rows), place)
    return _picked(context, rows, positions, dim or 0)


lowers("median.default median.dim")(functools.partial(_median, False))
lowers("nanmedian.default nanmedian.dim")(functools.partial(_median, True))


@lowers("searchsorted.Tensor")
def _search(
    context: Context, rows: Node, x: Node, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any
) -> Any:
    if rows.dtype is not x.dtype or x.dtype is DType.BOOL:
        return NotImplemented
    if side not in (None, "left", "right") or (right and side == "left"):
        return NotImplemented  # Eager raises.
    if sorter:
        context.effects.check(indexing.in_range(sorter, rows.shape[-1]), RuntimeError, "sorter index out of range")
        rows = indexing.take_along_rows(rows, sorter)
    return sorting.insertion_points(context.effects, wide(rows), wide(x), right or side == "right")


@lowers("bucketize.Tensor")
def _bucketize(context: Context, x: Node, boundaries: Node, **options: Any) -> Any:
    return _search(context, boundaries, x, **options) if boundaries.rank == 1 else NotImplemented


@lowers("isin.Tensor_Tensor")
def _is_in(context: Context, x: Node, members: Node, invert: bool = False, assume_unique: bool = False) -> Any:
    if x.dtype is not members.dtype or x.dtype is DType.BOOL:
        return NotImplemented
    x, members = wide(x), wide(ops.reshape(members, [members.numel]))
    if at_most(members.numel, _MOST_COMPARED):
        found = ops.reduce("max", indexing.along(members, 0, x.rank + 1).equals(x), [0])
    else:
        # NaN comes last, where it would mislead the search.
        members = indexing.take(members, sorting.sorting_order(context.effects, members), 0)
        keys = ops.select(arithmetic.is_nan(members), members.dtype.highest, members)
        places = sorting.insertion_points(context.effects, keys, x, after_equals=False)
        found = indexing.in_range(places, members.numel) & indexing.take(members, places, 0).equals(x)
    return ~found if invert else found
