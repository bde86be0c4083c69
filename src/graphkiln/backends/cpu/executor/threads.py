"""The process's one pool of native threads, which all programs share. `fork_join.py` has its protocol."""

import ctypes
import sys
import threading
from functools import cache

from graphkiln.backends.cpu.executor.fork_join import (
    MailboxField,
    PoolField,
    emit_fork_join,
    emit_openmp_member,
    emit_worker,
)
from graphkiln.backends.cpu.executor.loader import runtime_function
from graphkiln.backends.cpu.executor.workspace import LINE_WORDS
from graphkiln.compat.loaded_torch import NATIVE_MODULE
from graphkiln.compat.system import (
    in_forked_child,
    libc,
    loaded_library,
    on_core,
    start_thread,
    usable_cpus,
    was_forked,
)

MOST_THREADS = 1024
_MOST_WORKERS = MOST_THREADS - 1
_POOL_WORDS = PoolField.MAILBOXES + _MOST_WORKERS * LINE_WORDS
_WANTED_WORKERS = int(PoolField.WANTED_WORKERS)  # Quicker than an enum at each run.

libc.calloc.restype = ctypes.c_void_p


class Pool:
    """It borrows PyTorch's threads if it may, so that two pools do not spin against each other."""

    def __init__(self, may_borrow: bool) -> None:
        self._may_borrow, self._borrowed = may_borrow, 0  # the most threads to ask of OpenMP
        self._address: int = libc.calloc(_POOL_WORDS, 8)  # Never freed, because workers outlive Python's objects.
        self._words = (ctypes.c_int64 * _POOL_WORDS).from_address(self._address)
        libc.pthread_mutex_init(ctypes.c_void_p(self._address + 8 * PoolField.MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._address + 8 * PoolField.CONDITION), None)
        self._workers = -1  # that have been asked of the system
        self._growing = threading.Lock()

    def address(self, threads: int) -> int:
        """Gets ready for a call on so many threads."""
        if self._may_borrow and NATIVE_MODULE in sys.modules:
            self._borrow()
        wanted = max(self._words[_WANTED_WORKERS], 0 if threads <= self._borrowed else threads - 1)
        if wanted > self._workers:
            self._grow(wanted)
        return self._address

    def _borrow(self) -> None:
        if functions := _openmp_functions():
            self._words[PoolField.OPENMP_MEMBER] = runtime_function(emit_openmp_member)
            self._words[PoolField.OPENMP_THREAD_NUMBER], self._words[PoolField.OPENMP_PARALLEL] = functions
            self._borrowed = self._words[PoolField.CPUS] = usable_cpus()
        self._may_borrow = False

    def _grow(self, wanted: int) -> None:
        """If the system refuses a thread, the others take over its share."""
        words = self._words
        words[PoolField.FORK_JOIN], words[PoolField.CPUS] = runtime_function(emit_fork_join), usable_cpus()
        worker = runtime_function(emit_worker) if wanted else 0
        with self._growing:
            for number in range(words[PoolField.WORKERS], min(wanted, _MOST_WORKERS)):
                mailbox = PoolField.MAILBOXES + number * LINE_WORDS
                words[mailbox + MailboxField.POOL] = self._address
                with on_core(number + 1):
                    if not start_thread(worker, self._address + 8 * mailbox):
                        break
                    words[PoolField.WORKERS] = number + 1
            self._workers = max(self._workers, wanted)


@cache
def _openmp_functions() -> list[int]:
    """Looks among the libraries that PyTorch has loaded, so that it finds the same runtime."""
    try:
        library = loaded_library(sys.modules[NATIVE_MODULE].__file__)
        functions = library.omp_get_thread_num, library.GOMP_parallel
    except (OSError, AttributeError):
        return []
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


_pool = Pool(may_borrow=not was_forked())


def _forget_parent_threads() -> None:
    """In a forked child, libgomp would wait forever for its parent's threads."""
    global _pool
    _pool = Pool(may_borrow=False)


in_forked_child(_forget_parent_threads)


def team_address(threads: int) -> int:
    """A record whose first word points to `fork_join`."""
    return _pool.address(threads)
