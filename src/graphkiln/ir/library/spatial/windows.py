"""Sliding windows over channels-last tensors, as views."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Node, ops
from graphkiln.ir.dtypes import Scalar
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.symbolic import Size, at_most, hint_of, maximum


class Window(NamedTuple):
    """Along one axis, tap `t` of window `p` reads element `start + step * p + tap_step * t`."""

    places: Size  # how many windows there are
    taps: Size
    start: Size
    step: int
    tap_step: int

    def overhang(self, size: Size) -> tuple[Size, Size]:
        """How far the windows reach before and after an axis of this size."""
        reach = self.tap_step * (self.taps - 1)
        first, last = (self.start, self.start + reach) if self.tap_step > 0 else (self.start + reach, self.start)
        return maximum(0, -first), maximum(0, last + self.step * (self.places - 1) + 1 - size)

    def trimmed(self, size: Size) -> tuple["Window", int]:
        """Without the taps that see only padding, and how many of them came first."""
        if not isinstance(self.taps, int) or not all(isinstance(n, int) for n in (self.start, self.places, size)):
            return self, 0
        starts = (self.start + self.tap_step * tap for tap in range(self.taps))
        reach = self.step * (self.places - 1)
        useful = [tap for tap, start in enumerate(starts) if at_most(-reach, start) and at_most(start, size - 1)] or [0]
        return self._replace(taps=len(useful), start=self.start + self.tap_step * useful[0]), useful[0]

    def share_inside(self, size: Size) -> float:
        """Of all taps of all windows, at typical sizes."""
        places, taps, start = map(hint_of, (self.places, self.taps, self.start))
        reads = start + self.step * np.arange(places)[:, None] + self.tap_step * np.arange(taps)
        return float(np.mean((reads >= 0) & (reads < hint_of(size)))) if reads.size else 1


def channels_last(x: Node) -> Node:
    return ops.transpose(x, [0, *range(2, x.rank), 1])


def channels_first(x: Node) -> Node:
    return ops.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def windows(x: Node, axes: Sequence[Window], fill: Scalar = 0, contiguous_taps: bool = False) -> Node:
    """`[batch, *space, channels]` as `[batch, *counts, *taps, channels]`, with `fill` outside.

    `contiguous_taps` pads in memory, so that a window's neighbouring taps can be read as one stretch.
    """
    before, after = zip(*(axis.overhang(size) for axis, size in zip(axes, x.shape[1:-1], strict=True)), strict=True)
    padded = ops.pad(x, (0, *before, 0), (0, *after, 0), fill)
    if contiguous_taps:
        padded = COPY(padded)

    def index_map(*at: Size) -> list[Size]:
        places = zip(axes, before, at[1:], at[1 + len(axes) :], strict=False)
        return [at[0], *(low + axis.start + axis.step * p + axis.tap_step * t for axis, low, p, t in places), at[-1]]

    shape = (x.shape[0], *(axis.places for axis in axes), *(axis.taps for axis in axes), x.shape[-1])
    return ops.remap(padded, shape, index_map)
