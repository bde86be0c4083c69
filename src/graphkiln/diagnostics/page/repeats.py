"""Finds the repeated layers in a list of kernels, so that the HTML report can fold them."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

_PERIODS_TRIED = 64


class Stretch(NamedTuple):
    """The `period` kernels from `start`, which occur this many `times` in a row."""

    start: int
    period: int
    times: int


def stretches(names: Sequence[str]) -> list[Stretch]:
    """They cover the list, in order. From each position, the repetition that hides the most wins."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)

    def repeated(start: int, period: int) -> Stretch:
        times, first = 1, names[start : start + period]
        while names[start + times * period : start + (times + 1) * period] == first:
            times += 1
        return Stretch(start, period, times)

    found, start = list[Stretch](), 0
    while start < len(names):
        later = positions[names[start]]
        periods = [position - start for position in later[bisect_right(later, start) :][:_PERIODS_TRIED]]
        best = max((repeated(start, period) for period in (1, *periods)), key=lambda x: x.period * (x.times - 1))
        found.append(best)
        start += best.period * best.times
    return found
