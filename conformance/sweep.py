"""Runs cases in worker processes, and keeps their verdicts in a file of JSON lines.

A case is written down as crashed before it starts. So a worker that dies names its case, and the next goes on after it.
"""

import gc
import json
import multiprocessing
import signal
import time
from multiprocessing.connection import wait

from conformance.cases import cases_of
from conformance.running import CRASHED, FAULTS, Verdict, judge

_CPU_SECONDS, _WALL_SECONDS = 120, 900  # for one case


def read_verdicts(path):
    """By entry, dtype and label. The last line for a case counts."""
    records = map(json.loads, path.read_text().splitlines())
    return {(x["entry"], x["dtype"], x["label"]): Verdict(x["status"], x["detail"]) for x in records}


def forget_faults(path):
    verdicts = read_verdicts(path)
    path.write_text("".join(_line(key, verdict) for key, verdict in verdicts.items() if verdict.status not in FAULTS))


def _line(key, verdict, seconds=0.0):
    record = dict(zip(("entry", "dtype", "label"), key, strict=True)) | verdict._asdict()
    return json.dumps(record | {"seconds": round(seconds, 2)}) + "\n"


def sweep(groups, seed, symbolic, path, jobs):
    """Runs each (entry, dtype, count) of `groups`, but for the cases that have a verdict."""
    context = multiprocessing.get_context("fork")
    workers = {}

    def start(share, position):
        worker = context.Process(target=_work, args=(share, position, seed, symbolic, path), daemon=True)
        worker.start()
        workers[worker.sentinel] = worker, share, position

    for job in range(jobs):
        start(groups[job::jobs], context.Value("i", 0))
    while workers:
        worker, share, position = workers.pop(wait(workers)[0])
        worker.join()
        if worker.exitcode > 0:
            raise SystemExit(f"The runner itself failed at {share[position.value][:2]}.")
        if worker.exitcode:
            print(f"{share[position.value][:2]}: {signal.Signals(-worker.exitcode).name}", flush=True)
            start(share, position)


def _work(groups, position, seed, symbolic, path):
    gc.freeze()  # Collections would otherwise walk all of PyTorch's objects.
    known = read_verdicts(path)
    with path.open("a", buffering=1) as file:
        for number, (entry, dtype, count) in enumerate(groups[position.value :], position.value):
            position.value = number
            for case in cases_of(entry, dtype, count, seed):
                if (key := (entry, dtype, case.label)) in known:
                    continue
                file.write(_line(key, Verdict(CRASHED, "the process died or hung")))
                signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
                signal.alarm(_WALL_SECONDS)
                start = time.process_time()
                known[key] = verdict = judge(case, symbolic)
                file.write(_line(key, verdict, time.process_time() - start))
                if verdict.status in FAULTS:
                    print(*key, verdict.detail, sep=" | ", flush=True)
