"""The schedule of a program, as a table of tasks that native code walks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from graphkiln.backends.cpu.executor.threads import team_address
from graphkiln.backends.cpu.executor.walker import PAUSED, Exit, Header, native_run, walk_address
from graphkiln.backends.cpu.executor.workspace import (
    FIRST_FREE_SLOT,
    SCRATCH_SLOT,
    STATUS_SLOT,
    ZERO_SLOT,
    Control,
    Workspace,
)
from graphkiln.runtime.observers import on_pause

_ARGUMENT_LIMIT = 1 << 16  # A call's arguments are resolved on the stack.
_PHASE_CYCLES = 100
_STATUS, _STOPPED_AT = int(Control.STATUS), int(Control.STOPPED_AT)  # Quicker than an enum at each run.


class Argument(NamedTuple):
    """The word `slots[slot] + offset + per_tile * tile`."""

    slot: int
    offset: int = 0
    per_tile: int = 0


ArgumentRows = NDArray[np.int64]  # one argument to a row
_NO_ROWS = np.zeros((0, 3), np.int64)


class KernelCall(NamedTuple):
    """A call of `void kernel(ptr arguments, i64 first_unit, i64 stop_unit)`, with `units` to a tile."""

    address: int
    arguments: tuple[Argument, ...] | range  # a range of the table's rows
    units: int
    first_unit: int = 0
    part_units: int = 0  # If tiles have parts. The last may be short.


class Launch(NamedTuple):
    """For each tile, runs the calls in order on one thread. Launches between two barriers may overlap.

    Threads take the tiles in `chunks` even ranges. A lone call with no `per_tile` argument gets a whole
    range at once. With `parts`, each tile is cut into so many, and threads take ranges of those.
    """

    calls: tuple[KernelCall, ...]
    tiles: int
    chunks: int
    cycles: int = 0  # a rough total, by which a long loop knows when to let Python see a signal
    parts: int = 1


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for all earlier launches. Every other task but a launch starts with one."""


@dataclass(frozen=True, slots=True)
class Commit:
    """Ends the run if the status is nonzero."""


@dataclass(frozen=True, slots=True)
class Label:
    name: Hashable


@dataclass(frozen=True, slots=True)
class Jump:
    label: Hashable


@dataclass(frozen=True, slots=True)
class Switch:
    """Ends the run if the status is nonzero. The word at `selector` picks a label, or if too large the last."""

    selector: Argument
    labels: tuple[Hashable, ...]


@dataclass(frozen=True, slots=True)
class Host:
    """Ends the run if the status is nonzero, and otherwise calls `on_host(index)` in Python."""

    index: int


Task = Launch | Barrier | Commit | Label | Jump | Switch | Host
_End = Commit | Jump | Switch | Host


def load_runtime(threads: int) -> None:
    """Loads the native code that tables run on, which otherwise happens at their first use."""
    native_run()
    walk_address()
    if threads > 1:
        team_address(threads)


class Table:
    """Tasks encoded for the native walker. The caller keeps the kernels' library alive.

    It is immutable, so runs may overlap if each has its own workspace.
    """

    def __init__(self, tasks: Iterable[Task], address_count: int | None = None, rows: ArgumentRows = _NO_ROWS) -> None:
        """Slots past the first `address_count` free ones are the tasks' own, and keep their values between runs."""
        phases, labels = _split_into_phases(tasks)
        encoder = _Encoder(phases, labels, rows)
        self._words = encoder.encoded
        self._words.flags.writeable = False
        self.nbytes = self._words.nbytes
        self._address: int = self._words.ctypes.data
        self._slot_count = encoder.last_slot + 1 - FIRST_FREE_SLOT
        self._address_count = self._slot_count if address_count is None else address_count
        self._is_parallel = any(launch.chunks > 1 for phase in phases for launch in phase.launches)
        self._hosts = {n: phase.end.index for n, phase in enumerate(phases) if isinstance(phase.end, Host)}
        self._run = native_run()

    def run(
        self,
        workspace: Workspace,
        addresses: Sequence[int],
        threads: int,
        on_host: Callable[[int], object],
        team_size: int = 0,
    ) -> int:
        """Returns the status: zero, or the highest code that a check reported.

        `team_size` is how many threads the caller usually has, if that is more.
        """
        if len(addresses) < self._address_count:
            raise ValueError(f"The table needs {self._address_count} addresses, but got {len(addresses)}.")
        if not 1 <= threads <= workspace.threads:
            raise ValueError(f"The workspace serves 1 to {workspace.threads} threads, not {threads}.")
        workspace.set_addresses(addresses)
        if self._slot_count > workspace.slots:
            raise ValueError(f"The table needs {self._slot_count} slots, but the workspace has {workspace.slots}.")
        if not self._is_parallel:
            threads = 1
        words = workspace.words
        words[_STATUS] = phase = 0
        while True:
            team = team_address(threads) if threads > 1 else 0
            self._run(self._address, workspace.address, phase, threads, team, team_size or threads)
            status, phase = words[_STATUS], words[_STOPPED_AT]
            if status or not (phase >= PAUSED or phase in self._hosts):
                return status
            if callback := on_pause.get():
                callback()
            if phase >= PAUSED:
                phase -= PAUSED
            else:
                on_host(self._hosts[phase])
                phase += 1

    def __deepcopy__(self, memo: object) -> "Table":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A task table holds addresses in this process, so it cannot be pickled.")


