"""Interpolation, as in resizing and grid sampling, and its gradients."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import indexing
from graphkiln.ir.library.arithmetic import remainder, size_as
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.symbolic import Shape, Size, product

CUBIC = -0.75


def cubic(slope: float, distance: Node) -> Node:
    x = ops.elementwise("abs", distance)
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope
    return ops.select(x <= 1, near, ops.select(x >= 2, 0, far))


def _cubic_derivative(distance: Node) -> Node:
    x = ops.elementwise("abs", distance)
    rising = ops.select(x <= 1, (3 * (CUBIC + 2) * x - 2 * (CUBIC + 3)) * x, ((3 * x - 10) * x + 8) * CUBIC)
    return ops.select(distance < 0, -rising, rising)


class Tap(NamedTuple):
    """One input element that contributes to an interpolated value along an axis, with its weight."""

    place: Node
    weight: Node
    slope: Node  # the weight's derivative by the position read


def taps_around(position: Node, reach: int) -> list[Tap]:
    """Linear interpolation has a reach of one, and cubic of two. Here the places are still floats."""
    floor, one = ops.elementwise("floor", position), ops.constant(1, position.dtype)
    past = position - floor
    if reach == 1:
        return [Tap(floor, 1 - past, -one), Tap(floor + 1, past, one)]
    return [Tap(floor + step, cubic(CUBIC, past - step), _cubic_derivative(past - step)) for step in range(-1, 3)]


def blend(x: Node, axis: int, sources: Sequence[Node], weights: Sequence[Node] = ()) -> Node:
    """Element `i` of the new axis sums `weights[tap][i] * x[sources[tap][i]]`. One source needs no weight."""
    terms = [indexing.take(x, source, axis) for source in sources]
    if weights:
        terms = [term * indexing.along(weight, axis, x.rank) for term, weight in zip(terms, weights, strict=True)]
    return sum(terms[1:], terms[0])


def blend_gradient(dy: Node, axis: int, size: Size, sources: Sequence[Node], weights: Sequence[Node] = ()) -> Node:
    order = [axis, *range(axis), *range(axis + 1, dy.rank)]
    rows = ops.transpose(dy, order)
    if weights:
        factors = ops.reshape(ops.concat(weights, 0), (len(weights), rows.shape[0], *[1] * (dy.rank - 1)))
        rows = ops.reshape(rows * factors, (len(weights) * rows.shape[0], *rows.shape[1:]))
    return ops.transpose(ops.scatter_reduce("add", rows, ops.concat(sources, 0), size), ops.inverse_order(order))


class GridMode(NamedTuple):
    """The interpolation and padding modes of a grid sample."""

    reach: int  # zero for the nearest element
    padding: str  # "zeros", "border" or "reflection"
    aligns_corners: bool
    rounds_first: bool = False  # The nearest element is picked before the reflection, which turns ties the other way.


def _grid_taps(coordinate: Node, size: Size, mode: GridMode) -> list[Tap]:
    """For coordinates from -1 to 1. The place of an element that lies outside is -1."""
    count, one = size_as(size, coordinate.dtype), ops.constant(1, coordinate.dtype)
    low, span = (0, count - 1) if mode.aligns_corners else (-0.5, count)

    def padded(at: Node) -> tuple[Node, Node]:
        """The position that is read, and its derivative."""
        direction = one
        if mode.padding == "zeros":
            return at, direction
        if mode.padding == "reflection":
            folded = remainder(at - low, 2 * span)
            direction = ops.select(folded < span, one, -one)
            at = ops.select(folded < span, folded, 2 * span - folded) + low
        is_within = (at > 0) & (at < count - 1)
        return ops.select(at > 0, ops.elementwise("min", at, count - 1), 0), ops.select(is_within, direction, 0)

    at, scale = (coordinate + 1) * (span / 2) + low, span / 2
    if mode.reach == 2:
        taps = [tap._replace(place=padded(tap.place)[0]) for tap in taps_around(at, 2)]
    else:
        at, direction = padded(ops.elementwise("round", at) if mode.rounds_first and not mode.reach else at)
        scale *= direction
        taps = taps_around(at, 1) if mode.reach else [Tap(ops.elementwise("round", at), one, one)]
    return [
        Tap(ops.cast(ops.select((index >= 0) & (index < count), index, -1), DType.I64), weight, slope * scale)
        for index, weight, slope in taps
    ]


def _corners(x: Node, grid: Node, mode: GridMode) -> Iterator[tuple[Node, tuple[Tap, ...]]]:
    """Each combination of the axes' taps, with its pixel's number in the batch or -1. All have the grid's shape."""
    sizes = x.shape[2:]
    taps = [_grid_taps(ops.narrow(grid, -1, len(sizes) - 1 - axis, 1), n, mode) for axis, n in enumerate(sizes)]
    image = ops.iota((*grid.shape[:-1], 1))
    for corner in itertools.product(*taps):
        is_inside = functools.reduce(Node.__and__, (tap.place >= 0 for tap in corner))
        pixel = indexing.flat_positions([image, *(tap.place for tap in corner)], (x.shape[0], *sizes))
        yield ops.select(is_inside, pixel, -1), corner


def _pixels(x: Node, numbers: Node) -> Node:
    rows = ops.reshape(channels_last(x), (x.shape[0] * product(x.shape[2:]), x.shape[1]))
    return ops.select(numbers >= 0, indexing.take(rows, ops.reshape(numbers, numbers.shape[:-1]), 0), 0)


def _weight(corner: Sequence[Tap], differentiated: int | None = None) -> Node:
    factors = [tap.slope if axis == differentiated else tap.weight for axis, tap in enumerate(corner)]
    return math.prod(factors[1:], start=factors[0])


def grid_sample(x: Node, grid: Node, mode: GridMode) -> Node:
    """`x` is `[batch, channels, *space]`, and the grid's last axis holds a coordinate for each axis, the last first."""
    terms = [_pixels(x, numbers) * _weight(corner) for numbers, corner in _corners(x, grid, mode)]
    return channels_first(sum(terms[1:], terms[0]))


def grid_sample_gradients(dy: Node, x: Node, grid: Node, mode: GridMode) -> tuple[Node, Node]:
    dy, corners = channels_last(dy), list(_corners(x, grid, mode))
    points, channels = product(grid.shape[:-1]), x.shape[1]
    space: Shape = (x.shape[0], *x.shape[2:])
    targets = ops.concat([ops.reshape(numbers, [points]) for numbers, _ in corners], 0)
    weights = [ops.reshape(ops.broadcast(_weight(corner), at.shape), (1, points, 1)) for at, corner in corners]
    shares = ops.concat(weights, 0) * ops.reshape(dy, (points, channels))
    dx = ops.scatter_reduce("add", ops.reshape(shares, (targets.numel, channels)), targets, product(space))
    dx = channels_first(ops.reshape(dx, (*space, channels)))
    if not mode.reach:
        return dx, ops.constant(0, grid.dtype, grid.shape)
    pulls = [ops.reduce("add", _pixels(x, numbers) * dy, [-1], keep_axes=True) for numbers, _ in corners]
    columns = []
    for axis in reversed(range(x.rank - 2)):
        terms = [pull * _weight(corner, axis) for pull, (_, corner) in zip(pulls, corners, strict=True)]
        columns.append(sum(terms[1:], terms[0]))
    return dx, ops.concat(columns, -1)
