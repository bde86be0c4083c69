"""Views: index maps that fold into the addressing of the kernel that reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.graph import Kind, Node, Op, broadcast, constant, require
from graphkiln.ir.symbolic import Shape, Size, Symbol, dot, evaluate, of_atom, product, substitute
from graphkiln.ir.types import Tensor


def strides_of(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def with_axis(shape: Sequence[Size], axis: int, *entries: Size) -> Shape:
    """A shape or an index with one axis replaced by any number of entries."""
    return *shape[:axis], *entries, *shape[axis + 1 :]


def flatten(index: Shape, shape: Shape) -> Size:
    return dot(index, strides_of(shape))


def unflatten(position: Size, shape: Shape) -> Shape:
    """The index of a row-major position that lies inside `shape`."""
    index: list[Size] = []
    for size in reversed(shape[1:]):
        outer = position // size if size != 0 else 0
        index.append(position - outer * size)
        position = outer
    leading: Shape = (0 if shape[0] == 1 else position,) if shape else ()
    return leading + tuple(reversed(index))


def axis_symbol(axis: int) -> Symbol:
    """Stands for the result's index along an axis, inside an index map."""
    return Symbol(f"@{axis}")


def is_axis_symbol(symbol: Symbol) -> bool:
    return symbol.name.startswith("@")


def _infer_reshape(x: Tensor, shape: Shape) -> Tensor:
    result = Tensor(x.dtype, shape)
    # Equal symbolic counts can differ in form, as 2 * (n // 2) and n do under a guard.
    if isinstance(x.numel, int) and isinstance(result.numel, int):
        require(x.numel == result.numel, f"cannot become {list(shape)}")
    return result


def _infer_transpose(x: Tensor, order: tuple[int, ...]) -> Tensor:
    require(sorted(order) == list(range(len(x.shape))), f"{order} is not a permutation")
    return Tensor(x.dtype, tuple(x.shape[axis] for axis in order))


def _infer_broadcast(x: Tensor, shape: Shape) -> Tensor:
    fits = len(shape) == len(x.shape) and all(old in (1, new) for old, new in zip(x.shape, shape, strict=True))
    require(fits, f"cannot become {list(shape)}")
    return Tensor(x.dtype, shape)


def _infer_remap(x: Tensor, shape: Shape, index: Shape) -> Tensor:
    require(len(index) == len(x.shape), "the map needs one index for each axis")
    return Tensor(x.dtype, shape)


def _remap_reference(x: Any, shape: tuple[int, ...], index: Shape) -> Any:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    axes = {axis_symbol(axis).name: grid for axis, grid in enumerate(np.indices(shape, sparse=True))}
    picks = tuple(np.broadcast_to(evaluate(expression, axes), shape) for expression in index)
    assert all((pick >= 0).all() for pick in picks), "an index map is out of range"
    return np.broadcast_to(x[picks], shape)


def _remap_index(at: Shape, source: Shape, shape: Shape, index: Shape) -> Shape:
    axes = {axis_symbol(axis): position for axis, position in enumerate(at)}
    return tuple(substitute(expression, axes) for expression in index)


def _reshape_index(at: Shape, source: Shape, shape: Shape) -> Shape:
    """Trailing axes of equal extent are converted on their own, so that their indices never mix with the others'."""
    index: Shape = ()
    old, new = len(source), len(shape)
    for first in reversed(range(1, len(source))):
        extent = product(source[first:old])
        start = next((axis for axis in range(new, -1, -1) if product(shape[axis:new]) == extent), None)
        if start is not None:
            index = unflatten(flatten(at[start:new], shape[start:new]), source[first:old]) + index
            old, new = first, start
    return unflatten(flatten(at[:new], shape[:new]), source[:old]) + index


RESHAPE = Op("reshape", Kind.VIEW, _infer_reshape, lambda x, shape: x.reshape(shape), source_index=_reshape_index)
TRANSPOSE = Op(
    "transpose",
    Kind.VIEW,
    _infer_transpose,
    lambda x, order: x.transpose(order),
    source_index=lambda at, source, order: tuple(at[order.index(axis)] for axis in range(len(at))),
)
BROADCAST = Op(
    "broadcast",
    Kind.VIEW,
    _infer_broadcast,
    lambda x, shape: np.broadcast_to(x, shape),
    source_index=lambda at, source, shape: tuple(0 if n == 1 else i for i, n in zip(at, source, strict=True)),
)
REMAP = Op("remap", Kind.VIEW, _infer_remap, _remap_reference, source_index=_remap_index)


def _infer_place(base: Tensor, x: Tensor, starts: Shape, steps: tuple[int, ...]) -> Tensor:
    require(base.dtype is x.dtype, "operands differ in dtype")
    require(len(base.shape) == len(x.shape) == len(starts) == len(steps), "ranks differ")
    require(all(step > 0 for step in steps), "steps are positive")
    return base


