"""Gathers and scatters. Each checks its indices, and raises the exception that eager does."""

import functools
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import (
    Context,
    Number,
    Operand,
    at_least_1d,
    fit,
    lowers,
    overflows,
    wide,
)
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import indexing
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.ops.views import BROADCAST
from graphkiln.ir.symbolic import Shape, Size, product

_COMBINERS = {
    "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min",
}  # fmt: skip


def checked_index(context: Context, index: Node, size: Size, error: type[Exception], wraps: bool = False) -> Node:
    index = ops.cast(index, DType.I64)
    index = indexing.from_the_end(index, size) if wraps else index
    bound = f" with size {size}" if isinstance(size, int) else ""
    context.effects.check(indexing.in_range(index, size), error, f"index out of range for a dimension{bound}")
    return index


def _flat(x: Node) -> Node:
    return ops.reshape(x, [x.numel])


@lowers("embedding")
def _embedding(context: Context, table: Node, ids: Node, *_: Any) -> Node:
    return indexing.take(table, checked_index(context, ids, table.shape[0], IndexError), 0)


@lowers("embedding_dense_backward")
def _embedding_backward(context: Context, grad: Node, ids: Node, rows: Size, padding: Size, scaled: bool) -> Node:
    ids = _flat(ops.cast(ids, DType.I64))
    targets = ids if padding == -1 else ops.select(ids.equals(ops.size_value(padding)), -1, ids)
    total = ops.scatter_reduce("add", ops.reshape(wide(grad), (ids.numel, grad.shape[-1])), targets, rows)
    if not scaled:
        return total
    counts = ops.scatter_reduce("add", ops.constant(1, total.dtype, (ids.numel, 1)), targets, rows)
    return total / ops.elementwise("max", counts, 1)


@lowers("index_select.default")
def _index_select(context: Context, x: Node, dim: int, index: Node) -> Node:
    x = at_least_1d(x)
    error = RuntimeError if dim % x.rank == 1 else IndexError  # Eager has a separate kernel for this axis.
    taken = indexing.take(x, checked_index(context, _flat(index), x.shape[dim], error), dim % x.rank)
    return ops.reshape(taken, context.shape)


@lowers("take")
def _take(context: Context, x: Node, index: Node) -> Node:
    return indexing.take(_flat(x), checked_index(context, index, x.numel, IndexError, wraps=True), 0)


@lowers("put.default")
def _put(context: Context, x: Node, index: Node, source: Node, accumulate: bool) -> Node:
    targets = checked_index(context, _flat(index), x.numel, IndexError, wraps=True)
    rows = ops.reshape(source, targets.shape)
    return ops.reshape(_scatter_rows(_flat(x), targets, rows, "add" if accumulate else None), x.shape)


@lowers("gather.default")
def _gather(context: Context, x: Node, dim: int, index: Node, **_: Any) -> Node | None:
    if 0 in index.shape:
        return None
    x, index = at_least_1d(x), at_least_1d(index)
    picks: list[Node | int] = list(range(x.rank))
    picks[dim] = checked_index(context, index, x.shape[dim], RuntimeError)
    return ops.reshape(ops.gather(x, picks, index.shape), context.shape)


