"""What macOS tells of the processor, through `sysctl`. It has no affinities, quotas or `/proc`."""

import ctypes
import sys
from collections.abc import Iterable

from graphkiln.compat.system.c_library import libc
from graphkiln.compat.system.topology import HardwareThread

MONOTONIC_CLOCK = 8  # CLOCK_UPTIME_RAW, which Python's monotonic clock reads too. CLOCK_MONOTONIC counts microseconds.
_EFFICIENCY_SPEED = 0.3  # half the vector units, at two thirds of the clock
_ARM_FEATURES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


def _sysctl(name: str) -> int:
    """Zero if the system lacks the name. A 32-bit value fills the low half of the word."""
    value = ctypes.c_int64()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    libc.sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return value.value


def describe_cpus(numbers: Iterable[int]) -> list[HardwareThread]:
    """Only the counts are true, since no thread can be put on a CPU."""
    levels = [f"hw.perflevel{level}" for level in range(_sysctl("hw.nperflevels"))] or ["hw"]
    speeds = [
        _EFFICIENCY_SPEED if number else 1
        for number, level in enumerate(levels)
        for _ in range(_sysctl(f"{level}.physicalcpu"))
    ]
    return [HardwareThread(number, number % len(speeds), speed=speeds[number % len(speeds)]) for number in numbers]


def l2_cache_bytes() -> int | None:
    """One core's share. A cluster of Apple's cores has one L2 cache."""
    sharers = _sysctl("hw.perflevel0.cpusperl2")
    return (_sysctl("hw.perflevel0.l2cachesize") // sharers if sharers else _sysctl("hw.l2cachesize")) or None


def arm_features() -> dict[str, bool]:
    return {name: bool(_sysctl(f"hw.optional.arm.{key}")) for name, key in _ARM_FEATURES.items()}


def request_amx() -> bool:
    """No Mac has Intel's AMX."""
    return False


def process_cores(affinity: frozenset[int]) -> frozenset[int]:
    return affinity


def quota_cores() -> int:
    return sys.maxsize


def was_forked() -> bool:
    """It matters only to GNU's OpenMP. PyTorch has LLVM's here, which starts afresh in a child."""
    return False
