"""How many threads the process should use, and where they may run."""

import os
import sys
import warnings
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from graphkiln.compat.system.topology import in_pinning_order, useful_cores

if sys.platform == "darwin":
    from graphkiln.compat.system.macos import describe_cpus, process_cores, quota_cores
else:
    from graphkiln.compat.system.linux import describe_cpus, process_cores, quota_cores


def default_threads() -> int:
    """PyTorch's thread count if it is imported, or `OMP_NUM_THREADS`, or else one for each useful core.

    It stays within this process's affinity and CPU quota.
    """
    affinity = thread_cores()
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        wanted: int = torch_threads()
    else:
        wanted = _requested_threads() or _useful_cores(frozenset(affinity))
    return min(wanted, quota_cores()) if wanted <= len(affinity) else min(wanted, usable_cpus())


def usable_cpus() -> int:
    """How many of this process's threads can run at once."""
    return min(len(process_cores(frozenset(thread_cores()))), quota_cores())


@cache
def _requested_threads() -> int | None:
    """Read once, as OpenMP does. Later numbers in a list are for nested teams."""
    if not (text := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()):
        return None
    if not (text.isdecimal() and int(text)):
        warnings.warn(f"graphkiln ignores OMP_NUM_THREADS={text!r}, which is not a positive number.", stacklevel=1)
        return None
    return int(text)


@cache
def _useful_cores(affinity: frozenset[int]) -> int:
    return useful_cores(describe_cpus(process_cores(affinity)))


def thread_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def unbind_thread() -> None:
    """Lets the calling thread run on all of the process's cores. A new thread has only those of its creator."""
    _bind_thread(process_cores(frozenset(thread_cores())))


def unbound() -> AbstractContextManager[None]:
    """Threads that start inside may run on all of the process's cores."""
    return _bound_to(process_cores(frozenset(thread_cores())))


def on_core(thread: int) -> AbstractContextManager[None]:
    """For starting a pool's thread of this number. It is pinned if `OMP_PROC_BIND` asks for that."""
    policy = os.environ.get("OMP_PROC_BIND", "").partition(",")[0].strip().lower()
    if policy not in ("true", "close", "spread") or not hasattr(os, "sched_setaffinity"):
        return unbound()
    order = in_pinning_order(describe_cpus(process_cores(frozenset(thread_cores()))), spread=policy == "spread")
    return _bound_to({order[thread % len(order)]})


@contextmanager
def _bound_to(cores: Set[int]) -> Iterator[None]:
    affinity = thread_cores()
    _bind_thread(cores)
    try:
        yield
    finally:
        _bind_thread(affinity)


def _bind_thread(cores: Set[int]) -> None:
    if cores != thread_cores():
        os.sched_setaffinity(0, cores)