class _Selection:
    """Indexing by a list of integer tensors and None, as in `x[rows, :, columns]`."""

    def __init__(self, context: Context, x: Node, indices: list[Node | None], error: type[Exception]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index}
        self.axes, self.other_axes = list(given), [axis for axis in range(x.rank) if axis not in given]
        self.index_shape = ops.broadcast_shapes(*(index.shape for index in given.values()))
        self.indices = [
            fit(checked_index(context, index, x.shape[axis], error, wraps=True), self.index_shape)
            for axis, index in given.items()
        ]
        # The indices' axes take the place of adjacent indexed axes, and otherwise come first.
        self.start = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.rest: Shape = tuple(x.shape[axis] for axis in self.other_axes)
        self.shape = (*self.rest[: self.start], *self.index_shape, *self.rest[self.start :])
        self.index_axes = range(self.start, self.start + len(self.index_shape))
        self.rest_axes = [axis for axis in range(len(self.shape)) if axis not in self.index_axes]

    def read(self, x: Node) -> Node:
        picks: dict[int, Node | int] = dict(zip(self.other_axes, self.rest_axes, strict=True))
        for axis, index in zip(self.axes, self.indices, strict=True):
            picks[axis] = indexing.along(index, self.start, len(self.shape))
        return ops.gather(x, [picks[axis] for axis in range(x.rank)], self.shape)

    def write(self, x: Node, values: Node, combiner: str | None) -> Node:
        order, sizes = self.axes + self.other_axes, tuple(x.shape[axis] for axis in self.axes)
        targets = _flat(indexing.flat_positions(self.indices, sizes))
        values = ops.reshape(values, values.shape[max(values.rank - len(self.shape), 0) :])
        values = ops.transpose(fit(values, self.shape), [*self.index_axes, *self.rest_axes])
        base = ops.reshape(ops.transpose(x, order), (product(sizes), *self.rest))
        result = _scatter_rows(base, targets, ops.reshape(values, (targets.numel, *self.rest)), combiner)
        return ops.transpose(ops.reshape(result, sizes + self.rest), ops.inverse_order(order))


def _scatter_rows(base: Node, targets: Node, rows: Node, combiner: str | None) -> Node:
    if combiner is None:
        return indexing.put_rows(base, targets, ops.cast(rows, base.dtype))
    return indexing.combine_rows(combiner, wide(base), targets, ops.cast(rows, base.dtype.widened))


def _has_mask(indices: list[Node | None]) -> bool:
    return any(index and index.dtype in (DType.BOOL, DType.U8) for index in indices)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(context: Context, x: Node, indices: list[Node | None]) -> Any:
    return NotImplemented if _has_mask(indices) else _Selection(context, x, indices, IndexError).read(x)


@lowers("index_put.default _unsafe_index_put _index_put_impl")
def _index_put(context: Context, x: Node, indices: list[Any], values: Node, accumulate: bool, *_: Any) -> Any:
    if not _has_mask(indices):
        return _Selection(context, x, indices, IndexError).write(x, values, "add" if accumulate else None)
    *skipped, mask = indices
    if any(skipped) or values.numel != 1 or accumulate:
        return NotImplemented
    mask = fit(indexing.along(ops.cast(mask, DType.BOOL), len(skipped), x.rank), x.shape)
    return ops.select(mask, ops.reshape(ops.cast(values, x.dtype), ()), x)


def _write_slices(
    context: Context, x: Node, dim: int, index: Node, values: Node, combiner: str | None, error: type[Exception]
) -> Node:
    x = at_least_1d(x)
    selection = _Selection(context, x, [*[None] * (dim % x.rank), _flat(index)], error)
    return ops.reshape(selection.write(x, values, combiner), context.shape)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(context: Context, x: Node, dim: int, index: Node, value: Operand) -> Any:
    if overflows(value, x.dtype):
        return NotImplemented
    return _write_slices(context, x, dim, index, context.stored(value, x.dtype), None, IndexError)


@lowers("index_copy.default")
def _index_copy(context: Context, x: Node, dim: int, index: Node, source: Node) -> Node:
    index = checked_index(context, index, at_least_1d(x).shape[dim], IndexError)
    return _write_slices(context, x, dim, index, source, None, IndexError)


@lowers("index_add.default")
def _index_add(context: Context, x: Node, dim: int, index: Node, source: Node, alpha: Number = 1) -> Node:
    # Eager turns these cases into scatter_add, whose error differs.
    scatters = x.rank > 1 and dim % x.rank in (0, x.rank - 1) and index.dtype is DType.I64 and alpha == 1
    error = RuntimeError if scatters else IndexError
    index = checked_index(context, index, at_least_1d(x).shape[dim], error)
    values = source if alpha == 1 else wide(source) * context.coefficient(alpha)
    return _write_slices(context, x, dim, index, values, "add", error)


