"""Convolution and its gradients, each one contraction over a view of windows.

Operands and results are channels-first, as in PyTorch and ONNX; the work is channels-last, and the layout pass
cancels the transposes between layers. Weights are `[outputs, inputs / groups, *taps]`.
"""

import itertools
import math
from typing import Any, NamedTuple

from graphkiln.ir import Node, ops
from graphkiln.ir.library.spatial import winograd
from graphkiln.ir.library.spatial.overlap_add import is_short, overlap_added, taps_as_outputs
from graphkiln.ir.library.spatial.windows import Window, channels_first, channels_last, windows
from graphkiln.ir.ops.reductions import repaired
from graphkiln.ir.ops.views import flatten
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, divides, hint_of, product

_CHANNEL_BLOCKS = 64, 32
_SHORTEST_RUN = 32
_FEW_CHANNELS = 7
_FEWEST_IMAGES = 6  # to fill a register tile
_MOSTLY_INSIDE = 0.85
_MOST_PHASES = 2  # along one axis; each is a kernel


class Geometry(NamedTuple):
    """A convolution's strides, padding, dilations and groups."""

    strides: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis; the result's size implies the padding after
    dilations: tuple[int, ...]
    groups: int

    def windows(self, counts: Shape, taps: Shape) -> list[Window]:
        axes = zip(counts, taps, self.padding, self.strides, self.dilations, strict=True)
        return [Window(count, size, -low, stride, dilation) for count, size, low, stride, dilation in axes]


def _contract(a: Node, left: str, b: Node, right: str, result: str, sizes: dict[str, Size]) -> Node:
    """Contracts operands whose axes are given as letters, leaving out the group if there is only one."""
    terms = [term.replace("g", "") if sizes["g"] == 1 else term for term in (left, right, result)]
    a, b = (ops.reshape(x, [sizes[letter] for letter in term]) for x, term in zip((a, b), terms, strict=False))
    return ops.contract(f"{terms[0]},{terms[1]}->{terms[2]}", a, b)


def _trimmed(x: Node, axes: list[Window]) -> tuple[list[Window], list[int]]:
    pairs = list(map(Window.trimmed, axes, x.shape[2:]))
    return [axis for axis, _ in pairs], [first for _, first in pairs]


def _suits_winograd(x: Node, axes: list[Window], groups: int, outputs: Size, frozen: bool = False) -> bool:
    is_dense = [(axis.taps, axis.step, abs(axis.tap_step)) for axis in axes] == [(3, 1, 1)] * 2 and groups == 1
    counts = tuple(axis.places for axis in axes)
    return is_dense and x.dtype.is_float and winograd.pays(x.shape[0], counts, x.shape[1], outputs, frozen)


def _is_mostly_border(x: Node, axes: list[Window], groups: int) -> bool:
    """Then one place's windows for the whole batch go together, and the kernel skips the padding that they share."""
    if hint_of(x.shape[0]) < _FEWEST_IMAGES or hint_of(x.shape[1]) // groups < _CHANNEL_BLOCKS[-1]:
        return False
    return math.prod(map(Window.share_inside, axes, x.shape[2:])) < _MOSTLY_INSIDE


def _in_order(x: Node, positions: str) -> Node:
    """Channels last, and the batch before or after the places as in `positions`."""
    return channels_last(x) if positions[0] == "n" else ops.transpose(x, [*range(2, x.rank), 0, 1])


def _patches(x: Node, axes: list[Window], groups: int, by_place: bool) -> tuple[Node, str, str, dict[str, Size]]:
    """`[*positions, *taps, channels]`, the letters of the first two groups, and those letters' sizes."""
    places, taps = "pqr"[: len(axes)], "ijk"[: len(axes)]
    sizes = {"n": x.shape[0]} | dict(zip(places + taps, [x.places for x in axes] + [x.taps for x in axes], strict=True))
    if not by_place:
        run = x.shape[1] if x.shape[1] == groups else x.shape[1] // groups  # channels that are read side by side
        return (
            windows(channels_last(x), axes, contiguous_taps=at_most(run, _SHORTEST_RUN - 1)),
            f"n{places}",
            taps,
            sizes,
        )
    batch, channels, *space = x.shape
    one_image = ops.reshape(_in_order(x, places), (1, *space, batch * channels))
    shape = [*(sizes[letter] for letter in f"{places}n{taps}"), channels]

    def index_map(*at: Size) -> list[Size]:
        return [0, *at[: len(axes)], *at[len(axes) + 1 : -1], at[len(axes)] * channels + at[-1]]

    return ops.remap(windows(one_image, axes), shape, index_map), f"{places}n", taps, sizes


