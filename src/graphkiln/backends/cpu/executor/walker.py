"""Generates the native code that walks an encoded task table.

A table is a list of phases, each holding the launches between two barriers. A run numbers its chunks in the
order in which they are issued, across launches and loop iterations, so every shared word only grows:

- A thread's queue word is the number after the last chunk claimed from its shares.
- Its drained word is the count issued by the end of the latest phase in which it has nothing left to steal.
- Each thread counts the chunks that it has finished. A phase is over when those counts add up to the count issued. No
  word has two writers, so a barrier takes one transfer of a cache line, however many threads arrive at once.
- The decision word holds the newest branch taken, and the count issued at that point.

A late thread therefore finds its old work claimed and its old branches decided, and nobody waits for it.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.backends.cpu.executor.atomics import Words, acquire, call_address, spin, wait_until
from graphkiln.backends.cpu.executor.loader import runtime_function
from graphkiln.backends.cpu.executor.workspace import SCRATCH_SLOT, Control, ThreadWord
from graphkiln.ir.dtypes import DType

PHASE_BITS = 22  # The decision word's low bits name a phase, and the rest count chunks.
PAUSED = 1 << PHASE_BITS - 1  # Added to a phase, it stops the walk just before it, so that Python can see a signal.
_CYCLES_BETWEEN_PAUSES = 1 << 25
_SPINS_BEFORE_STEALING = 32  # About a microsecond, in which a punctual owner claims its own chunks.

# The records of a table. A field named for other records holds the position of the first, in words.


class Header(IntEnum):
    WALK = 0
    PHASES = 1
    MOST_ARGUMENTS = 2
    LAST_PHASE = 3
    ARGUMENTS = 4  # Positions of argument records count from here.


class PhaseField(IntEnum):
    LAUNCHES = 0
    LAUNCH_COUNT = 1
    CHUNKS = 2
    CYCLES = 3
    EXIT = 4
    TARGET = 5  # For a switch, the position of a list of targets.
    LAST_CHOICE = 6
    SELECTOR = 7  # An argument record.


class LaunchField(IntEnum):
    CALLS = 0
    CALL_COUNT = 1
    TILES = 2
    CHUNKS = 3
    MERGES_TILES = 4
    PARTS = 5


class CallField(IntEnum):
    ARGUMENTS = 0
    ARGUMENT_COUNT = 1
    ADDRESS = 2
    UNITS = 3
    FIRST_UNIT = 4
    PART_UNITS = 5


class ArgumentField(IntEnum):
    SLOT = 0
    OFFSET = 1
    PER_TILE = 2


class Exit(IntEnum):
    """How a phase ends."""

    STOP = 0
    JUMP = 1
    SWITCH = 2  # After a failed check it goes to the last phase, which stops.


@cache
def native_run() -> Callable[[int, int, int, int, int, int], None]:
    """`run(table, workspace, phase, threads, team, team_size)` walks until a phase stops. One thread needs no team."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(runtime_function(_emit_run))


def walk_address() -> int:
    return runtime_function(_emit_walk)


def _emit_run(function: LlvmFunction) -> None:
    table, control = Words(function.pointer_parameter()), Words(function.pointer_parameter())
    phase, threads = function.integer_parameter(), function.integer_parameter()
    team, team_size = Words(function.pointer_parameter()), function.integer_parameter()
    control[Control.DECISION] = 0
    with function.loop(0, threads) as thread:
        words = _words_of(control, thread)
        words[ThreadWord.FINISHED] = words[ThreadWord.DRAINED] = words[ThreadWord.QUEUE] = 0
    job = Words.on_stack(function, [table.address(), control.address(), phase, _float_mode(function)])
    with function.when(threads.equals(1)):
        call_address(table[Header.WALK], job.start, function.constant(0), threads)
    with function.when(threads > 1):
        call_address(team[0], team.start, table[Header.WALK], job.start, threads, team_size)


def _emit_walk(function: LlvmFunction) -> None:
    job = Words(function.pointer_parameter())
    thread, threads = function.integer_parameter(), function.integer_parameter()
    table, control, phase, float_mode = (job[index] for index in range(4))
    # Every thread computes in the caller's mode, so that results do not depend on who runs a chunk.
    own_mode = _float_mode(function)
    _set_float_mode(float_mode)
    _Walker(Words.at_address(table), Words.at_address(control), thread, threads).walk(phase)
    _set_float_mode(own_mode)


