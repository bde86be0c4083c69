"""Times each launch from inside the task table, so that Python's own time is no part of it."""

from collections.abc import Sequence

import numpy as np

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.executor.atomics import Words
from graphkiln.backends.cpu.executor.loader import runtime_function
from graphkiln.backends.cpu.executor.table import Argument, Barrier, KernelCall, Launch, Task
from graphkiln.backends.cpu.executor.workspace import ZERO_SLOT
from graphkiln.compat.system import MONOTONIC_CLOCK
from graphkiln.ir import DType
from graphkiln.runtime.observers import Lap

_MOST_READINGS = 1 << 17  # A loop's later trips count in the totals, but have no laps.


def _emit_add_clock(function: LlvmFunction) -> None:
    """Adds the clock's nanoseconds, times the second argument, to the word at the first. The next one counts.

    The third is a log: a count, then pairs of the first argument and the clock.
    """
    arguments, time_parts = Words(function.pointer_parameter()), Words(function.allocate("[2 x i64]"))
    function.call("clock_gettime", [function.constant(MONOTONIC_CLOCK, DType.I32), time_parts.start], DType.I32)
    total, log = Words.at_address(arguments[0]), Words.at_address(arguments[2])
    now, count = time_parts[0] * 10**9 + time_parts[1], log[0]
    total[0], total[1] = total[0] + now * arguments[1], total[1] + 1
    with function.when(count < _MOST_READINGS):
        log[0], log[count * 2 + 1], log[count * 2 + 2] = count + 1, arguments[0], now


class Stopwatch:
    """Adds up the time of numbered launches, over every trip of a loop."""

    def __init__(self, count: int) -> None:
        self._totals, self._log = np.zeros((count, 2), np.int64), np.empty(1 + 2 * _MOST_READINGS, np.int64)
        self.reset()

    def reset(self) -> None:
        self._totals[:] = self._log[0] = 0

    def around(self, launches: Sequence[Launch], number: int) -> list[Task]:
        """Tasks that run the launches on their own, one after another."""
        timed = self._reading(number, -1), *launches, self._reading(number, 1)
        return [task for launch in timed for task in (launch, Barrier())]

    def _reading(self, number: int, sign: int) -> Launch:
        words = self._totals[number].ctypes.data, sign, self._log.ctypes.data
        arguments = tuple(Argument(ZERO_SLOT, word) for word in words)
        return Launch((KernelCall(runtime_function(_emit_add_clock), arguments, 1),), 1, 1)

    def seconds(self, number: int) -> float:
        return int(self._totals[number, 0]) / 1e9

    def runs(self, number: int) -> int:
        return int(self._totals[number, 1]) // 2

    def laps(self, numbers: Sequence[int]) -> list[Lap]:
        """Each launch is named by its position in `numbers`."""
        positions = {self._totals.ctypes.data + n * self._totals.strides[0]: i for i, n in enumerate(numbers)}
        readings = self._log[1 : 1 + 2 * self._log[0]].reshape(-1, 4).tolist()
        return [Lap(positions[total], start, stop) for total, start, _, stop in readings]
