"""Gathers and scatters. Each checks its indices."""

from collections.abc import Sequence

from graphkiln.frontends.onnx.context import Context, NeedsValue
from graphkiln.frontends.onnx.lowerings.registry import axis_in, chosen, flat, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.library import arithmetic, indexing
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size, product

_COMBINERS = {"none": "", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def checked(context: Context, index: Node, size: Size, wraps: bool = True) -> Node:
    require(index.dtype.is_integer, "indices are integers")
    index = ops.cast(index, DType.I64)
    if (known := context.known(index)) is not None and known.size and (wraps or known.min() >= 0):
        context.require(size - max(int(known.max()) + 1, -int(known.min())), f"an index is out of range for {size}")
        return indexing.from_the_end(index, size) if known.min() < 0 else index
    end, bound = ops.size_value(size), f" of size {size}" if isinstance(size, int) else ""
    is_valid = (index >= (-end if wraps else 0)) & (index < end)
    context.check(is_valid, IndexError, f"an index is out of range for an axis{bound}")
    return indexing.from_the_end(index, size) if wraps else index


@lowers("Gather")
def _gather(context: Context, x: Node, indices: Node, axis: int = 0) -> Node:
    axis = axis_in(x.rank, axis)
    size, only = x.shape[axis], context.number(indices)
    indices = checked(context, indices, size)
    if only is None:
        return indexing.take(x, indices, axis)
    return ops.reshape(ops.narrow(x, axis, only + size * (only < 0), 1), with_axis(x.shape, axis, *indices.shape))


def _require_inside(context: Context, indices: Node, x: Node, axis: int) -> None:
    require(indices.rank == x.rank, "the indices and the data differ in rank")
    for other in set(range(x.rank)) - {axis}:
        context.require(x.shape[other] - indices.shape[other], f"the indices are longer than the data on axis {other}")


@lowers("GatherElements")
def _gather_elements(context: Context, x: Node, indices: Node, axis: int = 0) -> Node:
    _require_inside(context, indices, x, axis := axis_in(x.rank, axis))
    picks: list[Node | int] = list(range(x.rank))
    picks[axis] = checked(context, indices, x.shape[axis])
    return ops.gather(x, picks, indices.shape)


def _tuple_parts(context: Context, indices: Node, sizes: Sequence[Size]) -> list[Node]:
    """The last axis of `indices` holds one index for each of the first few `sizes`."""
    if not isinstance(length := indices.shape[-1], int):
        raise NeedsValue(ops.size_value(length), "how many axes its indices address")
    require(length <= len(sizes), "the indices address more axes than the data has")
    parts = (ops.reshape(ops.narrow(indices, -1, component, 1), indices.shape[:-1]) for component in range(length))
    return [checked(context, part, size) for part, size in zip(parts, sizes, strict=False)]


@lowers("GatherND")
def _gather_nd(context: Context, x: Node, indices: Node, batch_dims: int = 0) -> Node:
    require(0 <= batch_dims < min(x.rank, indices.rank), "batch_dims is out of range")
    indices = context.fit(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]))
    parts = _tuple_parts(context, indices, x.shape[batch_dims:])
    shape = (*indices.shape[:-1], *x.shape[batch_dims + len(parts) :])
    picks = [*range(batch_dims), *(indexing.along(part, 0, len(shape)) for part in parts)]
    return ops.gather(x, [*picks, *range(indices.rank - 1, len(shape))], shape)


def _scattered(base: Node, targets: Node, rows: Node, reduction: str) -> Node:
    if not (combiner := chosen(reduction, _COMBINERS)):
        return indexing.put_rows(base, targets, rows)
    if reduction != "mean":
        return ops.cast(indexing.combine_rows(combiner, wide(base), targets, wide(rows)), base.dtype)
    exact = DType.F64 if base.dtype.is_float else DType.I64 if base.dtype.is_signed_integer else DType.U64
    totals = indexing.combine_rows("add", ops.cast(base, exact), targets, ops.cast(rows, exact))
    counts = ops.scatter_reduce("add", ops.constant(1, exact, targets.shape), targets, base.shape[0]) + 1
    counts = ops.broadcast(indexing.along(counts, 0, base.rank), base.shape)
    return ops.cast(totals / counts if exact.is_float else arithmetic.floor_divide(totals, counts), base.dtype)


