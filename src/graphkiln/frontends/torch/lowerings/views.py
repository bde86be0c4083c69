"""Ops whose results share their operand's storage. Any view that is not listed is read through its strides."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.aten.schemas import Overload
from graphkiln.frontends.torch.lowerings.registry import Lowering, fit, overloads_named, register_in
from graphkiln.ir import Node, ops
from graphkiln.ir.library import indexing
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, maximum, minimum

# Each takes the results' layouts and the op's arguments, and gives one view for each result.


class View(NamedTuple):
    """How a view is read from its base, and how a write to it changes the base."""

    read: Callable[[Node], Node]
    write: Callable[[Node, Node], Node]  # (the old whole, the new part) -> the new whole
    may_repeat: bool = False  # Several of its elements may be one in memory.


def reshaped(shape: Shape) -> View:
    return View(lambda x: ops.reshape(x, shape), lambda whole, part: ops.reshape(part, whole.shape))


def transposed(order: tuple[int, ...]) -> View:
    return View(lambda x: ops.transpose(x, order), lambda _, part: ops.transpose(part, ops.inverse_order(order)))


def scattered(read: Callable[[Node], Node]) -> View:
    """A view with no cheap inverse."""

    def write(whole: Node, part: Node) -> Node:
        positions = read(ops.reshape(ops.iota([whole.numel]), whole.shape))
        flat = [ops.reshape(x, [x.numel]) for x in (whole, positions, part)]
        return ops.reshape(indexing.put_rows(*flat), whole.shape)

    return View(read, write, may_repeat=True)


VIEWS: dict[Overload, Callable[..., Sequence[View]]] = {}


@functools.cache
def is_view(op: Overload) -> bool:
    return op in VIEWS or bool(getattr(op, "is_view", False))


def _views(names: str) -> Callable[[Lowering], Lowering]:
    return register_in(VIEWS, overloads_named(names))


def resolved_start(start: Size | None, size: Size) -> Size:
    """Where a Python slice begins."""
    if start is None:
        return 0
    if at_most(0, start):
        return minimum(start, size)
    if at_most(start, -1):
        return maximum(start + size, 0)
    return minimum(maximum(start + size * minimum(maximum(-start, 0), 1), 0), size)


def slice_length(start: Size | None, end: Size | None, step: Size, size: Size) -> Size:
    stop = size if end is None or end == sys.maxsize else resolved_start(end, size)
    return ceil_divide(maximum(stop - resolved_start(start, size), 0), step)


def sliced(axis: int, start: Size, count: Size, step: Size = 1) -> View:
    def read(x: Node) -> Node:
        return ops.narrow(x, axis, start, count, step)

    def write(whole: Node, part: Node) -> Node:
        if (start, count, step) == (0, whole.shape[axis], 1):
            return part
        assert isinstance(step, int)
        part = fit(part, (*whole.shape[:axis], part.shape[axis], *whole.shape[axis + 1 :]))
        after = whole.rank - axis - 1
        return ops.place(whole, part, [*[0] * axis, start, *[0] * after], [*[1] * axis, step, *[1] * after])

    return View(read, write) if isinstance(step, int) else scattered(read)


def selected(x: Node, dim: int, index: Size) -> View:
    axis, size = dim % x.rank, x.shape[dim]
    start = index if at_most(0, index) else index + size if at_most(index, -1) else index % size
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return View(
        lambda whole: ops.remap(whole, before + after, lambda *at: (*at[:axis], start, *at[axis:])),
        lambda whole, part: sliced(axis, start, 1).write(whole, ops.reshape(part, (*before, 1, *after))),
    )


def picked(axis: int, index: Node) -> View:
    """Selects by a scalar in the graph."""

    def write(whole: Node, part: Node) -> Node:
        row = ops.reshape(part, (*whole.shape[:axis], 1, *whole.shape[axis + 1 :]))
        return ops.select(ops.iota(whole.shape, axis).equals(index), row, whole)

    return View(lambda whole: indexing.take(whole, index, axis), write)


@_views("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach.default lift_fresh")
def _reshape(results: list[Layout], *_: Any) -> list[View]:
    return [reshaped(results[0].shape)]


@_views("view.dtype")
def _reinterpret(results: list[Layout], x: Node, _: Any) -> list[View]:
    dtype = results[0].dtype
    if dtype.bits != x.dtype.bits:
        raise Unsupported("a view as a dtype of another width is not supported")
    return [View(lambda whole: ops.bitcast(whole, dtype), lambda whole, part: ops.bitcast(part, whole.dtype))]


@_views("permute")
def _permute(results: list[Layout], x: Node, dims: list[int]) -> list[View]:
    return [transposed(tuple(dim % x.rank for dim in dims))]


@_views("transpose.int t")
def _swap(results: list[Layout], x: Node, first: int = 0, second: int = -1) -> list[View]:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return [transposed(tuple(order))]


@_views("expand")
def _expand(results: list[Layout], x: Node, *_: Any) -> list[View]:
    shape = results[0].shape
    return [reshaped(shape) if results[0].tensor.numel == x.numel else scattered(lambda x: fit(x, shape))]


@_views("slice.Tensor")
def _slice(results: list[Layout], x: Node, dim: int, start: Size | None, _: Any, step: Size) -> list[View]:
    return [sliced(dim % x.rank, resolved_start(start, x.shape[dim]), results[0].shape[dim], step)]


@_views("select.int")
def _select(results: list[Layout], x: Node, dim: int, index: Size) -> list[View]:
    return [selected(x, dim, index)]


@_views("unbind.int")
def _unbind(results: list[Layout], x: Node, dim: int) -> list[View]:
    return [selected(x, dim, index) for index in range(len(results))]


@_views("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(results: list[Layout], x: Node, _: Any, dim: int) -> list[View]:
    views = []
    start: Size = 0
    for result in results:
        views.append(sliced(dim % x.rank, start, result.shape[dim]))
        start += result.shape[dim]
    return views
