"""The table in device memory from which kernels take their arguments. Each call uploads it first.

Its header, the mailbox, holds the status, a zero, the call's number, and the scalars that live in host memory, such as
hyperparameters, seeds and step counts. The mailbox is copied back to the host if a kernel may have changed it.
"""

import ctypes
import weakref
from array import array
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT
from graphkiln.backends.gpu.executor.contexts import ExecutionContext, Signal
from graphkiln.backends.gpu.executor.unroller import NUMBER, Place

TABLE = -1  # its own base, which follows all others
STATUS, OPEN_GATE = Place(TABLE, 0), Place(TABLE, 8)
LARGEST_SCALAR = POINTER_ALIGNMENT
_SERIAL_WORD, _FIRST_SCALAR = 2, 32
_FIRST_HOST_ADDRESS = 4096
_host_memory = np.frombuffer(memoryview((ctypes.c_uint8 * (1 << 57)).from_address(_FIRST_HOST_ADDRESS)), np.uint8)


def mailbox_places(scalars: Collection[int]) -> dict[int, Place]:
    return {base: Place(TABLE, _FIRST_SCALAR + LARGEST_SCALAR * number) for number, base in enumerate(scalars)}


def mailbox_words(scalars: Collection[int]) -> int:
    return (_FIRST_SCALAR + LARGEST_SCALAR * len(scalars)) // 8


class Arguments:
    """One run's table and its pinned host copy.

    A base is the number of one of the run's addresses. `scalars` gives the bytes at each base that lies in the mailbox,
    and `written` the bases that kernels change.
    """

    def __init__(
        self, context: ExecutionContext, rows: Sequence[Place], scalars: Mapping[int, int], written: Collection[int]
    ) -> None:
        self._context, self._signal, first = context, context.signal(), mailbox_words(scalars)
        self.table, self.mailbox_bytes = context.empty(8 * (first + len(rows))), 8 * first
        self._address, self._pinned = self.table.data_ptr(), context.host_words(2 * first + len(rows))
        self._outgoing, self._incoming = np.split(self._pinned.numpy(), [first + len(rows)])
        self._outgoing_bytes, self._incoming_bytes = self._outgoing.view(np.uint8), self._incoming.view(np.uint8)
        bases, offsets = np.array(rows, np.int64).reshape(-1, 2).T
        self._outgoing[first:] = offsets
        (moving,) = np.nonzero(bases != NUMBER)
        self._moving, self._their_bases, self._their_offsets = moving + first, bases[moving], offsets[moving]
        places = mailbox_places(scalars)
        listed = [(base, n, places[base].offset + n) for base, nbytes in scalars.items() for n in range(nbytes)]
        self._owners, within, self._in_mailbox = np.array(listed, np.int64).reshape(-1, 3).T.copy()
        self._within = within - _FIRST_HOST_ADDRESS
        self._replied = np.flatnonzero(np.isin(self._owners, list(written)))
        self.wait = self._signal.wait
        weakref.finalize(self, _outlast_copies, self._signal, self._pinned).atexit = False

    def relocate(self, addresses: Sequence[int]) -> None:
        """Like `refresh`, it needs the previous call waited for."""
        self.bases = np.frombuffer(array("q", [*addresses, self._address]), np.int64)
        self._outgoing[self._moving] = self.bases[self._their_bases] + self._their_offsets
        self._in_host = self.bases[self._owners] + self._within

    def refresh(self) -> None:
        self._outgoing_bytes[self._in_mailbox] = _host_memory[self._in_host]
        self._outgoing[_SERIAL_WORD] += 1

    def upload(self, stream: int, overlaps: bool) -> None:
        self._context.copy(self._address, self._pinned.data_ptr(), self._outgoing.nbytes, stream)

    def acknowledge(self, stream: int, overlaps: bool) -> None:
        self._signal.raise_on(stream)

    def reply(self, stream: int, overlaps: bool) -> None:
        self._context.copy(self._incoming.ctypes.data, self._address, self.mailbox_bytes, stream)
        self._signal.raise_on(stream)

    @property
    def has_reply(self) -> bool:
        return bool(self._incoming[_SERIAL_WORD] == self._outgoing[_SERIAL_WORD])

    def take_reply(self) -> int:
        """Gives the status. If it is zero, the host's scalars take their new values."""
        self.wait()
        assert self.has_reply, "the reply is from an earlier call"
        status = int(self._incoming[0])
        if not status and len(replied := self._replied):
            _host_memory[self._in_host[replied]] = self._incoming_bytes[self._in_mailbox[replied]]
        return status


def _outlast_copies(signal: Signal, pinned: object) -> None:
    signal.wait()
