"""Switches profiling on for every program, and times host ops. Each backend times its own launches."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln.ir.interpreter import HostHandler
from graphkiln.runtime.observers import Execute, Lap, observing

_depth = 0


def timed(host: HostHandler | None, note: Callable[[str, int], None]) -> HostHandler | None:
    """`note` gets each call when it has ended, and the clock at its start."""

    def call_timed(call: str, *arguments: Any) -> None:
        assert host
        start = time.monotonic_ns()
        host(call, *arguments)
        note(call, start)

    return host and call_timed


def _time_host_ops(bound: Any, execute: Execute, addresses: Sequence[int], host: HostHandler | None) -> Sequence[Lap]:
    totals = Counter[str]()
    laps = execute(addresses, timed(host, lambda call, start: totals.update({call: time.monotonic_ns() - start})))
    bound.host_profiles.append(totals)
    return laps


@contextmanager
def timing() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        with observing(_time_host_ops):
            yield
    finally:
        _depth -= 1


def is_profiling() -> bool:
    return _depth > 0
