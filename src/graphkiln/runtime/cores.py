"""How many threads this process may use, and on which cores."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_OPENMP_LIBRARY = re.compile(rb" (/.*/lib[gi]?omp[^/]*\.so[^/]*)$")


def default_threads() -> int:
    """PyTorch's thread count if it is imported, within this process's affinity and CPU quota."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    wanted = min(torch_threads() if torch_threads else sys.maxsize, _quota_cores())
    affinity = _affinity()
    return wanted if wanted <= len(affinity) else min(wanted, len(_process_cores(frozenset(affinity))))


def unbind_thread() -> None:
    """Lets the calling thread run on all of the process's cores. A new thread has only those of its creator."""
    affinity = _affinity()
    if (cores := _process_cores(frozenset(affinity))) != affinity:
        os.sched_setaffinity(0, cores)


@contextmanager
def unbound() -> Iterator[None]:
    """Threads that start inside may run on all of the process's cores."""
    affinity = _affinity()
    unbind_thread()
    try:
        yield
    finally:
        if _affinity() != affinity:
            os.sched_setaffinity(0, affinity)


def _affinity() -> set[int]:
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
                if affinity in (places := _places(ctypes.CDLL(os.fsdecode(library), os.RTLD_NOLOAD))):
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
