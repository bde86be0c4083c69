"""Ops that copy or rearrange elements. Values are immutable, so a copy is the value itself."""

from typing import Any

from graphkiln.frontends.torch.aten import custom_ops  # noqa: F401
from graphkiln.frontends.torch.lowerings.registry import (
    Context,
    Number,
    as_node,
    at_least_1d,
    axes_of,
    fit,
    is_static,
    lowers,
    overflows,
)
from graphkiln.frontends.torch.lowerings.views import resolved_start, selected, sliced
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.symbolic import Size, maximum, minimum


@lowers("clone _to_copy prims.convert_element_type prims.clone")
def _same(context: Context, x: Node, *_: Any) -> Node:
    return x


@lowers("copy.default")
def _copy(context: Context, _: Node, source: Node, *__: Any) -> Node:
    extra = max(source.rank - len(context.shape), 0)  # Leading axes of size one are dropped.
    return ops.reshape(source, source.shape[extra:])


@lowers("copy_.default")
def _copy_in_place(context: Context, *args: Any) -> None:
    context.writes[0] = _copy(context, *args)


@lowers("_local_scalar_dense")
def _item(context: Context, x: Node) -> Node:
    return ops.reshape(as_node(x, _python_dtype(x.dtype)), ())


def _python_dtype(dtype: DType) -> DType:
    return DType.F64 if dtype.is_float else DType.I64 if dtype.is_integer else DType.BOOL


@lowers("_assert_async")
def _assert(context: Context, condition: Node, message: str = "an assertion failed") -> None:
    context.effects.check(ops.cast(condition, DType.BOOL), RuntimeError, message)


@lowers("_assert_scalar")
def _assert_scalar(context: Context, condition: Number, message: str) -> None:
    _assert(context, as_node(condition, DType.BOOL), message)


@lowers("cat.default")
def _concatenate(context: Context, parts: list[Node], dim: int) -> Node | None:
    axis, shape = dim % len(context.shape), context.shape
    kept = [
        fit(ops.cast(part, context.dtype), (*shape[:axis], part.shape[axis], *shape[axis + 1 :]))
        for part in parts
        if 0 not in part.shape
    ]
    return ops.concat(kept, axis) if kept else None


@lowers("stack.default")
def _stack(context: Context, parts: list[Node], dim: int) -> Node | None:
    axis, shape = dim % len(context.shape), context.shape
    return _concatenate(context, [ops.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in parts], axis)


@lowers("constant_pad_nd")
def _pad(context: Context, x: Node, amounts: list[Size], value: Number) -> Any:
    if overflows(value, x.dtype) or not is_static(value):
        return NotImplemented
    before = [*[0] * (x.rank - len(amounts) // 2), *amounts[-2::-2]]
    return ops.place(ops.broadcast(as_node(value, x.dtype), context.shape), x, before)


@lowers("flip")
def _flip(context: Context, x: Node, dims: list[int]) -> Node:
    for axis in axes_of(x, dims) if dims else ():
        x = ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("roll")
def _roll(context: Context, x: Node, shifts: list[Size], dims: list[int]) -> Node:
    if 0 in x.shape:
        return x
    x = at_least_1d(x) if dims else ops.reshape(x, [x.numel])
    offsets: list[Size] = [0] * x.rank
    for dim, shift in zip(dims or [0], shifts, strict=True):
        offsets[dim] -= shift

    def source(*at: Size) -> list[Size]:
        return [i if by == 0 else (i + by % n) % n for i, by, n in zip(at, offsets, x.shape, strict=True)]

    return ops.reshape(ops.remap(x, x.shape, source), context.shape)


@lowers("repeat")
def _repeat(context: Context, x: Node, _: Any) -> Node | None:
    def source(*at: Size) -> list[Size]:
        columns = zip(at[len(at) - x.rank :], x.shape, context.shape[len(at) - x.rank :], strict=True)
        return [index if old == new else index % old for index, old, new in columns]

    return None if 0 in context.shape else ops.remap(x, context.shape, source)


@lowers("slice_scatter")
def _slice_scatter(context: Context, x: Node, part: Node, dim: int, start: Size | None, _: Any, step: Size) -> Node:
    view = sliced(dim % x.rank, resolved_start(start, x.shape[dim]), part.shape[dim], step)
    return view.write(x, ops.cast(part, x.dtype))


@lowers("select_scatter")
def _select_scatter(context: Context, x: Node, part: Node, dim: int, index: Size) -> Node:
    return selected(x, dim, index).write(x, ops.cast(part, x.dtype))


@lowers("diagonal_scatter")
def _diagonal_scatter(context: Context, x: Node, part: Node, offset: Size, first: int, second: int) -> Node:
    first, second = first % x.rank, second % x.rank
    if part.numel == 0:
        return x

    def source(*at: Size) -> list[Size]:
        step = minimum(maximum(at[first] - maximum(-offset, 0), 0), part.shape[-1] - 1)
        return [*(at[axis] for axis in range(x.rank) if axis not in (first, second)), step]

    is_diagonal = (ops.iota(x.shape, second) - ops.iota(x.shape, first)).equals(ops.size_value(offset))
    return ops.select(is_diagonal, ops.remap(ops.cast(part, x.dtype), x.shape, source), x)


@lowers("slice_backward")
def _slice_backward(context: Context, grad: Node, _: Any, *where: Any) -> Node:
    return _slice_scatter(context, ops.constant(0, grad.dtype, context.shape), grad, *where)


@lowers("select_backward")
def _select_backward(context: Context, grad: Node, _: Any, *where: Any) -> Node:
    return _select_scatter(context, ops.constant(0, grad.dtype, context.shape), grad, *where)


@lowers("diagonal_backward")
def _diagonal_backward(context: Context, grad: Node, _: Any, *where: Any) -> Node:
    return _diagonal_scatter(context, ops.constant(0, grad.dtype, context.shape), grad, *where)


@lowers("graphkiln.mark_checkpoint.default")
def _mark_checkpoint(context: Context, x: Node, is_output: bool) -> None:
    context.effects.mark_checkpoint(x, is_output)