def _place_reference(base: Any, x: Any, starts: tuple[int, ...], steps: tuple[int, ...]) -> Any:
    result = base.copy()
    targets = [start + step * np.arange(size) for start, step, size in zip(starts, steps, x.shape, strict=True)]
    inside = [(target >= 0) & (target < size) for target, size in zip(targets, base.shape, strict=True)]
    result[np.ix_(*(target[kept] for target, kept in zip(targets, inside, strict=True)))] = x[np.ix_(*inside)]
    return result


def _infer_concat(*parts: Tensor, axis: int) -> Tensor:
    others = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, "parts differ in dtype, or in size off the axis")
    ((dtype, before, after),) = others
    return Tensor(dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def _infer_gather(x: Tensor, *indices: Tensor, axes: tuple[int | None, ...]) -> Tensor:
    require(len(axes) == len(x.shape) and 0 < len(indices) == axes.count(None), "each axis needs one source")
    require(set(indices) == {Tensor(DType.I64, indices[0].shape)}, "indices are int64 and share a shape")
    return Tensor(x.dtype, indices[0].shape)


def _gather_reference(x: Any, *indices: Any, axes: tuple[int | None, ...]) -> Any:
    shape, given = indices[0].shape, iter(indices)
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    grid = np.indices(shape, sparse=True)
    picks = [np.clip(next(given), 0, n - 1) if a is None else grid[a] for a, n in zip(axes, x.shape, strict=True)]
    return x[tuple(picks)]


PLACE = Op("place", Kind.VIEW, _infer_place, _place_reference, cost=2)
CONCAT = Op("concat", Kind.VIEW, _infer_concat, lambda *parts, axis: np.concatenate(parts, axis), cost=2)
# Runs no code: its operands are made in one buffer, end to end. Each is a copy that nothing else joins.
JOIN = Op(
    "join",
    Kind.STATE,
    lambda *parts: Tensor(parts[0].dtype, (sum(part.numel for part in parts),)),
    lambda *parts: np.concatenate([part.ravel() for part in parts]),
)
GATHER = Op("gather", Kind.VIEW, _infer_gather, _gather_reference, cost=2)


def transpose(x: Node, order: Sequence[int]) -> Node:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    return x if list(order) == list(range(x.rank)) else TRANSPOSE(x, order=tuple(order))


def transpose_by_letters(x: Node, letters: Sequence[str], order: Sequence[str]) -> Node:
    """Puts the axes, which `letters` names as einsum does, into `order`. Other letters in `order` are skipped."""
    return transpose(x, [letters.index(letter) for letter in order if letter in letters])


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def remap(x: Node, shape: Sequence[Size], index_map: Callable[..., Sequence[Size]]) -> Node:
    """`result[i, j, ...] = x[index_map(i, j, ...)]`. The map must stay inside `x`: nothing checks it."""
    at = [0 if size == 1 else of_atom(axis_symbol(axis)) for axis, size in enumerate(shape)]
    return REMAP(x, shape=tuple(shape), index=tuple(index_map(*at)))


def narrow(x: Node, axis: int, start: Size, count: Size, step: Size = 1) -> Node:
    """`count` elements along an axis. The step may be negative."""
    axis %= x.rank
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return remap(x, with_axis(x.shape, axis, count), lambda *at: with_axis(at, axis, start + step * at[axis]))


def place(base: Node, x: Node, starts: Sequence[Size], steps: Sequence[int] | None = None) -> Node:
    """`base` with `x[i]` at `starts + steps * i`. Elements that land outside are dropped."""
    return PLACE(base, x, starts=tuple(starts), steps=tuple(steps or (1,) * x.rank)) if x.rank else x


def pad(x: Node, before: Sequence[Size], after: Sequence[Size], value: Scalar = 0) -> Node:
    """Negative amounts crop."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    shape = [low + size + high for low, size, high in zip(before, x.shape, after, strict=True)]
    return place(constant(value, x.dtype, shape), x, before)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis % parts[0].rank)


def gather(x: Node, picks: Sequence[Node | int], shape: Sequence[Size]) -> Node:
    """Indexes each axis of `x` by an int64 tensor broadcast to `shape`, or by the result's axis of that number.

    Indices are clamped, so a gather never reads outside `x`. Add a `check` where a bad one must raise.
    """
    indices = [broadcast(pick, shape) for pick in picks if isinstance(pick, Node)]
    return GATHER(x, *indices, axes=tuple(None if isinstance(pick, Node) else pick for pick in picks))


def source_index(view: Node, at: Shape) -> Shape:
    """The element of its operand that a plain view shows at an index."""
    assert view.op.source_index
    return view.op.source_index(at, view.inputs[0].shape, **view.attrs)


def view_chain(node: Node) -> list[Node]:
    """The node, then what each plain view shows, down to the first that is no such view."""
    chain = [node]
    while chain[-1].op.source_index:
        chain.append(chain[-1].inputs[0])
    return chain


def without_broadcast(node: Node) -> Node:
    return node.inputs[0] if node.op is BROADCAST else node


def without_reshapes(node: Node) -> Node:
    while node.op is RESHAPE:
        node = node.inputs[0]
    return node
