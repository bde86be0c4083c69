"""Data movement ops, such as reshapes, slices, padding and concatenation."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.frontends.limits import MOST_ELEMENTS
from graphkiln.frontends.onnx.context import Context, Given, element_of
from graphkiln.frontends.onnx.folding import Unknown
from graphkiln.frontends.onnx.lowerings.registry import axes_in, axis_in, chosen, lowers, scalar
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Expr, Size, at_most, ceil_divide, maximum, minimum, product

_TO_THE_END = DType.I32.highest, DType.I64.highest  # In ONNX Runtime, these ends mean that in either direction.


def reshaped(context: Context, x: Node, shape: Sequence[Size]) -> Node:
    context.require_equal(x.numel, product(shape), f"a tensor of shape {list(x.shape)} cannot become {list(shape)}")
    return ops.reshape(x, shape)


@lowers("Reshape", since=5)
def _reshape(context: Context, x: Node, shape: Node, allowzero: int = 0) -> Node:
    def with_zero_copied(axis: int, size: Size | Unknown) -> Size | Node:
        old = x.shape[axis] if axis < x.rank and not allowzero else 0
        if isinstance(size, Unknown):
            return ops.select(element_of(size).equals(0), ops.size_value(old), element_of(size))
        if isinstance(size, Expr) and size != old:
            # Zero would stand for the old size, which is right only if that is zero too.
            is_early = context.assumptions.may_guess(size) and old != 0
            context.require(size - 1 if is_early else size - minimum(old, 1), "a size in its shape is not positive")
        return old if size == 0 else size

    wanted = [with_zero_copied(*entry) for entry in enumerate(context.elements(shape, "its shape"))]
    if any(isinstance(size, Node) for size in wanted):
        return reshaped(context, x, _read_shape(context, x, wanted))
    sizes: list[Any] = wanted
    require(sizes.count(-1) < 2 and all(isinstance(n, Expr) or n >= -1 for n in sizes), f"{sizes} is no shape")
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        require(others != 0, f"no size can be inferred in {sizes}")
        inferred = x.numel // others
        sizes[sizes.index(-1)] = context.abbreviated(inferred) if context.assumptions.is_general else inferred
    return reshaped(context, x, sizes)


def _read_shape(context: Context, x: Node, wanted: list[Size | Node]) -> list[Size]:
    values = [size if isinstance(size, Node) else ops.size_value(size) for size in wanted]
    others = ops.size_value(1)
    for value in values:
        others *= ops.select(value.equals(-1), 1, value)
    inferred = ops.size_value(x.numel) / others
    return [
        context.read_size(ops.select(value.equals(-1), inferred, value)) if isinstance(n, Node) or n == -1 else n
        for n, value in zip(wanted, values, strict=True)
    ]


@lowers("Flatten")
def _flatten(context: Context, x: Node, axis: int = 1) -> Node:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} axes")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def _squeeze(context: Context, x: Node, axes: Given | None = None) -> Node:
    dropped = axes_in(context, x.rank, axes)
    if axes is None or not dropped:
        dropped = [axis for axis in range(x.rank) if context.is_one(x.shape[axis])]
    x = context.fit(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@lowers("Unsqueeze")
def _unsqueeze(context: Context, x: Node, axes: Given) -> Node:
    rank = x.rank + len(context.numbers(axes, "its axes"))
    added, sizes = axes_in(context, rank, axes), iter(x.shape)
    return ops.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@lowers("Transpose")
def _transpose(context: Context, x: Node, perm: list[int] | None = None) -> Node:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowers("Expand")
def _expand(context: Context, x: Node, shape: Node) -> Node:
    return context.broadcast_to(x, context.broadcast_shapes(x.shape, tuple(context.sizes(shape, "its shape"))))


@lowers("Tile", since=6)
def _tile(context: Context, x: Node, repeats: Node) -> Node:
    pairs = list(zip(context.sizes(repeats, "its repeats"), x.shape, strict=True))
    spaced = ops.reshape(x, [extent for size in x.shape for extent in (1, size)])
    return ops.reshape(ops.broadcast(spaced, [size for pair in pairs for size in pair]), list(map(product, pairs)))


@lowers("Concat", since=4)
def concatenate(context: Context, *parts: Node, axis: int) -> Node:
    axis = axis_in(parts[0].rank, axis)
    return ops.concat([context.fit(x, with_axis(parts[0].shape, axis, x.shape[axis])) for x in parts], axis)


def pieces(context: Context, x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    context.require_equal(sum(lengths), x.shape[axis], f"pieces of {list(lengths)} do not add up to {x.shape[axis]}")
    starts = itertools.accumulate([0, *lengths])
    return [ops.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers("Split", since=2)
def _split(context: Context, x: Node, split: Given | None = None, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    axis, count = axis_in(x.rank, axis), len(context.outputs)
    if split is not None:
        return pieces(context, x, axis, context.sizes(split, "its lengths"))
    require(num_outputs in (0, count), f"it has {count} outputs, not {num_outputs}")
    size = x.shape[axis]
    length = ceil_divide(size, count) if num_outputs else size // count
    last = size - length * (count - 1) if num_outputs else length
    last = context.at_least(0, last, f"a size of {size} cannot be split in {count}")
    return pieces(context, x, axis, [*[length] * (count - 1), last])


@lowers("Slice")
def _slice(context: Context, x: Node, starts: Given, ends: Given, axes: Any = None, steps: Any = None) -> Node:
    firsts, stops = (context.elements(bounds, "its bounds") for bounds in (starts, ends))
    listed = axes_in(context, x.rank, range(len(firsts)) if axes is None else axes)
    strides = [1] * len(firsts) if steps is None else context.numbers(steps, "its steps")
    for axis, start, end, step in zip(listed, firsts, stops, strides, strict=True):
        require(step != 0, "a step is zero")
        size, step = x.shape[axis], max(-MOST_ELEMENTS, min(step, MOST_ELEMENTS))
        first, stop = (context.size(bound, signed=True, reach=size + 1) for bound in (start, end))
        if {first, stop} & {1, -1}:
            context.is_below(0, size)  # Where an axis is known not to be empty, its ends are simple.
        if (back := int(step < 0)) and stop in _TO_THE_END:
            stop = -MOST_ELEMENTS - 1
        first = _position(context, first, size, 0, size - back)
        stop = _position(context, stop, size, -back, size - back)
        count = maximum(ceil_divide(first - stop if back else stop - first, abs(step)), 0)
        x = ops.narrow(x, axis, first, count, 1 if count == 1 else step)
    return x


def _position(context: Context, index: Size, size: Size, low: Size, high: Size) -> Size:
    """An index that may count from the end, clamped."""
    if isinstance(index, int) and abs(index) > MOST_ELEMENTS:
        return high if index > 0 else minimum(low, high)
    index += size * context.is_below(index, 0)
    return minimum(index if at_most(low, index) else maximum(index, low), high)


def _reflected(index: Size, size: Size) -> Size:
    period = maximum(2 * (size - 1), 1)
    return minimum(index % period, period - index % period)


_BORDERS: dict[str, Callable[[Size, Size], Size]] = {
    "edge": lambda index, size: minimum(maximum(index, 0), size - 1),
    "reflect": _reflected,
    "wrap": lambda index, size: index % size,
}


@lowers("Pad", since=2)
def _pad(
    context: Context, x: Node, pads: Given, value: Node | float | None = None, axes: Any = None, mode: str = "constant"
) -> Node:
    listed, amounts = axes_in(context, x.rank, axes), context.sizes(pads, "its pads", signed=True)
    require(len(amounts) == 2 * len(listed), f"it has {len(amounts)} pads for {len(listed)} axes")
    before, after = (
        [dict(zip(listed, side, strict=True)).get(axis, 0) for axis in range(x.rank)]
        for side in (amounts[: len(listed)], amounts[len(listed) :])
    )
    padded = map(sum, zip(before, x.shape, after, strict=True))
    shape = [context.at_least(0, size, "its pads crop more than there is") for size in padded]
    if set(amounts) <= {0}:
        return x
    if mode == "constant":
        fill = scalar(value) if isinstance(value, Node) else ops.constant(value or 0, x.dtype)
        number = context.number(fill)
        return ops.place(
            ops.broadcast(fill, shape) if number is None else ops.constant(number, x.dtype, shape), x, before
        )
    border = chosen(mode, _BORDERS)
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        if (low, high) != (0, 0):
            x = _bordered(context, x, axis, low, high, border)
    return x


def _bordered(context: Context, x: Node, axis: int, low: Size, high: Size, border: Callable[..., Size]) -> Node:
    cropped, size = maximum(-low, 0), x.shape[axis]
    kept = size - cropped - maximum(-high, 0)
    context.require(kept - 1, "there is nothing to pad with")

    def source(*at: Size) -> Sequence[Size]:
        return with_axis(at, axis, cropped + border(at[axis] - maximum(low, 0), kept))

    return ops.remap(x, with_axis(x.shape, axis, low + size + high), source)


@lowers("Trilu")
def _triangle(context: Context, x: Node, k: Node | None = None, upper: int = 1) -> Node:
    rows, columns = ops.iota(x.shape, x.rank - 2), ops.iota(x.shape, x.rank - 1)
    require(x.rank > 1, "it takes matrices")
    diagonal = scalar(k) if k else 0
    return ops.select(columns - rows >= diagonal if upper else columns - rows <= diagonal, x, 0)


@lowers("DepthToSpace")
def _depth_to_space(context: Context, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    sizes, order = chosen(mode, {"DCR": ((*block, depth), (3, 4, 1, 5, 2)), "CRD": ((depth, *block), (1, 4, 2, 5, 3))})
    turned = ops.transpose(reshaped(context, x, (batch, *sizes, height, width)), (0, *order))
    return ops.reshape(turned, (batch, depth, height * blocksize, width * blocksize))


@lowers("SpaceToDepth")
def _space_to_depth(context: Context, x: Node, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = context.fit(x, (batch, channels, rows * blocksize, columns * blocksize))
    order = chosen(mode, {"DCR": (3, 5, 1), "CRD": (1, 3, 5)})
    turned = ops.transpose(ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), (0, *order, 2, 4))
    return ops.reshape(turned, (batch, channels * blocksize**2, rows, columns))
