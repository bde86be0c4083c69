"""Convolution and pooling, in one to three dimensions."""

import functools
from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.torch.lowerings.indexing import checked_index
from graphkiln.frontends.torch.lowerings.registry import Context, is_static, lowers, wide
from graphkiln.ir import Node, ops
from graphkiln.ir.library.indexing import put_rows
from graphkiln.ir.library.spatial import pooling
from graphkiln.ir.library.spatial.convolution import (
    Geometry,
    convolution,
    convolution_transposed,
    convolution_weight_gradient,
)
from graphkiln.ir.symbolic import Shape, Size, product


def _for_each_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * rank if len(listed) == 1 else listed


def _geometry(x: Node, strides: Any, padding: Any, dilations: Any, groups: int) -> Geometry | None:
    if not x.dtype.is_float or not is_static(*strides, *padding, *dilations, groups) or 0 in x.shape:
        return None
    strides, padding, dilations = (_for_each_axis(option, x.rank - 2) for option in (strides, padding, dilations))
    return Geometry(strides, padding, dilations, groups)


@lowers("convolution")
def _convolution(context: Context, x: Node, weight: Node, bias: Node | None, *options: Any) -> Any:
    strides, padding, dilations, transposed, _, groups = options
    if not (geometry := _geometry(x, strides, padding, dilations, groups)) or x.dtype is not weight.dtype:
        return NotImplemented
    result = (convolution_transposed if transposed else convolution)(wide(x), wide(weight), geometry, context.shape[2:])
    return result + ops.reshape(wide(bias), (*bias.shape, *[1] * (x.rank - 2))) if bias else result


@lowers("convolution_backward")
def _convolution_backward(context: Context, grad: Node, x: Node, weight: Node, _: Any, *options: Any) -> Any:
    strides, padding, dilations, transposed, _, groups, _ = options
    if not (geometry := _geometry(x, strides, padding, dilations, groups)):
        return NotImplemented
    grad, x, weight = map(wide, (grad, x, weight))
    narrow_side, wide_side = (x, grad) if transposed else (grad, x)
    return (
        (convolution if transposed else convolution_transposed)(grad, weight, geometry, x.shape[2:]),
        convolution_weight_gradient(wide_side, narrow_side, geometry, weight.shape),
        ops.reduce("add", grad, [0, *range(2, grad.rank)]),
    )


def _batched(x: Node, rank: int) -> Node:
    return x if x.rank == rank + 2 else ops.reshape(x, (1, *x.shape))


def _windows(counts: Shape, taps: Any, strides: Any, padding: Any, dilations: Any = 1) -> pooling.Windows | None:
    taps, strides, padding, dilations = (
        _for_each_axis(option, len(counts)) for option in (taps, strides or taps, padding, dilations)
    )
    if not is_static(*taps, *strides, *padding, *dilations):
        return None
    return tuple(Geometry(strides, padding, dilations, 1).windows(counts, taps))


def _max_pool(rank: int, context: Context, x: Node, *options: Any) -> Any:
    if not (axes := _windows(context.shape[-rank:], *options[:4])):
        return NotImplemented
    return [ops.reshape(result, context.shape) for result in pooling.max_pool(_batched(wide(x), rank), axes)]


def _max_pool_backward(rank: int, context: Context, grad: Node, x: Node, *options: Any) -> Any:
    if not (axes := _windows(grad.shape[-rank:], *options[:4])):
        return NotImplemented
    grad, chosen = _batched(wide(grad), rank), _batched(options[5], rank)
    return ops.reshape(pooling.max_pool_gradient(grad, chosen, axes, x.shape[-rank:]), x.shape)


def _average_pool(rank: int, context: Context, x: Node, *options: Any) -> Any:
    if not (axes := _windows(context.shape[-rank:], *options[:3])) or not x.dtype.is_float:
        return NotImplemented
    return ops.reshape(pooling.average_pool(_batched(wide(x), rank), axes, *options[4:]), context.shape)


def _average_pool_backward(rank: int, context: Context, grad: Node, x: Node, *options: Any) -> Any:
    if not (axes := _windows(grad.shape[-rank:], *options[:3])):
        return NotImplemented
    result = pooling.average_pool_gradient(_batched(wide(grad), rank), axes, x.shape[-rank:], *options[4:])
    return ops.reshape(result, x.shape)


def _adaptive_pool(rank: int, context: Context, x: Node, *_: Any) -> Node:
    return pooling.adaptive_average_pool(wide(x), context.shape[-rank:])


def _adaptive_pool_backward(rank: int, context: Context, grad: Node, x: Node) -> Node:
    return pooling.adaptive_average_pool_gradient(wide(grad), x.shape[-rank:])


def _tiles(sizes: Shape, counts: Shape) -> list[Size] | None:
    """The windows of an adaptive pool, if they are constant and cover each axis evenly."""
    pairs = list(zip(sizes, counts, strict=True))
    is_even = is_static(*sizes, *counts) and all(count and size % count == 0 for size, count in pairs)
    return [size // count for size, count in pairs] if is_even else None


def _adaptive_max_pool(rank: int, context: Context, x: Node, _: Any) -> Any:
    if not x.dtype.is_float or 0 in context.shape:
        return NotImplemented
    if taps := _tiles(x.shape[-rank:], context.shape[-rank:]):
        return _max_pool(rank, context, x, taps, taps, 0, 1)
    results = pooling.adaptive_max_pool(_batched(wide(x), rank), context.shape[-rank:])
    return [ops.reshape(result, context.shape) for result in results]


def _in_result(rank: int, context: Context, pixels: Node) -> Node:
    """From positions within each channel of the result to positions in all of it."""
    pixels = ops.reshape(pixels, (product(pixels.shape[:-rank]), product(pixels.shape[-rank:])))
    return ops.reshape(pixels + ops.iota(pixels.shape) * ops.size_value(product(context.shape[-rank:])), [pixels.numel])


def _adaptive_max_pool_backward(rank: int, context: Context, grad: Node, x: Node, chosen: Node) -> Any:
    if taps := _tiles(x.shape[-rank:], grad.shape[-rank:]):
        return _max_pool_backward(rank, context, grad, x, taps, taps, 0, 1, False, chosen)
    total = ops.scatter_reduce("add", ops.reshape(wide(grad), [grad.numel]), _in_result(rank, context, chosen), x.numel)
    return ops.reshape(total, x.shape)


def _max_unpool(rank: int, context: Context, x: Node, pixels: Node, *_: Any) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    pixels = checked_index(context, pixels, product(context.shape[-rank:]), RuntimeError)
    zeros = ops.constant(0, x.dtype, [product(context.shape)])
    return ops.reshape(put_rows(zeros, _in_result(rank, context, pixels), ops.reshape(x, [x.numel])), context.shape)


for _rank in (2, 3):
    for _name, _function in (
        ("max_pool{}d_with_indices", _max_pool),
        ("max_pool{}d_with_indices_backward", _max_pool_backward),
        ("avg_pool{}d", _average_pool),
        ("avg_pool{}d_backward", _average_pool_backward),
        ("_adaptive_avg_pool{}d", _adaptive_pool),
        ("_adaptive_avg_pool{}d_backward", _adaptive_pool_backward),
        ("max_unpool{}d", _max_unpool),
        ("adaptive_max_pool{}d", _adaptive_max_pool),
        ("adaptive_max_pool{}d_backward", _adaptive_max_pool_backward),
    ):
        lowers(_name.format(_rank))(functools.partial(_function, _rank))
