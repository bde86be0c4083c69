"""Teams of native threads.

A team is a record whose first word points to `void fork_join(team, entry, arguments, threads)`. That calls
`entry(arguments, thread, threads)` as thread 0 on the calling thread, and at most once for each other thread
number. Any member but thread 0 may be missing, so `entry` must never wait for one to arrive.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Register, Variable
from graphkiln.backends.cpu.executor.atomics import Words, call_address, spin_then_yield, wait_until
from graphkiln.backends.cpu.executor.loader import runtime_function
from graphkiln.backends.cpu.executor.workspace import LINE_WORDS
from graphkiln.compat.loaded_torch import NATIVE_MODULE
from graphkiln.compat.system import in_forked_child, libc, loaded_library, unbound, was_forked
from graphkiln.ir.dtypes import DType

_YIELDS_WHILE_IDLE = 512


class _OpenMp(IntEnum):
    """The words of a team that borrows OpenMP's threads."""

    FORK_JOIN = 0
    PARALLEL = 1
    THREAD_NUMBER = 2
    MEMBER = 3


def _emit_openmp_fork_join(function: LlvmFunction) -> None:
    team = Words(function.pointer_parameter())
    entry, arguments, threads = (function.integer_parameter() for _ in range(3))
    job = Words.on_stack(function, [team[_OpenMp.THREAD_NUMBER], entry, arguments, threads])
    size, flags = threads.convert("trunc", DType.I32), function.constant(0, DType.I32)
    call_address(team[_OpenMp.PARALLEL], team[_OpenMp.MEMBER], job.start, size, flags)


def _emit_openmp_member(function: LlvmFunction) -> None:
    job = Words(function.pointer_parameter())
    thread_number, entry, arguments, threads = (job[index] for index in range(4))
    thread = function.emit(f"call i32 {Words.at_address(thread_number).start.name}()", DType.I32)
    call_address(entry, arguments, thread.convert("sext", DType.I64), threads)


class _Pool(IntEnum):
    """The words of a team that has its own threads."""

    FORK_JOIN = 0
    BUSY = 1
    STARTED = 2
    SLEEPERS = 3
    GENERATION = LINE_WORDS  # Odd while workers may join the job below.
    ENTRY = LINE_WORDS + 1
    ARGUMENTS = LINE_WORDS + 2
    THREADS = LINE_WORDS + 3
    INSIDE = 2 * LINE_WORDS
    MUTEX = 3 * LINE_WORDS
    CONDITION = 4 * LINE_WORDS
    SIZE = 5 * LINE_WORDS


@contextmanager
def _locked(function: LlvmFunction, pool: Words) -> Iterator[None]:
    function.call("pthread_mutex_lock", [pool.at(_Pool.MUTEX)], DType.I32)
    yield
    function.call("pthread_mutex_unlock", [pool.at(_Pool.MUTEX)], DType.I32)


def _emit_pool_fork_join(function: LlvmFunction) -> None:
    """A caller that finds the pool busy works alone: the other cores are taken anyway."""
    pool = Words(function.pointer_parameter())
    entry, arguments, threads = (function.integer_parameter() for _ in range(3))
    leads = pool.replace(_Pool.BUSY, 0, 1)
    with function.when(leads):
        pool[_Pool.ENTRY], pool[_Pool.ARGUMENTS], pool[_Pool.THREADS] = entry, arguments, threads
        pool.add(_Pool.GENERATION, 1)
        with function.when(pool.observe(_Pool.SLEEPERS) > 0), _locked(function, pool):
            function.call("pthread_cond_broadcast", [pool.at(_Pool.CONDITION)], DType.I32)
    call_address(entry, arguments, function.constant(0), leads.select(threads, 1))
    with function.when(leads):
        pool.add(_Pool.GENERATION, 1)
        wait_until(function, lambda: pool.observe(_Pool.INSIDE).equals(0))
        pool.add(_Pool.BUSY, -1)


def _emit_pool_worker(function: LlvmFunction) -> None:
    pool = Words(function.pointer_parameter())
    thread = pool.add(_Pool.STARTED, 1) + 1
    seen = Variable(function.constant(0))

    def has_news() -> Register:
        return pool.observe(_Pool.GENERATION).differs(seen.get())

    with function.repeat():
        spin_then_yield(function, has_news, _YIELDS_WHILE_IDLE)
        with function.when(~has_news()), _locked(function, pool):
            pool.add(_Pool.SLEEPERS, 1)
            with function.repeat() as awake:
                function.leave_if(has_news(), awake)
                function.call("pthread_cond_wait", [pool.at(_Pool.CONDITION), pool.at(_Pool.MUTEX)], DType.I32)
            pool.add(_Pool.SLEEPERS, -1)
        seen.set(pool.observe(_Pool.GENERATION))
        with function.when((seen.get() & 1).equals(1)):
            # Enter, then look again: either the caller waits for this worker, or the worker sees the close.
            pool.add(_Pool.INSIDE, 1)
            with function.when(~has_news()), function.when(thread < pool[_Pool.THREADS]):
                call_address(pool[_Pool.ENTRY], pool[_Pool.ARGUMENTS], thread, pool[_Pool.THREADS])
            pool.add(_Pool.INSIDE, -1)


libc.calloc.restype = ctypes.c_void_p


def _new_team(size: int, *words: int) -> int:
    """Never freed, because workers outlive the interpreter's objects."""
    address: int = libc.calloc(size, 8)
    (ctypes.c_int64 * len(words)).from_address(address)[:] = list(words)
    return address


class _OwnPool:
    def __init__(self) -> None:
        self._team = 0
        self._threads = 1
        self._growing = threading.Lock()

    def team(self, threads: int) -> int:
        if threads > self._threads or not self._team:
            self._grow(threads)
        return self._team

    def _grow(self, threads: int) -> None:
        fork_join, worker = runtime_function(_emit_pool_fork_join), runtime_function(_emit_pool_worker)
        with self._growing, unbound():
            if not self._team:
                team = _new_team(_Pool.SIZE, fork_join)
                libc.pthread_mutex_init(ctypes.c_void_p(team + 8 * _Pool.MUTEX), None)
                libc.pthread_cond_init(ctypes.c_void_p(team + 8 * _Pool.CONDITION), None)
                self._team = team
            while self._threads < threads:
                # If the system refuses a thread, the others take over its share.
                handle = ctypes.byref(ctypes.c_void_p())
                libc.pthread_create(handle, None, ctypes.c_void_p(worker), ctypes.c_void_p(self._team))
                self._threads += 1


@cache
def _openmp_team() -> int | None:
    """Looks among the libraries that PyTorch has loaded, so that it finds the same runtime."""
    try:
        library = loaded_library(sys.modules[NATIVE_MODULE].__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel, thread_number = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    fork_join, member = runtime_function(_emit_openmp_fork_join), runtime_function(_emit_openmp_member)
    return _new_team(len(_OpenMp), fork_join, parallel, thread_number, member)


_own_pool = _OwnPool()
_is_forked = was_forked()


def _forget_parent_threads() -> None:
    global _own_pool, _is_forked
    _own_pool, _is_forked = _OwnPool(), True


in_forked_child(_forget_parent_threads)


def team_address(threads: int) -> int:
    """PyTorch's threads where possible, so that two pools do not spin against each other.

    In a forked child, libgomp would wait forever for its parent's threads.
    """
    borrowed = not _is_forked and NATIVE_MODULE in sys.modules and _openmp_team()
    return borrowed or _own_pool.team(threads)
