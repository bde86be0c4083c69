"""Clocks and memory readings that the benchmarks share."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

_MAPPED_FILE = re.compile(r"^\w+-\w+ (\S+) \S+ \S+ \d+ +(/[^\n]*).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S)


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(run: Callable[[], object], duration: float, fewest: int = 3) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while len(times) < fewest or time.perf_counter() < deadline:
        times.append(seconds_of(run))
    return statistics.median(times)


def resident_bytes(peak: bool = False) -> int:
    """Without mapped code: the pages of programs and libraries, which the system can drop and processes share."""
    (kilobytes,) = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", Path("/proc/self/status").read_text())
    mappings = _MAPPED_FILE.findall(Path("/proc/self/smaps").read_text())
    libraries = {file for access, file, _, _ in mappings if "x" in access}
    code = sum(int(resident) - int(written) for _, file, resident, written in mappings if file in libraries)
    return 1024 * (int(kilobytes) - code)
