"""What Linux tells of the processor and the process, mostly in `/sys` and `/proc`. A sandbox may hide any file."""

import ctypes
import math
import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from graphkiln.compat.system.c_library import libc, loaded_library
from graphkiln.compat.system.topology import HardwareThread

MONOTONIC_CLOCK = time.CLOCK_MONOTONIC
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_OPENMP_LIBRARY = re.compile(rb" (/.*/lib[gi]?omp[^/]*\.so[^/]*)$")
_DEVICES = Path("/sys/devices")
_ATOM_SPEED = 0.5  # of Intel's efficiency cores on vector code, beside its performance cores
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURE_BITS = {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_list(path: Path) -> list[int]:
    """Reads a list such as "0-3,8"."""
    spans = (span.split("-") for span in _text(path).split(",") if span)
    return [number for ends in spans for number in range(int(ends[0]), int(ends[-1]) + 1)]


def describe_cpus(numbers: Iterable[int], devices: Path = _DEVICES) -> list[HardwareThread]:
    atoms = _cpu_list(devices / "cpu_atom/cpus")
    node_members = map(_cpu_list, devices.glob("system/node/node*/cpulist"))
    nodes = {number: members[0] for members in node_members for number in members}

    def describe(number: int) -> HardwareThread:
        folder = devices / f"system/cpu/cpu{number}"
        return HardwareThread(
            number,
            core=min(_cpu_list(folder / "topology/thread_siblings_list"), default=number),
            cache_group=min(_cpu_list(folder / "cache/index3/shared_cpu_list"), default=0),
            node=nodes.get(number, 0),
            speed=(_ATOM_SPEED if number in atoms else 1) if atoms else int(_text(folder / "cpu_capacity") or 1),
        )

    return list(map(describe, numbers))


def l2_cache_bytes() -> int | None:
    size = _text(_DEVICES / "system/cpu/cpu0/cache/index2/size")
    return int(size.removesuffix("K")) * 1024 if size else None


def arm_features() -> dict[str, bool]:
    """By LLVM's names, those that its own detection leaves out."""
    libc.getauxval.argtypes, libc.getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name: bool(libc.getauxval(word) >> bit & 1) for name, (word, bit) in _ARM_FEATURE_BITS.items()}


def request_amx() -> bool:
    """Whether the process may use AMX. Linux saves the tile registers only for a process that has asked it to."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(libc.syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0)


@cache
def process_cores(affinity: frozenset[int]) -> frozenset[int]:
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
def quota_cores(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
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


def was_forked() -> bool:
    """Whether this process is a forked child that has not run `exec`."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
