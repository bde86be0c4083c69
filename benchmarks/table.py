"""The figures of a run, as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.engines import CLIPPED, OURS, PEERS, TORCH_PEERS

SMALLEST_COMPARED_BYTES = 100e6  # Below this, the figure is mostly what each engine imports.
HEADER = (
    f"{'workload':20}{'engine':18}{'step ms':>10}{'vs best peer':>14}{'of peak':>9}"
    f"{'cold s':>8}{'warm s':>8}{'memory MB':>11}"
)


@dataclass(frozen=True)
class Row:
    workload: str
    engine: str
    step_seconds: float
    share_of_peak: float
    cold_seconds: float
    warm_seconds: float | None
    memory_bytes: float


def speedup(row: Row, rows: Sequence[Row]) -> float | None:
    """How many times faster than the best peer on the same workload, if any ran."""
    peers = [peer.step_seconds for peer in rows if peer.workload == row.workload and peer.engine in PEERS]
    return min(peers) / row.step_seconds if peers else None


def line(row: Row, rows: Sequence[Row]) -> str:
    ratio = speedup(row, rows)
    compared = "" if ratio is None else f"{ratio:.2f}x"
    cold = "" if row.engine == "eager" else f"{row.cold_seconds:.1f}"
    warm = "" if row.warm_seconds is None else f"{row.warm_seconds:.1f}"
    return (
        f"{row.workload:20}{row.engine:18}{row.step_seconds * 1e3:10.3f}{compared:>14}"
        f"{row.share_of_peak:9.0%}{cold:>8}{warm:>8}{row.memory_bytes / 1e6:11.0f}"
    )


def _leanest_bytes(workload: str, rows: Sequence[Row]) -> float:
    peers = (row for row in rows if row.workload == workload and row.engine in TORCH_PEERS)
    return min((row.memory_bytes for row in peers), default=0)


def summary(rows: Sequence[Row]) -> list[str]:
    """Means are geometric."""
    inductor = {row.workload: row for row in rows if row.engine == "inductor"}
    lines = []
    for engine in (*OURS, CLIPPED):
        ours = [row for row in rows if row.engine == engine]
        pairs = [(row, inductor[row.workload]) for row in ours if row.workload in inductor]
        ratios = {
            "step, over the best peer": [ratio for row in ours if (ratio := speedup(row, rows))],
            "step, over Inductor": [peer.step_seconds / row.step_seconds for row, peer in pairs],
            "cold compilation, over Inductor": [peer.cold_seconds / row.cold_seconds for row, peer in pairs],
            "memory, as a share of the leanest PyTorch peer": [
                row.memory_bytes / leanest
                for row in ours
                if (leanest := _leanest_bytes(row.workload, rows)) >= SMALLEST_COMPARED_BYTES
            ],
        }
        lines += [
            f"{engine}: {what}: mean {geometric_mean(values):.2f}x, from {min(values):.2f}x to {max(values):.2f}x"
            for what, values in ratios.items()
            if values
        ]
    return lines
