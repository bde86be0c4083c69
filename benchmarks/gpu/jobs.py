"""One engine on one workload is a job. Jobs compile side by side; while one is timed, all the others are stopped."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.gpu.engines import OURS, TUNED
from benchmarks.gpu.models import LARGE

READY = "ready"
_DRAIN_SECONDS = 0.05  # for the work that stopped processes have queued
_SMALL_GIGABYTES = 1.5
Result = dict[str, Any]


class Job(NamedTuple):
    workload: str
    precision: str
    engine: str

    @property
    def gigabytes(self) -> float:
        if self.workload not in LARGE:
            return _SMALL_GIGABYTES
        return LARGE[self.workload].gigabytes * (0.7 if self.engine in (OURS, TUNED) else 1)


class Pool:
    """Runs as many jobs at once as the host's cores and the card's memory allow."""

    def __init__(self, processes: int, gigabytes: float, options: Sequence[str]) -> None:
        self._processes, self._gigabytes, self._options = processes, gigabytes, options
        self._change = threading.Condition()
        self._running: dict[Job, int] = {}

    def run(self, jobs: Sequence[Job], seconds: float, finish: Callable[[Job, Result], None]) -> None:
        """Jobs that have not ended after `seconds` are dropped."""
        waiting, deadline = list(jobs), time.monotonic() + seconds
        try:
            with self._change:
                while (waiting or self._running) and (left := deadline - time.monotonic()) > 0:
                    if job := next(filter(self._has_room_for, waiting), None):
                        waiting.remove(job)
                        self._start(job, finish)
                    else:
                        self._change.wait(min(left, 60))
        finally:
            self._signal_others(None, signal.SIGKILL)

    def _has_room_for(self, job: Job) -> bool:
        needed = sum(member.gigabytes for member in (job, *self._running))
        return not self._running or (len(self._running) < self._processes and needed <= self._gigabytes)

    def _start(self, job: Job, finish: Callable[[Job, Result], None]) -> None:
        threads = "6" if job.workload in LARGE else "1"
        environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": threads, "OMP_NUM_THREADS": "1"}
        errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        command = [sys.executable, "-m", "benchmarks.gpu.worker", *job, *self._options]
        worker = subprocess.Popen(command, env=environment, text=True, process_group=0, **pipes)
        self._running[job] = worker.pid

        def follow() -> None:
            result = self._result_of(job, worker)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # An orderly exit takes seconds.
            worker.wait()
            with self._change, errors:
                errors.seek(0)
                finish(job, result or {"error": errors.read()[-3000:]})
                del self._running[job]
                self._change.notify()

        threading.Thread(target=follow, daemon=True).start()

    def _result_of(self, job: Job, worker: "subprocess.Popen[str]") -> Result | None:
        assert worker.stdin and worker.stdout
        if READY not in map(str.strip, worker.stdout):
            return None
        with self._change:  # Meanwhile no other job starts, or is timed.
            self._signal_others(job, signal.SIGSTOP)
            try:
                time.sleep(_DRAIN_SECONDS)
                print(file=worker.stdin, flush=True)
                worker.stdout.readline()
            finally:
                self._signal_others(job, signal.SIGCONT)
        result: Result | None = json.loads(worker.stdout.readline() or "null")
        return result

    def _signal_others(self, own: Job | None, number: int) -> None:
        for job, process in list(self._running.items()):
            with contextlib.suppress(ProcessLookupError):
                if job != own:
                    os.killpg(process, number)
