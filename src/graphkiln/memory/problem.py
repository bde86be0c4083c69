"""The placement problem in the form that the greedy strategies and the search work on."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


def round_up(size: int, alignment: int = 64) -> int:
    return size + -size % alignment


@dataclass(frozen=True)
class Problem:
    """The buffers as parallel arrays. Each is live in the sections from its start up to, but not at, its stop.

    A section is a maximal set of buffers that are live together (a maximal clique). Other steps add no constraint.
    """

    sizes: Integers
    starts: Integers
    stops: Integers

    @staticmethod
    def of(sizes: Integers, start_steps: Integers, stop_steps: Integers) -> "Problem":
        births = np.unique(start_steps)
        starts, stops = births.searchsorted(start_steps), births.searchsorted(stop_steps)
        borders = np.unique(stops)
        return Problem(sizes, borders.searchsorted(starts, "right"), borders.searchsorted(stops, "right"))

    def select(self, members: Integers) -> "Problem":
        return Problem.of(self.sizes[members], self.starts[members], self.stops[members])

    @property
    def lengths(self) -> Integers:
        return self.stops - self.starts

    def loads(self) -> Integers:
        """The bytes alive in each section."""
        changes = np.zeros(self.stops.max(initial=0) + 1, np.int64)
        np.add.at(changes, self.starts, self.sizes)
        np.subtract.at(changes, self.stops, self.sizes)
        return changes.cumsum()[:-1]

    def peak(self) -> int:
        return int(self.loads().max(initial=0))

    def height(self, offsets: Integers) -> int:
        return int((offsets + self.sizes).max(initial=0))