def _float_mode(function: LlvmFunction) -> Register:
    if not function.cpu.is_x86:
        return function.call("llvm.aarch64.get.fpcr", [], DType.I64)
    cell = Words.on_stack(function, [function.constant(0)])
    function.call_void("llvm.x86.sse.stmxcsr", [cell.start])
    return cell[0]


def _set_float_mode(mode: Register) -> None:
    function = mode.function
    if function.cpu.is_x86:
        function.call_void("llvm.x86.sse.ldmxcsr", [Words.on_stack(function, [mode]).start])
    else:
        function.call_void("llvm.aarch64.set.fpcr", [mode])


def _words_of(control: Words, thread: Register) -> Words:
    return Words(control.at(thread * ThreadWord.SIZE + Control.THREADS))


class _Walker:
    """Emits one thread's walk."""

    def __init__(self, table: Words, control: Words, thread: Register, threads: Register) -> None:
        self.function = function = thread.function
        self.table, self.control, self.thread, self.threads = table, control, thread, threads
        self.records = Words(table.at(table[Header.ARGUMENTS]))
        self.slots = Words.at_address(control[Control.SLOTS])
        self.scratch_offset = thread * control[Control.SCRATCH_STRIDE]
        arguments = function.instruction(f"alloca i64, {table[Header.MOST_ARGUMENTS]}, align 64")
        self.arguments = Words(Pointer(function, arguments))
        self.issued = Variable(function.constant(0))
        self.own = _words_of(control, thread)
        self.finished = Variable(function.constant(0))
        self.cycles = Variable(function.constant(0))
        self.patience = Variable(function.constant(_SPINS_BEFORE_STEALING))

    def walk(self, first_phase: Register) -> None:
        position = Variable(first_phase)
        with self.function.repeat() as stopped:
            phase = Words(self.table.at(self.table[Header.PHASES] + position.get() * len(PhaseField)))
            self._finish_phase(phase)
            ending = phase[PhaseField.EXIT]
            self.function.leave_if(ending.equals(Exit.STOP), stopped)
            self.cycles.set(self.cycles.get() + phase[PhaseField.CYCLES])
            position.set(phase[PhaseField.TARGET])
            with self.function.when(ending.equals(Exit.SWITCH)):
                position.set(self._agree(self._choice(phase)))
                self.function.leave_if(position.get() >= PAUSED, stopped)
        with self.function.when(self.thread.equals(0)):
            self.control[Control.STOPPED_AT] = position.get()

    def _finish_phase(self, phase: Words) -> None:
        """Runs this thread's shares, then what is left of the others', then waits for the rest."""
        function = self.function
        first_chunk = self.issued.get()
        self.issued.set(first_chunk + phase[PhaseField.CHUNKS])
        patience = self.patience.get()
        self.patience.set(_SPINS_BEFORE_STEALING)

        over = function.new_label()
        with function.loop(0, self.threads) as distance:
            beyond = self.thread + distance
            owner, before = (beyond < self.threads).select(beyond, beyond - self.threads), self.finished.get()
            with function.when(_words_of(self.control, owner).glimpse(ThreadWord.DRAINED) < self.issued.get()):
                self._drain(phase, first_chunk, owner)
            with function.when(distance.equals(0) & (self.own[ThreadWord.DRAINED] < self.issued.get())):
                self.own.publish(ThreadWord.DRAINED, self.issued.get())
            with function.when(self.finished.get() > before):
                self.own.publish(ThreadWord.FINISHED, self.finished.get())
                # If the caller had to steal, a member may be absent: do not wait for it in every phase.
                with function.when((distance > 0) & self.thread.equals(0)):
                    self.patience.set(0)
            with function.when(distance.equals(0)):
                spin(function, self._is_over, patience)
                function.leave_if(self._is_over(), over)
        wait_until(function, self._is_over)
        function.jump(over)
        function.begin(over)
        acquire(function)

    def _is_over(self) -> Register:
        """The counts only grow, so a sum of stale ones is never too high."""
        total = Variable(self.function.constant(0))
        with self.function.loop(0, self.threads) as thread:
            total.set(total.get() + _words_of(self.control, thread).glimpse(ThreadWord.FINISHED))
        return total.get() >= self.issued.get()

    def _drain(self, phase: Words, first_chunk: Register, owner: Register) -> None:
        """Claims and runs `owner`'s share of each launch, in order, so that its queue word skips nothing."""
        function, words = self.function, _words_of(self.control, owner)
        launch_start = Variable(first_chunk)
        with self._each(phase, len(LaunchField)) as launch:
            base, chunks = launch_start.get(), launch[LaunchField.CHUNKS]
            launch_start.set(base + chunks)
            # Rounding up gives a lone chunk to thread 0.
            first, stop = (base + (n * chunks + self.threads - 1) / self.threads for n in (owner, owner + 1))
            is_own_last = owner.equals(self.thread) & launch_start.get().equals(self.issued.get())
            with function.repeat() as drained:
                claimed = words.observe(ThreadWord.QUEUE)
                chunk = claimed.intrinsic("smax", first)
                function.leave_if(chunk >= stop, drained)
                with function.when(words.replace(ThreadWord.QUEUE, claimed, chunk + 1)):
                    with function.when(is_own_last & (chunk + 1).equals(stop)):
                        self.own.publish(ThreadWord.DRAINED, self.issued.get())
                    self._run_chunk(launch, chunk - base)
                    self.finished.set(self.finished.get() + 1)

    def _run_chunk(self, launch: Words, chunk: Register) -> None:
        first, stop = (n * launch[LaunchField.TILES] / launch[LaunchField.CHUNKS] for n in (chunk, chunk + 1))
        step = launch[LaunchField.MERGES_TILES].differs(0).select(stop - first, 1)
        next_part, parts = Variable(first), launch[LaunchField.PARTS]
        with self.function.repeat() as done:
            part = next_part.get()
            self.function.leave_if(part >= stop, done)
            next_part.set(part + step)
            tile = Variable(part)
            with self.function.when(parts > 1):
                tile.set(part / parts)
            with self._each(launch, len(CallField)) as call:
                self._resolve_arguments(call, tile.get())
                units, part_units = call[CallField.UNITS], call[CallField.PART_UNITS]
                tile_start = call[CallField.FIRST_UNIT] + tile.get() * units
                start = tile_start + (part - tile.get() * parts) * part_units
                end = (start + step * part_units).intrinsic("smin", tile_start + step * units)
                call_address(call[CallField.ADDRESS], self.arguments.start, start, end)

    def _resolve_arguments(self, call: Words, tile: Register) -> None:
        count = Variable(self.function.constant(0))
        with self._each(call, len(ArgumentField), self.records) as argument:
            self.arguments[count.get()] = self._resolve(argument) + argument[ArgumentField.PER_TILE] * tile
            count.set(count.get() + 1)

    def _resolve(self, argument: Words) -> Register:
        slot = argument[ArgumentField.SLOT]
        private = slot.equals(SCRATCH_SLOT).select(self.scratch_offset, 0)
        return self.slots[slot] + private + argument[ArgumentField.OFFSET]

    def _choice(self, phase: Words) -> Register:
        selector = Words.at_address(self._resolve(Words(self.records.at(phase[PhaseField.SELECTOR])))).observe(0)
        target = self.table[phase[PhaseField.TARGET] + selector.intrinsic("umin", phase[PhaseField.LAST_CHOICE])]
        target = (self.cycles.get() > _CYCLES_BETWEEN_PAUSES).select(target + PAUSED, target)
        return self.control.observe(Control.STATUS).equals(0).select(target, self.table[Header.LAST_PHASE])

    def _agree(self, proposal: Register) -> Register:
        """Publishes `proposal` unless this branch is decided, then follows the newest decision.

        No thread passes a branch before it is decided, so the winner read the selector before any later write.
        A decision counts as a chunk, which tells apart two branches with no work between them.
        """
        issued, known = self.issued.get(), self.control.observe(Control.DECISION)
        decision = ((issued + 1) << PHASE_BITS) | proposal
        with (
            self.function.when(known.binary("lshr", PHASE_BITS) <= issued),
            self.function.when(self.control.replace(Control.DECISION, known, decision)),
        ):
            self.finished.set(self.finished.get() + 1)
            self.own.publish(ThreadWord.FINISHED, self.finished.get())
        newest = self.control.observe(Control.DECISION)
        self.issued.set(newest.binary("lshr", PHASE_BITS))
        return newest & ((1 << PHASE_BITS) - 1)

    @contextmanager
    def _each(self, parent: Words, record_words: int, base: Words | None = None) -> Iterator[Words]:
        """Loops over a record's children, whose position and count are its first two fields."""
        start = parent[0]
        with self.function.loop(start, start + parent[1] * record_words, record_words) as position:
            yield Words((base or self.table).at(position))
