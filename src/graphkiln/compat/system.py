"""All that graphkiln knows of the operating system: cores and quotas, memory, caches, forks and file ownership."""

import ctypes
import math
import mmap
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = 2 << 20
MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
libc = ctypes.CDLL(None)
SignalAction = ctypes.c_char * 256  # room for a `struct sigaction`
sigaction = ctypes.PyDLL(None).sigaction

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_OPENMP_LIBRARY = re.compile(rb" (/.*/lib[gi]?omp[^/]*\.so[^/]*)$")


def default_threads() -> int:
    """PyTorch's thread count if it is imported, within this process's affinity and CPU quota."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    wanted = min(torch_threads() if torch_threads else sys.maxsize, _quota_cores())
    affinity = thread_cores()
    return wanted if wanted <= len(affinity) else min(wanted, len(_process_cores(frozenset(affinity))))


def unbind_thread() -> None:
    """Lets the calling thread run on all of the process's cores. A new thread has only those of its creator."""
    affinity = thread_cores()
    if (cores := _process_cores(frozenset(affinity))) != affinity:
        os.sched_setaffinity(0, cores)


@contextmanager
def unbound() -> Iterator[None]:
    """Threads that start inside may run on all of the process's cores."""
    affinity = thread_cores()
    unbind_thread()
    try:
        yield
    finally:
        if thread_cores() != affinity:
            os.sched_setaffinity(0, affinity)


def thread_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@cache
def _process_cores(affinity: frozenset[int]) -> frozenset[int]:
    """The cores of the process, for a thread with this affinity.

    Under `OMP_PROC_BIND` and its like, OpenMP divides the process's cores into places when it is loaded, and binds the
    loading thread to the first. Any other affinity is the user's own choice.
    """
    cores = affinity
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        for library in {found[1] for line in lines if b"omp" in line and (found := _OPENMP_LIBRARY.search(line))}:
            with suppress(OSError, AttributeError):  # It may be gone from the disk, or too old to have places.
                if affinity in (places := _places(loaded_library(os.fsdecode(library)))):
                    cores = cores.union(*places)
    return cores


def _places(openmp: ctypes.CDLL) -> list[frozenset[int]]:
    places = []
    for place in range(openmp.omp_get_num_places()):
        openmp.omp_get_place_proc_ids(place, cores := (ctypes.c_int * openmp.omp_get_place_num_procs(place))())
        places.append(frozenset(cores))
    return places


@cache
def _quota_cores(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest quota on this process's control group and those above it, rounded up."""
    cores, lines = sys.maxsize, []
    with suppress(OSError):
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # No quota reads as a missing file, "max" or -1.
                text = " ".join((root / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def loaded_library(path: str | None) -> ctypes.CDLL:
    """Raises `OSError` unless the process has loaded it already."""
    return ctypes.CDLL(path, os.RTLD_NOLOAD)


def l2_cache_bytes() -> int | None:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else None


def request_amx() -> bool:
    """Whether the process may use AMX. Linux saves the tile registers only for a process that has asked it to."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(libc.syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0)


def map_private(nbytes: int) -> mmap.mmap:
    """Zeroed memory that a forked child does not share. A large mapping asks for huge pages."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if nbytes >= 2 * HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def trim_heap() -> None:
    """Gives the C allocator's free pages back to the system."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def is_private(status: os.stat_result) -> bool:
    """Whether the file belongs to this user, and no other may write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def was_forked() -> bool:
    """Whether this process is a forked child that has not run `exec`."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def in_forked_child(callback: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=callback)


def hold_during_fork(lock: Any) -> None:
    """A fork then waits for the lock, so no child inherits it from a thread that it lacks. Later locks come first."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