def _axis_to_spread(x: Node, axes: list[Window], kept: Size, groups: int) -> int | None:
    """An axis whose taps are better taken as more outputs: they mostly see padding, or the outputs are too few."""
    is_narrow = groups == 1 and hint_of(kept) <= _FEW_CHANNELS < hint_of(x.shape[1])
    for number, axis in reversed(list(enumerate(axes))):
        if axis.step == 1 and axis.taps != 1 and (is_narrow or is_short(x.shape[2 + number], axis)):
            return number
    return None


def _correlate(x: Node, axes: list[Window], weight: Node, groups: int, transposed: bool, frozen: bool = False) -> Node:
    """Sums windows against weights, over the weights' inputs or, if `transposed`, their outputs."""
    axes, skipped = _trimmed(x, axes)
    for number, (axis, first) in enumerate(zip(axes, skipped, strict=True), 2):
        weight = ops.narrow(weight, number, first, axis.taps)
    summed, kept = x.shape[1] // groups, weight.shape[1] if transposed else weight.shape[0] // groups
    if (spread := _axis_to_spread(x, axes, kept, groups)) is not None:
        axis, axes[spread] = axes[spread], Window(x.shape[2 + spread], 1, 0, 1, 1)
        terms = _correlate(x, axes, taps_as_outputs(weight, spread, groups, transposed), groups, transposed, frozen)
        sums = overlap_added(ops.reshape(terms, (*terms.shape[:-1], groups, axis.taps, kept)), 1 + spread, axis)
        return ops.reshape(sums, (*sums.shape[:-2], groups * kept))
    is_quick = _suits_winograd(x, axes, groups, kept, frozen)
    patches, positions, taps, sizes = _patches(x, axes, groups, not is_quick and _is_mostly_border(x, axes, groups))
    # Summing a few channels over all taps, then the next few, reads both operands nearly in order.
    block = next((size for size in _CHANNEL_BLOCKS if divides(size, summed) and product(weight.shape[2:]) != 1), summed)
    sizes |= {"g": groups, "b": summed // block if block != 0 else 1, "c": block, "o": kept}
    stored, wanted = f"{positions}{taps}gbc", f"{positions}b{taps}gc"
    patches = ops.reshape(patches, [sizes[letter] for letter in stored])
    patches = ops.remap(patches, [sizes[x] for x in wanted], lambda *at: [at[wanted.index(x)] for x in stored])
    result = _contract(patches, wanted, weight, f"gbco{taps}" if transposed else f"gobc{taps}", f"{positions}go", sizes)
    if is_quick:
        # Without the marker, CSE would keep parts of the forward pass's transform for the gradient.
        by_tap = ops.transpose(ops.recompute(weight, x) if transposed else weight, [2, 3, 0, 1])
        for flipped in (0, 1) if transposed else ():
            by_tap = ops.narrow(by_tap, flipped, 2, 3, -1)
        starts = [axis.start - 2 * transposed for axis in axes]
        result = repaired(
            winograd.correlate(channels_last(x), by_tap, result.shape[1:3], starts, "co" if transposed else "oc"),
            result,
        )
    result = ops.reshape(result, (*result.shape[: len(positions)], groups * kept))
    return result if positions[0] == "n" else ops.transpose(result, [len(axes), *range(len(axes)), len(positions)])


@ops.composite
def convolution(x: Node, weight: Node, geometry: Geometry, counts: Shape) -> Node:
    """`counts` is the result's spatial shape."""
    axes = geometry.windows(counts, weight.shape[2:])
    return channels_first(_correlate(x, axes, weight, geometry.groups, transposed=False))


@ops.composite
def frozen_convolution(x: Node, weight: Node, geometry: Geometry, counts: Shape) -> Node:
    """`convolution`, for weights that are transformed only once."""
    axes = geometry.windows(counts, weight.shape[2:])
    return channels_first(_correlate(x, axes, weight, geometry.groups, transposed=False, frozen=True))


class _Phase(NamedTuple):
    """The input positions `offset + stride * p` of one axis, and the taps that reach them."""

    offset: int
    first_tap: int
    tap_stride: int
    window: Window


def _phases(size: Size, taps: Size, stride: int, low: int, dilation: int) -> list[_Phase]:
    shared = math.gcd(stride, dilation)
    phases = []
    for first_tap in range(stride // shared):
        offset = (first_tap * dilation - low) % stride
        count, reaching = ceil_divide(size - offset, stride), ceil_divide(taps - first_tap, stride // shared)
        window = Window(count, reaching, (offset + low - first_tap * dilation) // stride, 1, -dilation // shared)
        if count != 0 and reaching != 0:
            phases.append(_Phase(offset, first_tap, stride // shared, window))
    return phases


def _by_whole_strides(y: Node, weight: Node, geometry: Geometry, sizes: Shape, number: int) -> Node:
    """Along one axis, each element of `y` makes all its taps at once, and they are summed a stride at a time."""
    strides, padding, dilations, groups = geometry
    along, stride, taps, kept = number + 1, strides[number], weight.shape[2 + number], weight.shape[1]

    def with_axis(values: tuple[Any, ...], value: Size) -> tuple[Any, ...]:
        return *values[:number], value, *values[along:]

    dense = Geometry(with_axis(strides, 1), with_axis(padding, 0), dilations, groups)
    terms = _transposed(y, taps_as_outputs(weight, number, groups, True), dense, with_axis(sizes, y.shape[1 + along]))
    outer, count = terms.shape[:-1], ceil_divide(taps, stride)
    terms = ops.reshape(terms, (*outer, groups, taps * kept))
    terms = ops.pad(terms, [0] * terms.rank, [*[0] * len(outer), 0, (count * stride - taps) * kept])
    blocks = Window(outer[along] + count - 1, count, 0, 1, -1)
    sums = overlap_added(ops.reshape(terms, (*outer, groups, count, stride * kept)), along, blocks)
    sums, last = ops.reshape(sums, (*sums.shape[:-1], stride, kept)), len(outer)
    sums = ops.transpose(sums, [*range(along + 1), last + 1, *range(along + 1, last + 1), last + 2])
    whole = ops.reshape(sums, (y.shape[0], *with_axis(sizes, blocks.places * stride), groups * kept))
    nothing = ops.constant(0, y.dtype, (y.shape[0], *sizes, groups * kept))
    return ops.place(nothing, whole, (0, *with_axis((0,) * len(sizes), -padding[number]), 0))


def _transposed(y: Node, weight: Node, geometry: Geometry, sizes: Shape) -> Node:
    strides, padding, dilations, groups = geometry
    for number in reversed(range(len(sizes))):
        if strides[number] > _MOST_PHASES and dilations[number] == 1:
            return _by_whole_strides(y, weight, geometry, sizes, number)
    result = ops.constant(0, y.dtype, (y.shape[0], *sizes, weight.shape[1] * groups))
    for phases in itertools.product(*map(_phases, sizes, weight.shape[2:], strides, padding, dilations)):
        taps = weight
        for axis, phase in enumerate(phases, 2):
            taps = ops.narrow(taps, axis, phase.first_tap, phase.window.taps, phase.tap_stride)
        part = _correlate(y, [phase.window for phase in phases], taps, groups, transposed=True)
        result = ops.place(result, part, (0, *(phase.offset for phase in phases), 0), (1, *strides, 1))
    return result


@ops.composite
def convolution_transposed(y: Node, weight: Node, geometry: Geometry, sizes: Shape) -> Node:
    """The gradient of `convolution` for an input of spatial shape `sizes`.

    No inserted zero is ever multiplied. A short stride splits it into dense convolutions, one for each phase.
    """
    return channels_first(_transposed(y, weight, geometry, sizes))


@ops.composite
def convolution_weight_gradient(x: Node, dy: Node, geometry: Geometry, shape: Shape) -> Node:
    axes, skipped = _trimmed(x, geometry.windows(dy.shape[2:], shape[2:]))
    is_quick = _suits_winograd(x, axes, geometry.groups, shape[0])
    by_place = not is_quick and _is_mostly_border(x, axes, geometry.groups)  # as the forward pass keeps `x`
    patches, positions, taps, sizes = _patches(x, axes, geometry.groups, by_place)
    sizes |= {"g": geometry.groups, "o": shape[0] // geometry.groups, "c": shape[1]}
    result = _contract(_in_order(dy, positions), f"{positions}go", patches, f"{positions}{taps}gc", f"go{taps}c", sizes)
    if is_quick:
        quick = winograd.tap_gradients(channels_last(x), channels_last(dy), [axis.start for axis in axes])
        result = repaired(quick, result)
    # Unlike a transpose, this view leaves the contraction in the order in which it reads its windows.
    used = tuple(axis.taps for axis in axes)
    by_tap = ops.reshape(result, (shape[0], product(used), shape[1]))
    gradient = ops.remap(
        by_tap, (*shape[:2], *used), lambda output, channel, *tap: (output, flatten(tap, used), channel)
    )
    return ops.place(ops.constant(0, x.dtype, shape), gradient, (0, 0, *skipped))
