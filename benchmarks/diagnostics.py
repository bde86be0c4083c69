"""What the diagnostics cost, when they are off and when they are on.

Run `python -m benchmarks.diagnostics [WORKLOAD ...]`.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import graphkiln
from benchmarks import workloads
from benchmarks.timing import median_seconds, seconds_of
from graphkiln.backends.cpu.executor.program import BoundCpuProgram
from graphkiln.diagnostics.roofline import machine_limits

_TURNS = 200


def _off(call: Callable[[], object]) -> str:
    """Short turns with the hooks and without them, so that drift hits both alike."""
    runs, times = (BoundCpuProgram.run, BoundCpuProgram.execute), (list[float](), list[float]())
    for turn in range(_TURNS):
        for side in (turn % 2, 1 - turn % 2):
            with mock.patch.object(BoundCpuProgram, "run", runs[side]):
                times[side].append(median_seconds(call, 0.02))
    hooked, bare = (statistics.median(samples) * 1e6 for samples in times)
    return f"{hooked:.1f} us, and {bare:.1f} us with the hooks taken out"


def _report(step: Any) -> str:
    machine_limits()
    with tempfile.TemporaryDirectory() as folder:
        seconds = seconds_of(partial(graphkiln.explain(step).save, page := Path(folder, "report.html")))
        return f"{seconds:.2f} s, {page.stat().st_size / 1e6:.2f} MB"


def measure(name: str) -> None:
    workload = workloads.TRAINING[name]()
    assert workload.optimizer
    step = graphkiln.train_step(workload.model, workload.optimizer(workload.model.parameters()), strict=True)
    call = partial(step, *workload.inputs)
    call(), call()
    plain = median_seconds(call, 1)
    print(f"{name}\n  off      {_off(call) if plain < 0.01 else f'{plain:.3f} s'}")
    with graphkiln.profile():
        print(f"  profile  {median_seconds(call, 1) / plain:.2f}x")
    print(f"  page     {_report(step)}", flush=True)
    with graphkiln.watch():
        print(f"  watch    {seconds_of(call):.1f} s for the first call, then {median_seconds(call, 1) / plain:.2f}x")
    if name != "bert-base":  # Its float64 copies would fill most machines' memory.
        print(f"  check    {seconds_of(partial(graphkiln.check, step, *workload.inputs)):.1f} s", flush=True)


if __name__ == "__main__":
    for workload_name in sys.argv[1:] or ("mlp", "bert-mini", "bert-base"):
        measure(workload_name)