def _scattered_rank(index: Node, shape: Shape, axis: int) -> int:
    """An index that is expanded over the last axes moves whole rows, which only the axes before them tell apart."""
    rank = index.rank
    while (
        index.op is BROADCAST
        and rank > axis + 1
        and (index.inputs[0].shape[rank - 1], index.shape[rank - 1]) == (1, shape[rank - 1])
    ):
        rank -= 1
    return rank


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    context: Context, x: Node, dim: int, index: Node, source: Operand, reduce: str = "", include_self: bool = True
) -> Any:
    if overflows(source, x.dtype) or (reduce == "mean" and not x.dtype.is_float):
        return NotImplemented
    if 0 in index.shape:
        return x
    shape, index = at_least_1d(x).shape, at_least_1d(index)
    values, rank = context.stored(source, x.dtype), _scattered_rank(index, shape, dim % index.rank)
    width, dim = product(shape[rank:]), dim % index.rank
    values = ops.reshape(
        ops.remap(values, index.shape, lambda *at: at[: values.rank]), (product(index.shape[:rank]), width)
    )
    index = ops.remap(index, index.shape[:rank], lambda *at: (*at, *[0] * (len(shape) - rank)))
    indices = [ops.iota(index.shape, axis) for axis in range(rank)]
    indices[dim] = checked_index(context, index, shape[dim], RuntimeError)
    base, targets = (
        ops.reshape(x, (product(shape[:rank]), width)),
        _flat(indexing.flat_positions(indices, shape[:rank])),
    )
    combiner = _COMBINERS.get(reduce)
    counts = indexing.along(indexing.occurrences(targets, base.shape[0]), 0, 2)
    if combiner and not include_self:
        base = ops.select(counts > 0, identity_of(combiner, base.dtype), base)
    result = _scatter_rows(base, targets, values, combiner)
    if reduce == "mean":
        result = result / ops.cast(ops.elementwise("max", counts + int(include_self), 1), result.dtype)
    return ops.reshape(result, x.shape)


lowers("scatter_add.default")(functools.partial(_scatter, reduce="add"))


@lowers("index_reduce.default")
def _index_reduce(context: Context, x: Node, dim: int, index: Node, source: Node, reduce: str, **options: Any) -> Any:
    if x.dtype is DType.BOOL or reduce not in ("prod", "amax", "amin", *["mean"] * x.dtype.is_float):
        return NotImplemented
    source = at_least_1d(source)
    error = RuntimeError if x.rank > 1 else IndexError
    index = indexing.along(
        checked_index(context, _flat(index), at_least_1d(x).shape[dim], error), dim % source.rank, source.rank
    )
    return _scatter(context, x, dim, fit(index, source.shape), source, reduce, **options)


def _places_of_true(mask: Node) -> Node:
    """For each true element, how many come before it. Others get -1."""
    mask = _flat(mask)
    return ops.select(mask, ops.scan("add", ops.cast(mask, DType.I64), 0) - 1, -1)


@lowers("masked_scatter.default")
def _masked_scatter(context: Context, x: Node, mask: Node, source: Node) -> Node:
    places = ops.reshape(_places_of_true(fit(mask, context.shape)), context.shape)
    message = "masked_scatter's source has fewer elements than its mask selects"
    context.effects.check(places < ops.size_value(source.numel), RuntimeError, message)
    return ops.select(places >= 0, indexing.take(_flat(source), places, 0), fit(x, context.shape))


@lowers("masked_scatter_backward")
def _masked_scatter_backward(context: Context, grad: Node, mask: Node, _: Any) -> Node:
    zeros = ops.constant(0, grad.dtype, [product(context.shape)])
    return ops.reshape(indexing.put_rows(zeros, _places_of_true(fit(mask, grad.shape)), _flat(grad)), context.shape)
