"""Clocks and memory readings that the benchmarks share."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path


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


def status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
