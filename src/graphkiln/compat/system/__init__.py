"""All that graphkiln knows of the operating system: cores and quotas, memory, caches, forks and file ownership."""

import sys

if sys.platform not in ("linux", "darwin"):
    _advice = " Run it in WSL, the Windows Subsystem for Linux, which `wsl --install` sets up."
    raise ImportError(f"graphkiln needs Linux or macOS, and this is {sys.platform}.{_advice * ('win' in sys.platform)}")

from graphkiln.compat.system.c_library import SignalAction, libc, loaded_library, sigaction, start_thread
from graphkiln.compat.system.cores import default_threads, on_core, thread_cores, unbind_thread, unbound, usable_cpus
from graphkiln.compat.system.memory import HUGE_PAGE_BYTES, MEMORY_BYTES, PAGE_BYTES, map_private, trim_heap
from graphkiln.compat.system.processes import hold_during_fork, in_forked_child, is_private

if sys.platform == "darwin":
    from graphkiln.compat.system.macos import MONOTONIC_CLOCK, arm_features, l2_cache_bytes, request_amx, was_forked
else:
    from graphkiln.compat.system.linux import MONOTONIC_CLOCK, arm_features, l2_cache_bytes, request_amx, was_forked

__all__ = [
    "HUGE_PAGE_BYTES",
    "MEMORY_BYTES",
    "MONOTONIC_CLOCK",
    "PAGE_BYTES",
    "SignalAction",
    "arm_features",
    "default_threads",
    "hold_during_fork",
    "in_forked_child",
    "is_private",
    "l2_cache_bytes",
    "libc",
    "loaded_library",
    "map_private",
    "on_core",
    "request_amx",
    "sigaction",
    "start_thread",
    "thread_cores",
    "trim_heap",
    "unbind_thread",
    "unbound",
    "usable_cpus",
    "was_forked",
]
