"""Stops a run at the first op whose result is NaN, infinite or too large."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.compat.pickling import PublicError
from graphkiln.diagnostics.instrumentation import Point
from graphkiln.diagnostics.monitors import Monitor, matches
from graphkiln.ir.attributes import map_sizes, symbols_in
from graphkiln.ir.locations import BACKWARD, line_of, quoted
from graphkiln.ir.symbolic import substitute
from graphkiln.ir.text import printable

_OPERANDS_SHOWN = 6


class WatchError(PublicError, FloatingPointError):
    """A watchpoint has stopped a program, before it changed any state."""

    name: str  # the op's
    source: str | None  # "file:line"
    step: int


class Watchpoint(Monitor):
    """The monitor behind `graphkiln.watch`."""

    measures = True

    def __init__(self, nan: bool, overflow: bool, infinity: bool, above: float | None, *others: Any) -> None:
        super().__init__(*others)
        self._nan, self._overflow, self._infinity, self._above = nan, overflow, infinity, above

    def see_peaks(self, points: Sequence[Point], peaks: Mapping[Point, float], sizes: Mapping[str, int]) -> None:
        for point in points:
            if not point.is_given and (finding := self._finding(point, peaks)) and matches(point.name, self.patterns):
                error = WatchError(self._message(point, finding, peaks, sizes))
                error.name, error.source, error.step = point.name, line_of(point.source), self.step
                raise error

    def _finding(self, point: Point, peaks: Mapping[Point, float]) -> str | None:
        if math.isnan(peak := peaks[point]):
            return "gave NaN" if self._nan else None
        if math.isinf(peak):
            has_finite_operands = all(math.isfinite(peaks[operand]) for operand in point.operands)
            if has_finite_operands and not point.has_infinite_constant and (self._overflow or self._infinity):
                return "made an infinity from finite values"
            if self._infinity:
                return "gave an infinity"
        if self._above is not None and peak > self._above:
            return f"gave a magnitude of {peak:.6g}, which is above {self._above:g},"
        return None

    def _message(self, point: Point, finding: str, peaks: Mapping[Point, float], sizes: Mapping[str, int]) -> str:
        values = {symbol: sizes[symbol.name] for symbol in symbols_in(point.tensor) if symbol.name in sizes}
        tensor = map_sizes(point.tensor, lambda size: substitute(size, values))
        op = f"The gradient of {point.name.removesuffix(BACKWARD)}" if point.name.endswith(BACKWARD) else point.name
        lines = [f"{op} {finding} in step {self.step}. Its result is {tensor}."]
        if line := line_of(point.source):
            file, _, number = line.rpartition(":")
            lines.append(f'  File "{file}", line {number}')
            lines += [f"    {text}"] if (text := quoted(line)) else []
        worst_first = sorted(point.operands, key=lambda operand: (not math.isnan(peaks[operand]), -peaks[operand]))
        for operand in worst_first[:_OPERANDS_SHOWN]:
            state = "holds NaN" if math.isnan(peaks[operand]) else f"reaches a magnitude of {peaks[operand]:.6g}"
            lines.append(f"  Its input {operand.name} {state}.")
        return "\n".join(map(printable, lines))
