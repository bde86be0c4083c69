"""The fast path for programs that take microseconds, where finding addresses and leasing a workspace would dominate.

The program gets staging arrays and a workspace of its own, whose addresses are filled in once.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkiln.backends.cpu.executor.program import BoundCpuProgram
from graphkiln.backends.cpu.executor.table import Barrier, Label, Launch, Table
from graphkiln.backends.cpu.executor.threads import team_address
from graphkiln.backends.cpu.executor.workspace import Control, Workspace
from graphkiln.compat.system import default_threads
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.program import Program

STATUS = int(Control.STATUS)
_FEWEST_SHARED_CYCLES = 40_000  # A shorter run is over before a second thread has joined it.
_MOST_CYCLES = 2_000_000


def _walker(table: Table, workspace: Workspace, fixed_threads: int | None) -> Callable[[], None]:
    """The one native call of `Table.run`, for a table that never returns to Python on its way."""
    run, address = table._run, table._address
    if not table._is_parallel:
        converted: list[Any] = list(map(ctypes.c_void_p, (address, workspace.address, 0, 1, 0, 1)))
        return functools.partial(run, *converted)

    def walk() -> None:
        threads = min(fixed_threads or default_threads(), workspace.threads)
        run(address, workspace.address, 0, threads, team_address(threads) if threads > 1 else 0, threads)

    return walk


class StagedProgram(BoundCpuProgram):
    """For one caller at a time. Fill the arrays and call `walk`; the run has failed if `words[STATUS]` is not zero."""

    def __init__(self, program: Program, sizes: Mapping[str, int], arrays: Sequence[Array]) -> None:
        """`arrays` are the graph's parameters, then its outputs."""
        super().__init__(program, sizes)
        threads = self.program.threads or default_threads()
        tasks = self._tasks(self._size, threads).tasks
        cycles = sum(task.cycles for task in tasks if isinstance(task, Launch))
        # Anything else may return to Python on its way.
        self.is_brief = cycles <= _MOST_CYCLES and all(isinstance(task, Launch | Barrier | Label) for task in tasks)
        self._arrays, threads = arrays, threads if cycles >= _FEWEST_SHARED_CYCLES else 1
        schedule, slots = self._schedule(threads), self.program.template.registers.slots
        self._workspace = Workspace(self.arena_bytes, schedule.scratch_bytes, slots, threads, schedule.shared_bytes)
        self._workspace.set_addresses([array.ctypes.data for array in arrays])
        self.walk, self.words = _walker(schedule.table, self._workspace, self.program.threads), self._workspace.words
