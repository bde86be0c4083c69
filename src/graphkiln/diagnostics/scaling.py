"""The schedule model's view of a profiled call: its time on any number of cores, and the kernels that idle them."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.runtime.program import BoundProgram, Kernel

THREAD_COUNTS = 1, 2, 4, 8, 16, 32, 64


@dataclass(frozen=True)
class ScaledKernel:
    """All launches of one kernel in one call."""

    kernel: Kernel
    calls: int
    seconds: float
    busy_threads: float  # on average


@dataclass(frozen=True)
class Scaling:
    """Modelled, not measured. The ops that PyTorch runs are left out."""

    threads: int
    kernels: list[ScaledKernel]  # Those that leave the most time idle come first.

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.kernels)

    @property
    def busy_threads(self) -> float:
        return sum(row.seconds * row.busy_threads for row in self.kernels) / self.seconds


def scaling_of(programs: Sequence[BoundProgram], threads: int) -> Scaling:
    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"The number of threads must be a positive integer, not {threads!r}.")
    groups: dict[str, list[tuple[Kernel, float, float]]] = {}
    for program in programs:
        for kernel, (seconds, busy_threads) in zip(program.kernels, program.replayed(threads), strict=False):
            if seconds:
                groups.setdefault(kernel.name, []).append((kernel, seconds, seconds * busy_threads))
    if not groups:
        raise ValueError(
            "There is nothing to replay. Make a call on a CPU inside `graphkiln.profile()`, then `explain`."
        )
    rows = []
    for kernels, times, work in (zip(*same, strict=True) for same in groups.values()):
        rows.append(ScaledKernel(kernels[0], len(kernels), sum(times), sum(work) / sum(times)))
    return Scaling(threads, sorted(rows, key=lambda row: row.seconds * (row.busy_threads - threads)))
