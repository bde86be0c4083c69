"""Cases compile side by side, one process each. While one is timed, all the others are stopped."""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.worker import READY, Case
from benchmarks.workloads import TRAINING

OURS, PEERS = "graphkiln", ("eager", "inductor", "reduce-overhead")
_DRAIN_SECONDS = 0.1  # for the work that stopped processes have queued
Results = dict[str, dict[str, Any]]  # by engine


class Workers:
    def __init__(self, module: str, engines: list[str], folder: str) -> None:
        self._module, self._engines, self._lock = module, engines, threading.Lock()
        self._running: set[int] = set()
        caches = {name: f"{folder}/{name}" for name in ("GRAPHKILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        self._environment = {**caches, **os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}

    def _signal_others(self, own: int, number: int) -> None:
        for worker in self._running - {own}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker, number)

    def run(self, case: Case) -> Results:
        results, command = {}, [sys.executable, "-m", self._module, *map(str, case), *self._engines]
        with tempfile.TemporaryFile("w+") as errors:
            with self._lock:
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                worker = subprocess.Popen(command, env=self._environment, text=True, process_group=0, **pipes)
                self._running.add(worker.pid)
            assert worker.stdin and worker.stdout
            while line := worker.stdout.readline():
                if line.strip() != READY:
                    continue
                with self._lock:
                    self._signal_others(worker.pid, signal.SIGSTOP)
                    try:
                        os.killpg(worker.pid, signal.SIGCONT)
                        time.sleep(_DRAIN_SECONDS)
                        print(file=worker.stdin, flush=True)
                        result = json.loads(worker.stdout.readline() or "{}")
                    finally:
                        self._signal_others(worker.pid, signal.SIGCONT)
                results |= {result["engine"]: result} if result else {}
            with self._lock:
                self._running.remove(worker.pid)
            if worker.wait():
                errors.seek(0)
                print(f"{case} failed:\n{errors.read()[-1500:]}", file=sys.stderr, flush=True)
        return results


def _ratios(results: Results) -> tuple[float, float] | None:
    """Speed over the fastest peer, and memory over the leanest."""
    peers = [results[peer] for peer in PEERS if peer in results]
    if OURS not in results or not peers:
        return None
    seconds, nbytes = (min(peer[figure] for peer in peers) for figure in ("seconds", "bytes"))
    return seconds / results[OURS]["seconds"], results[OURS]["bytes"] / nbytes


def print_table(found: dict[Case, Results], engines: list[str]) -> None:
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}: ms a step (MB)")
    print(f"{'workload':11}{'batch':>6} {'precision':10}", *(f"{engine:>18}" for engine in engines), "  speed  memory")
    for case, results in found.items():
        cells = [
            f"{x['seconds'] * 1e3:.3f} ({x['bytes'] / 1e6:.0f})" if (x := results.get(e)) else "failed" for e in engines
        ]
        ratios = "{:6.2f}x{:8.2f}".format(*pair) if (pair := _ratios(results)) else ""
        print(f"{case.name:11}{case.scale:5}x {case.precision:10}", *(f"{cell:>18}" for cell in cells), ratios)
    if pairs := list(filter(None, map(_ratios, found.values()))):
        speeds, memories = zip(*pairs, strict=True)
        speed, memory = map(statistics.geometric_mean, (speeds, memories))
        print(
            f"geometric mean of {len(pairs)}: speed {speed:.2f}x "
            f"(lowest {min(speeds):.2f}x), memory {memory:.2f} (highest {max(memories):.2f})"
        )


def main(worker: str = "benchmarks.gpu.worker") -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TRAINING, default=list(TRAINING))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 16], help="factors for the batch")
    parser.add_argument("--precisions", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"])
    parser.add_argument("--engines", nargs="+", choices=(OURS, *PEERS), default=[OURS, *PEERS])
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    cases = list(itertools.starmap(Case, itertools.product(options.workloads, options.scales, options.precisions)))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        run = Workers(worker, options.engines, folder).run
        futures = {case: pool.submit(run, case) for case in reversed(cases)}  # The slowest to compile come last.
        found = {case: futures[case].result() for case in cases}
    print_table(found, options.engines)
    if options.json:
        options.json.write_text(json.dumps([[*case, results] for case, results in found.items()], indent=1))
    return any(len(results) < len(options.engines) for results in found.values())


if __name__ == "__main__":
    sys.exit(main())
