"""The memory that one run on the CPU works in, and a pool that leases it."""

import mmap
import struct
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from graphkiln.compat.system import PAGE_BYTES, map_private
from graphkiln.memory.problem import round_up

ZERO_SLOT = 0
SCRATCH_SLOT = 1
STATUS_SLOT = 2
ARENA_SLOT = 3
SLOTS_SLOT = 4
SHARED_SLOT = 5
FIRST_FREE_SLOT = 6

LINE_WORDS = 16  # Two 64-byte cache lines, because CPUs fetch them in pairs.
_OVERREAD_BYTES = 256
_ALWAYS_KEPT_BYTES = 16 << 20
_OVERSIZE = 4
_FIRST_PATIENCE, _MOST_PATIENCE = 8, 1024  # leases


class Control(IntEnum):
    """Positions of the control words that start a workspace. Each one that threads write has its own cache line."""

    SLOTS = 0  # The address of the slots.
    SCRATCH_STRIDE = 1
    STOPPED_AT = 2
    STATUS = LINE_WORDS
    DECISION = 2 * LINE_WORDS
    THREADS = 3 * LINE_WORDS  # Each thread's words follow.


class ThreadWord(IntEnum):
    """One thread's control words. The others poll its first line, so the claims have their own."""

    FINISHED = 0
    DRAINED = 1
    QUEUE = LINE_WORDS
    SIZE = 2 * LINE_WORDS


class Workspace:
    """One private mapping: control words, slots, each thread's scratch, the scratch that they share, then the arena.

    It has room for `slots` addresses from the caller, and is unmapped once it and its views are dropped.
    """

    def __init__(self, arena_bytes: int, scratch_bytes: int, slots: int, threads: int, shared_bytes: int = 0) -> None:
        if min(arena_bytes, scratch_bytes, slots, shared_bytes) < 0 or threads < 1:
            raise ValueError("A workspace needs at least one thread, and no size can be negative.")
        self.arena_bytes, self.scratch_bytes, self.shared_bytes = arena_bytes, scratch_bytes, shared_bytes
        self.slots, self.threads = slots, threads

        slots_word = Control.THREADS + threads * ThreadWord.SIZE
        self._addresses_start = 8 * (slots_word + FIRST_FREE_SLOT)
        scratch_start = round_up(self._addresses_start + 8 * slots, PAGE_BYTES)
        scratch_stride = round_up(scratch_bytes + _OVERREAD_BYTES, PAGE_BYTES)
        shared_start = scratch_start + threads * scratch_stride
        arena_start = shared_start + round_up(shared_bytes, PAGE_BYTES)

        self._mapping = _map(round_up(arena_start + arena_bytes + _OVERREAD_BYTES, PAGE_BYTES))
        self.is_large = len(self._mapping) > _ALWAYS_KEPT_BYTES
        memory = np.frombuffer(self._mapping, np.uint8)
        self.address: int = memory.ctypes.data
        self.arena_address = self.address + arena_start
        self.arena: NDArray[np.uint8] = memory[arena_start : arena_start + arena_bytes]

        self.words = memoryview(self._mapping).cast("q")
        self.slot_words = self.words[slots_word : slots_word + FIRST_FREE_SLOT + slots]
        self.words[Control.SLOTS] = self.slot_words[SLOTS_SLOT] = self.address + 8 * slots_word
        self.slot_words[STATUS_SLOT] = self.address + 8 * Control.STATUS
        self.slot_words[ARENA_SLOT] = self.arena_address
        self._scratch = self.address + scratch_start, scratch_stride, self.address + shared_start
        self.use_scratch_of(self)

    def use_scratch_of(self, owner: "Workspace") -> None:
        self.slot_words[SCRATCH_SLOT], self.words[Control.SCRATCH_STRIDE], self.slot_words[SHARED_SLOT] = owner._scratch

    def set_addresses(self, addresses: Sequence[int]) -> None:
        """Fills the slots from `FIRST_FREE_SLOT` on. A host op may call this in the middle of a run."""
        count = len(addresses)
        if count > self.slots:
            raise ValueError(f"The workspace has room for {self.slots} addresses, but got {count}.")
        struct.pack_into(f"{count}q", self._mapping, self._addresses_start, *addresses)


class WorkspacePool:
    """Keeps as many workspaces as calls have overlapped. It has no lock, so a fork cannot strand one.

    A workspace that was far too large for many leases in a row is freed. That number of leases doubles each time, so
    programs that alternate soon stop paying for fresh pages.
    """

    def __init__(self) -> None:
        self._idle: list[Workspace] = []
        self._oversized_leases, self._patience = 0, _FIRST_PATIENCE

    def lease(self, arena_bytes: int, scratch_bytes: int, slots: int, threads: int, shared_bytes: int = 0) -> Workspace:
        try:
            idle = self._idle.pop()
        except IndexError:
            return Workspace(arena_bytes, scratch_bytes, slots, threads, shared_bytes)
        if (
            arena_bytes <= idle.arena_bytes
            and scratch_bytes <= idle.scratch_bytes
            and slots <= idle.slots
            and threads <= idle.threads
            and shared_bytes <= idle.shared_bytes
        ):
            if idle.is_large and self._has_outlived_its_use(
                idle, arena_bytes + shared_bytes + idle.threads * scratch_bytes
            ):
                return Workspace(arena_bytes, scratch_bytes, slots, threads, shared_bytes)
            return idle
        # No size shrinks here, or two programs that take turns could replace each other's workspace forever.
        held = idle.arena_bytes, idle.scratch_bytes, idle.slots, idle.threads, idle.shared_bytes
        del idle
        self._oversized_leases = 0
        return Workspace(*map(max, held, (arena_bytes, scratch_bytes, slots, threads, shared_bytes)))

    def _has_outlived_its_use(self, idle: Workspace, needed_bytes: int) -> bool:
        is_oversized = (
            idle.arena_bytes + idle.shared_bytes + idle.threads * idle.scratch_bytes > _OVERSIZE * needed_bytes
        )
        self._oversized_leases = self._oversized_leases + 1 if is_oversized else 0
        if self._oversized_leases < self._patience:
            return False
        self._oversized_leases, self._patience = 0, min(2 * self._patience, _MOST_PATIENCE)
        return True

    def release(self, workspace: Workspace) -> None:
        self._idle.append(workspace)

    def clear(self) -> None:
        """Gives idle memory back to the system."""
        self._idle.clear()

    def __reduce__(self) -> tuple[type["WorkspacePool"], tuple[()]]:
        """A copy starts empty."""
        return WorkspacePool, ()


def _map(size: int) -> mmap.mmap:
    try:
        return map_private(size)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"graphkiln could not allocate a workspace of {size:,} bytes.") from error