@lowers("ScatterElements Scatter")
def _scatter_elements(
    context: Context, x: Node, indices: Node, updates: Node, axis: int = 0, reduction: str = "none"
) -> Node:
    _require_inside(context, indices, x, axis := axis_in(x.rank, axis))
    at = [ops.iota(indices.shape, number) for number in range(x.rank)]
    at[axis] = checked(context, indices, x.shape[axis])
    targets, rows = flat(indexing.flat_positions(at, x.shape)), flat(context.fit(updates, indices.shape))
    return ops.reshape(_scattered(flat(x), targets, rows, reduction), x.shape)


@lowers("ScatterND")
def _scatter_nd(context: Context, x: Node, indices: Node, updates: Node, reduction: str = "none") -> Node:
    parts = _tuple_parts(context, indices, x.shape)
    addressed, rest = x.shape[: len(parts)], x.shape[len(parts) :]
    targets = flat(ops.broadcast(indexing.flat_positions(parts, addressed), indices.shape[:-1]))
    rows = ops.reshape(context.fit(updates, (*indices.shape[:-1], *rest)), (targets.numel, *rest))
    return ops.reshape(_scattered(ops.reshape(x, (product(addressed), *rest)), targets, rows, reduction), x.shape)


@lowers("MaxUnpool")
def _max_unpool(
    context: Context,
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Node:
    rank = len(kernel_shape)
    pads = pads or [0] * 2 * rank
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, pads[:rank], pads[rank:], strict=True)
    shape = (*x.shape[:2], *((size - 1) * stride + taps - low - high for size, taps, stride, low, high in axes))
    if output_shape:
        shape = tuple(context.sizes(output_shape, "its shape"))
    targets = checked(context, flat(context.fit(indices, x.shape)), product(shape), wraps=False)
    return ops.reshape(indexing.put_rows(ops.constant(0, x.dtype, [product(shape)]), targets, flat(x)), shape)


@lowers("TensorScatter")
def _tensor_scatter(
    context: Context, cache: Node, update: Node, starts: Node | None = None, axis: int = -2, mode: str = "linear"
) -> Node:
    axis = axis_in(cache.rank, axis)
    room, length = cache.shape[axis], update.shape[axis]
    update = context.fit(update, with_axis(cache.shape, axis, length))
    context.require(room - length, "the update is longer than the cache")
    starts = context.fit(starts, cache.shape[:1]) if starts else ops.constant(0, DType.I64, cache.shape[:1])
    offsets = ops.iota(cache.shape, axis) - indexing.along(starts, 0, cache.rank)
    if chosen(mode, {"linear": False, "circular": True}):
        offsets = arithmetic.remainder(offsets, ops.size_value(room))
    else:
        checked(context, starts, room - length + 1, wraps=False)
    picks: list[Node | int] = list(range(cache.rank))
    picks[axis] = offsets
    return ops.select(indexing.in_range(offsets, length), ops.gather(update, picks, cache.shape), cache)


@lowers("ReverseSequence")
def reverse_sequence(context: Context, x: Node, lengths: Node, batch_axis: int = 1, time_axis: int = 0) -> Node:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes are 0 and 1")
    lengths = checked(context, context.fit(lengths, [x.shape[batch_axis]]), x.shape[time_axis] + 1, wraps=False)
    time, ends = ops.iota(x.shape, time_axis), indexing.along(lengths, batch_axis, x.rank)
    picks: list[Node | int] = list(range(x.rank))
    picks[time_axis] = ops.select(time < ends, ends - 1 - time, time)
    return ops.gather(x, picks, x.shape)
