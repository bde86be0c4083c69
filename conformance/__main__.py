"""`python -m conformance`: exits with 1 if any result is wrong."""

import argparse
import fnmatch
import logging
import os
import random
import sys
from collections import Counter
from pathlib import Path

import torch

from conformance.cases import DTYPES, ENTRIES, ERRORS, supports
from conformance.running import FAULTS
from conformance.sweep import forget_faults, read_verdicts, sweep
from conformance.table import page


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=sys.modules["conformance"].__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="ops or modules, such as 'fft.*'")
    parser.add_argument("--dtypes", nargs="+", default=[*DTYPES, ERRORS], choices=[*DTYPES, ERRORS])
    parser.add_argument("--samples", type=int, default=4, help="for float32; other dtypes get a quarter as many")
    parser.add_argument("--all", action="store_true", help="every sample in every way, which takes many hours")
    parser.add_argument("--symbolic", action="store_true", help="compile with dynamic=True")
    parser.add_argument("--one-in", type=int, default=1, help="run only this seeded share of the entries")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--results", type=Path, default=Path("build/conformance/results.jsonl"))
    parser.add_argument("--resume", action="store_true", help="run only what has no verdict yet, or a bad one")
    parser.add_argument("--table", type=Path, help="write the coverage page here")
    options = parser.parse_args()
    names = [name for name in ENTRIES if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]
    if not names:
        parser.error(f"no op or module matches {options.only}")

    def count(dtype):
        if options.all or dtype == ERRORS:
            return None
        return options.samples if dtype == "float32" else max(options.samples // 4, 1)

    options.results.parent.mkdir(parents=True, exist_ok=True)
    if options.resume and options.results.exists():
        forget_faults(options.results)
    else:
        options.results.write_text("")
    os.environ["GRAPHKILN_VERIFY"] = "1"
    os.environ.setdefault("GRAPHKILN_CACHE_DIR", str(options.results.parent / "cache"))
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # Fake tensors log each error that they raise.
    groups = [(name, dtype, count(dtype)) for dtype in options.dtypes for name in names if supports(name, dtype)]
    groups = [group for group in groups if random.Random(f"{group[:2]} {options.seed}").randrange(options.one_in) == 0]
    sweep(groups, options.seed, options.symbolic, options.results, options.jobs)
    verdicts = read_verdicts(options.results)
    print(*(f"{n} {status}" for status, n in Counter(x.status for x in verdicts.values()).most_common()), sep=", ")
    if options.table:
        options.table.write_text(page(verdicts, options.samples, options.seed))
    return any(verdict.status in FAULTS for verdict in verdicts.values())


sys.exit(main())