@dataclass
class _Phase:
    launches: list[Launch] = field(default_factory=list)
    end: _End | None = None


def _split_into_phases(tasks: Iterable[Task]) -> tuple[list[_Phase], dict[Hashable, int]]:
    """Also returns the phase that each label starts. The last phase is empty, and stops the run."""
    phases = [_Phase()]
    labels: dict[Hashable, int] = {}
    for task in (*tasks, Barrier()):
        if isinstance(task, Launch):
            if task.tiles:
                phases[-1].launches.append(task)
        elif isinstance(task, _End):
            phases[-1].end = task
            phases.append(_Phase())
        elif phases[-1].launches:
            phases.append(_Phase())
        if isinstance(task, Label):
            if task.name in labels:
                raise ValueError(f"The label {task.name!r} appears twice.")
            labels[task.name] = len(phases) - 1
    if len(phases) > PAUSED:
        raise ValueError(f"A table holds at most {PAUSED} barriers.")
    return phases, labels


class _Encoder:
    """Lays out the records whose fields the walker names, children before their parents."""

    def __init__(self, phases: Sequence[_Phase], labels: dict[Hashable, int], rows: ArgumentRows) -> None:
        self.words = [0] * len(Header)
        self._given, self._more, self._most = len(rows), list[Argument](), 0
        self._per_tile = set(np.flatnonzero(rows[:, 2]).tolist())  # the rows that depend on the tile
        self._labels, self._last_phase = labels, len(phases) - 1
        self.words[Header.WALK], self.words[Header.LAST_PHASE] = walk_address(), self._last_phase
        self.words[Header.PHASES], _ = self._append([self._phase(*pair) for pair in enumerate(phases)])
        rows, most = np.concatenate([rows, np.array([*self._more, Argument(ZERO_SLOT)], np.int64)]), self._most
        if most > _ARGUMENT_LIMIT:
            raise ValueError(f"A call takes at most {_ARGUMENT_LIMIT} arguments, not {most}.")
        if rows[:, 0].min() < 0:
            raise ValueError(f"An argument names slot {rows[:, 0].min()}, but slots count from zero.")
        self.words[Header.MOST_ARGUMENTS], self.words[Header.ARGUMENTS] = most, len(self.words)
        self.last_slot = int(rows[:, 0].max())
        self.encoded = np.concatenate([np.array(self.words, np.int64), rows.ravel()])

    def _append(self, records: Sequence[Sequence[int]]) -> tuple[int, int]:
        start = len(self.words)
        self.words.extend(chain.from_iterable(records))
        return start, len(records)

    def _phase(self, position: int, phase: _Phase) -> tuple[int, ...]:
        launches = self._append(list(map(self._launch, phase.launches)))
        chunks, cycles = 0, _PHASE_CYCLES
        for launch in phase.launches:
            chunks, cycles = chunks + launch.chunks, cycles + launch.cycles
        return *launches, chunks, cycles, *self._exit(position, phase.end)

    def _exit(self, position: int, end: _End | None) -> tuple[Exit, int, int, int]:
        if isinstance(end, Host) or position == self._last_phase:
            return Exit.STOP, 0, 0, 0
        if end is None or isinstance(end, Jump):
            return Exit.JUMP, self._target(end.label) if end else position + 1, 0, 0
        if isinstance(end, Commit):
            selector, targets = Argument(STATUS_SLOT), [position + 1]
        else:
            selector, targets = end.selector, list(map(self._target, end.labels))
        if selector.slot == SCRATCH_SLOT or not targets:
            raise ValueError("A switch needs a label, and a selector outside scratch, which each thread has to itself.")
        return Exit.SWITCH, self._append([targets])[0], len(targets) - 1, 3 * self._span((selector,)).start

    def _target(self, label: Hashable) -> int:
        if label not in self._labels:
            raise ValueError(f"A jump names the label {label!r}, which is not in the table.")
        return self._labels[label]

    def _launch(self, launch: Launch) -> tuple[int, ...]:
        parts = launch.tiles * launch.parts
        if not 1 <= launch.chunks <= parts or launch.chunks * parts >= 1 << 63:
            raise ValueError(f"A launch cannot cut {launch.tiles} tiles into {launch.chunks} chunks.")
        start = len(self.words)
        for address, arguments, units, first_unit, part_units in launch.calls:
            span = self._span(arguments)
            self.words += 3 * span.start, len(span), address, units, first_unit, part_units or units
        merges_tiles = len(launch.calls) == launch.parts == 1 and self._per_tile.isdisjoint(span)
        return start, len(launch.calls), parts, launch.chunks, merges_tiles, launch.parts

    def _span(self, arguments: tuple[Argument, ...] | range) -> range:
        if len(arguments) > self._most:
            self._most = len(arguments)
        if isinstance(arguments, range):
            return arguments
        first = self._given + len(self._more)
        self._more += arguments
        self._per_tile.update(row for row, argument in enumerate(arguments, first) if argument.per_tile)
        return range(first, first + len(arguments))
