"""Times each launch from inside the task table, so that Python's own time is no part of it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from graphkiln.codegen.cpu.assembler import assemble
from graphkiln.codegen.cpu.emitter import Function
from graphkiln.codegen.cpu.host import host_cpu
from graphkiln.ir import DType
from graphkiln.runtime.loader import Library
from graphkiln.runtime.table import ZERO_SLOT, Argument, Barrier, Call, Commit, Host, Launch, Table, Task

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


@cache
def _clock() -> Library:
    function = Function("read_clock", host_cpu())
    target = function.pointer_parameter().load_pointer()
    function.call("clock_gettime", [function.constant(time.CLOCK_MONOTONIC, DType.I32), target], DType.I32)
    return Library({function.name: assemble(function.module_text(), host_cpu())})


class Stopwatch:
    """A table that runs the pieces one at a time, and reads the clock between them."""

    def __init__(self, pieces: Sequence[Launch | Host]) -> None:
        self._times = np.zeros((len(pieces) + 1, 2), np.int64)  # seconds and nanoseconds
        tasks: list[Task] = []
        for number, piece in enumerate(pieces):
            tasks += [self._reading(number), Barrier(), piece, Commit()]
        self.table = Table([*tasks, self._reading(len(pieces))])

    def _reading(self, number: int) -> Launch:
        target = Argument(ZERO_SLOT, self._times[number].ctypes.data)
        return Launch((Call(_clock().address("read_clock"), (target,), 1),), 1, 1)

    def seconds(self) -> list[float]:
        return [float(each) for each in np.diff(self._times, axis=0) @ (1, 1e-9)]
