"""Times each launch from inside the task table, so that Python's own time is no part of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from graphkiln.codegen.cpu.emitter import Function
from graphkiln.ir import DType
from graphkiln.runtime.loader import runtime_function
from graphkiln.runtime.table import ZERO_SLOT, Argument, Barrier, Call, Launch, Task
from graphkiln.runtime.threads import Words

_depth = 0


@contextmanager
def profile() -> Iterator[None]:
    """Times every kernel of the compiled calls made inside. `explain` then reports the medians."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_profiling() -> bool:
    return _depth > 0


def _emit_add_clock(function: Function) -> None:
    """Adds the clock's nanoseconds, times the second argument, to the word at the first. The next one counts."""
    arguments, now = Words(function.pointer_parameter()), Words(function.allocate("[2 x i64]"))
    function.call("clock_gettime", [function.constant(time.CLOCK_MONOTONIC, DType.I32), now.start], DType.I32)
    total = Words.at_address(arguments[0])
    total[0], total[1] = total[0] + (now[0] * 10**9 + now[1]) * arguments[1], total[1] + 1


class Stopwatch:
    """Adds up the time of numbered launches, over every trip of a loop."""

    def __init__(self, count: int) -> None:
        self._totals = np.zeros((count, 2), np.int64)

    def around(self, launch: Launch, number: int) -> list[Task]:
        """Tasks that run the launch on its own."""
        return [self._reading(number, -1), Barrier(), launch, Barrier(), self._reading(number, 1), Barrier()]

    def _reading(self, number: int, sign: int) -> Launch:
        arguments = Argument(ZERO_SLOT, self._totals[number].ctypes.data), Argument(ZERO_SLOT, sign)
        return Launch((Call(runtime_function(_emit_add_clock), arguments, 1),), 1, 1)

    def seconds(self, number: int) -> float:
        return int(self._totals[number, 0]) / 1e9

    def runs(self, number: int) -> int:
        return int(self._totals[number, 1]) // 2
