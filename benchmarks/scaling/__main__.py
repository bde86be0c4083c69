"""Times training steps and batch-1 inference at each thread count, beside their peers.

Cases are compiled and checked side by side, each in its own process, and then timed one at a time. Results accumulate
in a file, so a run that was stopped goes on where it was.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.scaling.cases import ENGINES, MACHINE, OURS, PRECISIONS, USUAL_WORKLOADS, WORKLOADS, Case
from benchmarks.scaling.process import Process
from benchmarks.scaling.tables import table
from graphkiln.runtime.files import saving

_SHARE_FOR_COMPILING = 0.6  # of the time that is left


def parse_options() -> argparse.Namespace:
    cpus = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=USUAL_WORKLOADS, metavar="NAME")
    parser.add_argument("--threads", nargs="+", type=int, default=[1 << n for n in range(cpus.bit_length())])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=[OURS, "onnxruntime", "eager-tuned"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["float32"])
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB", help="of workload/precision/engine/threads")
    parser.add_argument("--kernels", action="store_true", help="also save each kernel's time, and replay those")
    parser.add_argument("--seconds", type=float, default=86400, help="stop after this long")
    parser.add_argument("--seconds-per-case", type=float, default=1)
    parser.add_argument("--jobs", type=int, default=2 * cpus, help="how many cases to compile at once")
    parser.add_argument("--folder", type=Path, default=Path("build/scaling"), help="for models and compilers' caches")
    parser.add_argument("--results", type=Path, help="default: results.json in the folder")
    return parser.parse_args()


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._start = options, time.monotonic()
        self._path: Path = options.results or options.folder / "results.json"
        saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        self.figures = {Case.parse(case): figures for case, figures in saved.items()}
        self.has_failed = False

    @property
    def seconds_left(self) -> float:
        return float(self._options.seconds + self._start - time.monotonic())

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._start:6.1f} s  {text}", file=sys.stderr, flush=True)

    def _siblings(self, case: Case) -> list[Any]:
        """The results of the same case at other thread counts."""
        return [figures for other, figures in self.figures.items() if other[:3] == case[:3]]

    def _folder(self, case: Case) -> Path:
        folder: Path = self._options.folder / case.workload
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _prerequisite(self, case: Case) -> tuple[Any, ...] | None:
        """A job that several cases share."""
        if case.is_training:
            is_checked = case.engine != OURS or self._siblings(case)
            return None if is_checked else ("check_training", case._replace(threads=0))
        has_files = case.workload == MACHINE or (self._folder(case) / "call.npz").exists()
        return None if has_files else ("write_files", case.workload, self._folder(case))

    def _prepare(self, processes: dict[Case, Process]) -> dict[Case, int]:
        """Gives the checksum of each case that is ready in time."""
        deadline = time.monotonic() + _SHARE_FOR_COMPILING * self.seconds_left
        needs = {case: self._prerequisite(case) for case in processes}
        helpers = {job: Process() for job in needs.values() if job}
        jobs = {job: helper.call(*job) for job, helper in helpers.items()}
        started: dict[Case, Future[int]] = {}
        while time.monotonic() < deadline:
            for case, job in needs.items():
                if case not in started and (not job or case.is_training or jobs[job].done()):
                    started[case] = processes[case].call("prepare", case, self._folder(case))
            if not wait([*jobs.values(), *started.values()], 0.1).not_done and len(started) == len(needs):
                break
        ready = {}
        for case, job in needs.items():
            futures = [*([jobs[job]] if job else []), started.get(case, Future())]
            if not all(future.done() for future in futures):
                self._say(f"{case} was not ready in time")
                processes[case].kill()
            elif error := next(filter(None, map(Future.exception, futures)), None):
                self._fail(case, repr(error))
            else:
                ready[case] = started[case].result()
        for helper in helpers.values():
            helper.kill()
        return ready

    def _fail(self, case: Case, reason: str) -> None:
        self._say(f"{case} failed: {reason}")
        self.has_failed |= case.engine == OURS

    def _time(self, case: Case, process: Process, checksum: int) -> None:
        if case.engine == OURS and any(figures["checksum"] != checksum for figures in self._siblings(case)):
            return self._fail(case, "its result depends on the number of threads")
        time.sleep(0.02)  # The last case's threads may still spin.
        timing = process.call("measure", case, self._options.seconds_per_case, self._options.kernels)
        if not wait([timing], self.seconds_left).done:
            return None
        if error := timing.exception():
            return self._fail(case, repr(error))
        self.figures[case] = timing.result() | {"checksum": checksum}
        with saving(self._path) as file:
            file.write(json.dumps({str(case): figures for case, figures in self.figures.items()}).encode())
        return None

    def run(self, cases: Sequence[Case]) -> None:
        """Many threads come first, since they are the quickest to time."""
        processes = {case: Process() for case in cases}
        try:
            ready = self._prepare(processes)
            self._say(f"{len(ready)} cases are ready")
            for case in sorted(ready, key=lambda case: (case.is_training, -case.threads)):
                if self.seconds_left > 0:
                    self._time(case, processes[case], ready[case])
        finally:
            for process in processes.values():
                process.kill()


def main() -> None:
    options = parse_options()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {
        "GRAPHKILN_CACHE_DIR": str(options.folder.resolve() / "graphkiln"),
        "TORCHINDUCTOR_CACHE_DIR": str(options.folder.resolve() / "inductor"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    benchmark = Benchmark(options)
    chosen = itertools.product(options.workloads, options.precisions, options.engines, options.threads)
    cases = [
        case
        for case in itertools.starmap(Case, chosen)
        if case.exists and case not in benchmark.figures and not any(fnmatch(str(case), x) for x in options.skip)
    ]
    for first in range(0, len(cases), options.jobs):
        if benchmark.seconds_left > 0:
            benchmark.run(cases[first : first + options.jobs])
    print(table(benchmark.figures, [4, 8, 16, 32, 64] * options.kernels))
    if left := [case for case in cases if case not in benchmark.figures]:
        print(f"\n{len(left)} cases have no result. Run the command again to go on.")
    sys.exit(benchmark.has_failed)


if __name__ == "__main__":
    main()
