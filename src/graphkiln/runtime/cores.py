"""How many threads this process may use."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


def default_threads() -> int:
    """PyTorch's thread count if it is imported, within this process's affinity and CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return min(torch_threads() if torch_threads else cores, cores, _quota_cores())


@cache
def _quota_cores(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The tightest quota on this process's control group and those above it, rounded up."""
    cores = sys.maxsize
    for line in membership.read_text().splitlines() if membership.exists() else ():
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
