"""Embedding bags."""

from typing import Any

from graphkiln.frontends.torch.lowerings.indexing import checked_index
from graphkiln.frontends.torch.lowerings.registry import Context, lowers, wide
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import indexing
from graphkiln.ir.symbolic import Size

_SUM, _MEAN, _MAX = range(3)


def _column(x: Node) -> Node:
    return ops.reshape(x, (x.numel, 1))


def _bags(ids: Node, offsets: Node) -> Node:
    """The bag of each id: the last that starts at or before it."""
    return indexing.marks_passed(offsets, ids.numel) - 1


def _unless_padding(ids: Node, padding: Size, targets: Node) -> Node:
    return ops.select(ops.cast(ids, DType.I64).equals(ops.size_value(padding)), -1, targets)


def _divided(rows: Node, sizes: Node) -> Node:
    return rows / _column(ops.cast(ops.elementwise("max", sizes, 1), rows.dtype))


def _check_offsets(context: Context, offsets: Node, count: Size) -> None:
    offsets, at = ops.cast(offsets, DType.I64), ops.iota(offsets.shape)
    rises = ops.select(at > 0, offsets >= indexing.take(offsets, at - 1, 0), offsets.equals(0))
    message = "the offsets of embedding_bag must rise from 0, and stay within the input"
    context.effects.check(rises & (offsets <= ops.size_value(count)), RuntimeError, message)


def _largest(rows: Node, ids: Node, bags: Node, count: Size) -> tuple[Node, Node]:
    """Each bag's maximum, and the id that gives it. As in eager, a NaN counts only if it comes first."""
    at = ops.iota(rows.shape)
    firsts = _column(ops.scatter_reduce("min", ops.iota(bags.shape), bags, count))
    numbers = ops.select(rows.differs(rows), rows.dtype.lowest, rows)
    is_best = rows.equals(indexing.take(ops.scatter_reduce("max", numbers, bags, count), bags, 0))
    is_best |= rows.differs(rows) & at.equals(indexing.take(firsts, bags, 0))
    winners = ops.scatter_reduce("min", ops.select(is_best, at, DType.I64.highest), bags, count)
    is_filled = firsts < DType.I64.highest
    values, chosen = ops.gather(rows, [winners, 1], winners.shape), indexing.take(ids, winners, 0)
    return ops.select(is_filled, values, 0), ops.select(is_filled, chosen, 0)


@lowers("_embedding_bag.default _embedding_bag_forward_only.default")
def _embedding_bag(context: Context, table: Node, ids: Node, offsets: Node, *options: Any) -> Any:
    _, mode, _, scales, _, padding = options
    if ids.rank != 1 or offsets.rank != 1 or table.rank != 2 or (scales and scales.dtype is not table.dtype):
        return NotImplemented
    _check_offsets(context, offsets, ids.numel)
    ids, count = checked_index(context, ids, table.shape[0], RuntimeError), context.shape[0]
    bags, rows = _bags(ids, offsets), wide(indexing.take(table, ids, 0))
    targets = _unless_padding(ids, padding, bags)
    sizes, chosen = indexing.occurrences(targets, count), None
    if mode == _MAX:
        result, chosen = _largest(rows, ids, targets, count)
    else:
        result = ops.scatter_reduce("add", rows * _column(wide(scales)) if scales else rows, targets, count)
    # The rest serves PyTorch's own backward, and its shapes vary with the kernel that eager would pick.
    bags_type, sizes_type = context.results[1:3]
    assert bags_type and sizes_type
    return (
        _divided(result, sizes) if mode == _MEAN else result,
        None if bags_type.shape == (0,) else bags,
        None if mode == _SUM else ops.pad(sizes, [0], [sizes_type.shape[0] - count]),
        chosen,
    )


@lowers("_embedding_bag_backward")
def _embedding_bag_backward(context: Context, grad: Node, ids: Node, offsets: Node, *rest: Any) -> Any:
    _, sizes, chosen, length, scales_by_frequency, mode, is_sparse, scales, padding = rest
    if scales_by_frequency or is_sparse:
        return NotImplemented
    grad, ids, (count, width) = wide(grad), ops.cast(ids, DType.I64), grad.shape
    sizes = ops.narrow(sizes, 0, 0, count)
    if mode == _MAX:
        cells = ops.select(
            _column(sizes) > 0, ops.cast(chosen, DType.I64) * ops.size_value(width) + ops.iota(grad.shape, 1), -1
        )
        flat = [ops.reshape(x, [grad.numel]) for x in (grad, cells)]
        return ops.reshape(ops.scatter_reduce("add", flat[0], flat[1], length * width), context.shape)
    bags = _bags(ids, offsets)
    rows = indexing.take(_divided(grad, sizes) if mode == _MEAN else grad, bags, 0)
    targets = ops.select(bags < ops.size_value(count), _unless_padding(ids, padding, ids), -1)
    return ops.scatter_reduce("add", rows * _column(wide(scales)) if scales else rows, targets, length)


@lowers("_embedding_bag_per_sample_weights_backward")
def _scales_backward(context: Context, grad: Node, table: Node, ids: Node, offsets: Node, *rest: Any) -> Node:
    bags = _unless_padding(ids, rest[2], _bags(ids, offsets))
    products = indexing.take(wide(grad), bags, 0) * wide(indexing.take(table, ops.cast(ids, DType.I64), 0))
    return ops.select(indexing.in_range(bags, grad.shape[0]), ops.reduce("add", products, [1]), 0)
