"""`graphkiln.profile`, and its timeline in Chrome's trace format."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphkiln.compiler.stages import INPUT, listening
from graphkiln.ir.interpreter import HostHandler
from graphkiln.runtime.files import saving
from graphkiln.runtime.observers import Execute, Lap, observing
from graphkiln.runtime.profiling import timed, timing
from graphkiln.runtime.program import BoundProgram, Kernel


@contextmanager
def profile(trace: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Times every kernel of the compiled calls made inside. `explain` then reports the medians.

    Args:
        trace: A file for a timeline of each call, kernel and compiler stage, which Perfetto and chrome://tracing open.
    """
    if trace is None:
        with timing():
            yield
        return
    timeline = _Timeline()
    timeline.save(Path(trace))  # A bad path is better known before the calls than after them.
    try:
        with observing(timeline.add_run), listening(timeline.add_stage), timing():
            yield
    finally:
        timeline.save(Path(trace))


class _Timeline:
    def __init__(self) -> None:
        self._start, self._events = time.monotonic_ns(), list[dict[str, Any]]()
        # Kernels are described at the end, so that no gap opens between calls.
        self._runs: list[tuple[BoundProgram, int, Sequence[Lap]]] = []

    def add_stage(self, name: str, seconds: float, result: object) -> None:
        if name != INPUT:
            self._add_until_now(name, "compile", time.monotonic_ns() - int(seconds * 1e9))

    def add_run(
        self, bound: BoundProgram, execute: Execute, addresses: Sequence[int], host: HostHandler | None
    ) -> Sequence[Lap]:
        def add_host_op(call: str, start: int) -> None:
            if step := next((step for step in bound.host_steps if step.call == call), None):
                self._add_until_now(step.name, "host", start, sources=step.sources)

        start = time.monotonic_ns()
        laps = execute(addresses, timed(host, add_host_op))
        self._add_until_now(bound.program.title, "call", start)
        self._runs.append((bound, threading.get_native_id(), laps))
        return laps

    def _add_until_now(self, name: str, kind: str, start: int, **details: Any) -> None:
        self._events.append(self._event(name, kind, start, time.monotonic_ns(), threading.get_native_id(), details))

    def _event(self, name: str, kind: str, start: int, stop: int, thread: int, details: Any) -> dict[str, Any]:
        times = {"ts": (start - self._start) / 1e3, "dur": (stop - start) / 1e3}
        return {"name": name, "cat": kind, "ph": "X", **times, "pid": os.getpid(), "tid": thread, "args": details}

    def save(self, path: Path) -> None:
        with saving(path) as file:
            file.write(json.dumps({"traceEvents": self._all_events(), "displayTimeUnit": "ms"}).encode())

    def _all_events(self) -> list[dict[str, Any]]:
        events, known = list(self._events), dict[tuple[BoundProgram, int], Kernel]()
        for bound, thread, laps in self._runs:
            for launch, start, stop in laps:
                if (bound, launch) not in known:
                    known[bound, launch] = bound.kernel(bound.launches[launch])
                kernel = known[bound, launch]
                details = {"kernel": kernel.name, "sources": kernel.sources, "names": kernel.names}
                events.append(self._event(kernel.title, "kernel", start, stop, thread, details))
        return sorted(events, key=lambda event: (event["ts"], -event["dur"]))
