"""The scaling benchmark's results as Markdown."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from benchmarks.scaling.cases import ENGINES, MACHINE, OURS, PRECISIONS, WORKLOADS, Case


def _rows(figures: Mapping[Case, Any], workload: str, precision: str) -> Iterator[tuple[str, dict[int, str]]]:
    def series(engine: str, key: str = "seconds") -> dict[int, float]:
        return {case.threads: x[key] for case, x in figures.items() if case[:3] == (workload, precision, engine)}

    if workload == MACHINE:
        for key, title in (("flops", "GFLOP/s"), ("bytes_moved", "GB/s")):
            yield title, {threads: f"{rate / 1e9:.0f}" for threads, rate in series(OURS, key).items()}
        return
    times = {engine: series(engine) for engine in ENGINES}
    for engine, seconds in times.items():
        yield f"{engine}, ms", {threads: f"{value * 1e3:.4g}" for threads, value in seconds.items()}
    if len(ours := times.pop(OURS)) > 1:
        fewest = min(ours)
        yield (
            "efficiency",
            {threads: f"{ours[fewest] * fewest / value / threads:.0%}" for threads, value in ours.items()},
        )
    own = (figures[Case(workload, precision, OURS, threads)] for threads in sorted(ours))
    modelled = next((x["modelled"] for x in own if "modelled" in x), {})
    yield "modelled, ms", {int(threads): f"{value * 1e3:.4g}" for threads, value in modelled.items()}
    yield "modelled efficiency", {int(n): f"{modelled['1'] / value / int(n):.0%}" for n, value in modelled.items()}
    peers = {threads: [seconds[threads] for seconds in times.values() if threads in seconds] for threads in ours}
    yield "over the best peer", {n: f"{min(theirs) / ours[n]:.2f}x" for n, theirs in peers.items() if theirs}


def table(figures: Mapping[Case, Any], further_counts: Iterable[int]) -> str:
    """Efficiency and the model start from the fewest threads that a workload was timed on."""
    counts = sorted({case.threads for case in figures}.union(further_counts))
    lines = [["workload", "threads:", *map(str, counts)], ["---", "---", *["---:"] * len(counts)]]
    for workload in WORKLOADS:
        for precision in PRECISIONS:
            name = workload if precision == "float32" else f"{workload}, {precision}"
            rows = [row for row in _rows(figures, workload, precision) if row[1]]
            for number, (title, cells) in enumerate(rows):
                lines.append(["" if number else name, title, *(cells.get(threads, "") for threads in counts)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
