"""Runs instrumented programs in place of the plain ones while a watchpoint or a tensor dump is active."""

import functools
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.driver import compile_program
from graphkiln.diagnostics.instrumentation import InstrumentedGraph, Point, on_host_memory
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.runtime.observers import Execute, Lap, observing
from graphkiln.runtime.origin import Origin
from graphkiln.runtime.program import BoundProgram, Program

_MOST_BINDINGS = 16
_NAMES_SHOWN = 8


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Monitor:
    """The base of watchpoints and tensor dumps: it receives the values of chosen ops in chosen steps.

    One call may run several programs, so steps are counted by `call_of_run`, which gives one object for each call.
    """

    measures = False  # It wants each op's largest magnitude, and otherwise whole tensors.

    def __init__(self, names: str | Iterable[str], steps: Container[int] | None, call_of_run: Callable[[], object]):
        self.patterns = (names,) if isinstance(names, str) else tuple(names)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
            raise TypeError(f"names must be a pattern such as 'encoder.*', or a list of them, not {names!r}")
        if steps is not None and (isinstance(steps, str) or not isinstance(steps, Container)):
            raise TypeError(f"steps must be a list or a range of step numbers, not {steps!r}")
        self.step, self.names_seen = -1, dict[str, None]()
        self._steps, self._call_of_run = steps, call_of_run
        self._call: object = None

    def wants_run(self) -> bool:
        """Counts the steps, so it is called once for each run. The call is None for one that goes on."""
        if (call := self._call_of_run()) is not None and call is not self._call:
            self._call, self.step = call, self.step + 1
        self.step = max(self.step, 0)
        return self._steps is None or self.step in self._steps

    def see_peaks(self, points: Sequence[Point], peaks: Mapping[Point, float], sizes: Mapping[str, int]) -> None: ...

    def see_value(self, name: str, value: Array) -> None: ...


class _InstrumentedProgram:
    """A program compiled again with instrumentation. It takes a session's weights as they were before folding."""

    @collector_paused()
    def __init__(self, origin: Origin, measures: bool, patterns: tuple[str, ...]) -> None:
        self.tapped = InstrumentedGraph(origin.graph(), measures, functools.partial(matches, patterns=patterns))
        program = compile_program(self.tapped.graph, origin.target)
        del self.tapped.graph
        self._bind = functools.lru_cache(_MOST_BINDINGS)(lambda sizes: program.bind(dict(sizes)))
        self._weights = {n: np.require(weight, requirements=["C", "A"]) for n, weight in origin.weights.items()}
        self._folded = origin.folded

    def run(
        self, bound: BoundProgram, addresses: Sequence[int], host: HostHandler | None, monitors: list[Monitor]
    ) -> None:
        addresses, peaks = list(addresses[self._folded :]), dict[Point, float]()
        for number, weight in self._weights.items():
            addresses.insert(number, weight.ctypes.data)

        def on_host(call: str, operands: Sequence[Any], *rest: Any) -> None:
            if points := self.tapped.peaks.get(call):
                peaks.update(zip(points, (max(float(peak), 0) for peak in operands), strict=True))
                for monitor in monitors:
                    monitor.see_peaks(points, peaks, bound.sizes)
            elif name := self.tapped.values.get(call):
                value = on_host_memory(operands[0])
                for monitor in monitors:
                    monitor.see_value(name, value)
            else:
                assert host, "the graph has host ops, but no handler was given"
                host(call, operands, *rest)

        self._bind(tuple(bound.sizes.items())).allocating(bound.allocate).execute(addresses, on_host)


_monitors: list[Monitor] = []
_instrumented = weakref.WeakKeyDictionary[Program, dict[tuple[bool, tuple[str, ...]], _InstrumentedProgram]]()


def _run(bound: BoundProgram, execute: Execute, addresses: Sequence[int], host: HostHandler | None) -> Sequence[Lap]:
    monitors, origin = [monitor for monitor in _monitors if monitor.wants_run()], bound.program.origin
    if not monitors or not origin:
        return execute(addresses, host)
    dumped = tuple(pattern for monitor in monitors if not monitor.measures for pattern in monitor.patterns)
    key = any(monitor.measures for monitor in monitors), dumped
    if key not in (known := _instrumented.setdefault(bound.program, {})):
        known[key] = _InstrumentedProgram(origin, *key)
    for monitor in monitors:
        tapped = known[key].tapped
        measured = (point.name for points in tapped.peaks.values() for point in points)
        monitor.names_seen |= dict.fromkeys(measured if monitor.measures else tapped.names)
    known[key].run(bound, addresses, host, monitors)
    return ()


@contextmanager
def monitoring(monitor: Monitor) -> Iterator[None]:
    _monitors.append(monitor)
    try:
        with observing(_run):
            yield
    finally:
        _monitors.remove(monitor)
    if monitor.step < 0:
        warnings.warn("No compiled program ran inside this block, so it saw no tensor.", stacklevel=3)
    elif (seen := list(monitor.names_seen)) and not any(matches(name, monitor.patterns) for name in seen):
        message = f"No tensor is named like {list(monitor.patterns)}. Some names are {seen[:_NAMES_SHOWN]}."
        warnings.warn(message, stacklevel=3)
