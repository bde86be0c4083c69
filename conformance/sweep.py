"""Runs cases in worker processes, and keeps their verdicts in a file of JSON lines.

A case is written down as crashed before it starts. So a worker that dies names its case, and the next goes on after it.
"""

import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import torch

from conformance.verdicts import CRASHED, FAULTS, Verdict, verdict_of

_CPU_SECONDS, _WALL_SECONDS = 240, 900  # for one case


def add_options(parser, name):
    parser.add_argument("--one-in", type=int, default=1, help="run only this seeded share of the entries")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--results", type=Path, default=Path(f"build/{name}/results.jsonl"))
    parser.add_argument("--resume", action="store_true", help="run only what has no verdict yet, or a bad one")
    parser.add_argument("--table", type=Path, help="write the manual's page here")


def _read_verdicts(path):
    """By entry, variant and label. The last line for a case counts."""
    records = map(json.loads, path.read_text().splitlines())
    return {(x["entry"], x["variant"], x["label"]): Verdict(x["status"], x["detail"]) for x in records}


def _forget_faults(path):
    verdicts = _read_verdicts(path)
    path.write_text("".join(_line(key, verdict) for key, verdict in verdicts.items() if verdict.status not in FAULTS))


def _line(key, verdict, seconds=0.0):
    record = dict(zip(("entry", "variant", "label"), key, strict=True)) | verdict._asdict()
    return json.dumps(record | {"seconds": round(seconds, 2)}) + "\n"


def sweep(groups, cases_of, judge, options):
    """Gives the verdicts. Each group is an entry and a variant, such as a dtype, whose cases `cases_of` lists."""
    path = options.results
    path.parent.mkdir(parents=True, exist_ok=True)
    if options.resume and path.exists():
        _forget_faults(path)
    else:
        path.write_text("")
    os.environ["GRAPHKILN_VERIFY"] = "1"
    os.environ.setdefault("GRAPHKILN_CACHE_DIR", str(path.parent / "cache"))
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # Fake tensors log each error that they raise.
    groups = [group for group in groups if random.Random(f"{group} {options.seed}").randrange(options.one_in) == 0]
    _run_workers(groups, cases_of, judge, path, options.jobs)
    verdicts = _read_verdicts(path)
    print(*(f"{n} {status}" for status, n in Counter(x.status for x in verdicts.values()).most_common()), sep=", ")
    return verdicts


def _run_workers(groups, cases_of, judge, path, jobs):
    context = multiprocessing.get_context("fork")
    workers = {}

    def start(share, position):
        worker = context.Process(target=_work, args=(share, position, cases_of, judge, path), daemon=True)
        worker.start()
        workers[worker.sentinel] = worker, share, position

    for job in range(jobs):
        start(groups[job::jobs], context.Value("i", 0))
    while workers:
        worker, share, position = workers.pop(wait(workers)[0])
        worker.join()
        if worker.exitcode > 0:
            raise SystemExit(f"The runner itself failed at {share[position.value]}.")
        if worker.exitcode:
            print(f"{share[position.value]}: {signal.Signals(-worker.exitcode).name}", flush=True)
            start(share, position)


def _work(groups, position, cases_of, judge, path):
    gc.freeze()  # Collections would otherwise walk all of PyTorch's objects.
    known = _read_verdicts(path)
    with path.open("a", buffering=1) as file:
        for number, group in enumerate(groups[position.value :], position.value):
            position.value = number
            for case in cases_of(*group):
                if (key := (*group, case.label)) in known:
                    continue
                file.write(_line(key, Verdict(CRASHED, "the process died or hung")))
                signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
                signal.alarm(_WALL_SECONDS)
                start = time.process_time()
                known[key] = verdict = verdict_of(judge, case)
                file.write(_line(key, verdict, time.process_time() - start))
                if verdict.status in FAULTS:
                    print(*key, verdict.detail, sep=" | ", flush=True)
