"""Hooks through which diagnostics watch or replace the runs of every program. With none set, a run pays one test."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from graphkiln.compat.loaded_torch import PROFILER_FLAG, PROFILER_MODULE
from graphkiln.ir.interpreter import HostHandler


class Lap(NamedTuple):
    """One timed launch, in nanoseconds of the monotonic clock."""

    launch: int  # counts a bound program's `launches`
    start: int
    stop: int


Execute = Callable[[Sequence[int], HostHandler | None], Sequence[Lap]]
# Takes the bound program, what would run it, its addresses and its host handler.
Observer = Callable[[Any, Execute, Sequence[int], HostHandler | None], Sequence[Lap]]

# Called whenever a run returns to Python before its end, which is always before it changes any state.
on_pause: ContextVar[Callable[[], None] | None] = ContextVar("on_pause", default=None)

_observers: list[Observer] = []
_module = sys.modules.get


def is_observed() -> bool:
    return True if _observers else getattr(_module(PROFILER_MODULE), PROFILER_FLAG, False)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """It sees the runs of all threads, since a backward pass or an asynchronous run may have its own."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def run_observed(bound: Any, addresses: Sequence[int], host: HostHandler | None) -> None:
    execute: Execute = bound.execute
    for observer in dict.fromkeys(_observers):
        execute = functools.partial(observer, bound, execute)
    profiler: Any = _module(PROFILER_MODULE)
    is_recorded = getattr(profiler, PROFILER_FLAG, False)
    with profiler.record_function(bound.program.title) if is_recorded else nullcontext():
        execute(addresses, host)
