"""Checks random programs in a child process, and prints a shrunk script for each that fails."""

import argparse
import collections
import logging
import os
import tempfile
import time
import warnings
from pathlib import Path

from fuzzing.child import Child

_PROGRAMS_PER_CHILD = 2500


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzing", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--failures", type=Path, default=Path("build/fuzz"), help="the folder for scripts")
    parser.add_argument("--verbose", action="store_true", help="print each program's outcome and time")
    options = parser.parse_args()
    child, counts, failures = Child(), collections.Counter(), 0
    warnings.simplefilter("ignore")
    logging.disable()  # PyTorch logs each op that it cannot trace.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(GRAPHKILN_CACHE_DIR=cache, GRAPHKILN_VERIFY="1")
        seeds = options.seeds or range(options.start, options.start + options.count)
        for number, seed in enumerate(seeds, 1):
            child.threads, start = 2 if seed % 8 == 7 else 1, time.perf_counter()
            program = child.generate(seed)
            route, verdict = program.route, child.check(program)
            counts.update([f"{route}: {outcome}" for outcome in (verdict.outcome, *verdict.notes)])
            if options.verbose:
                print(f"{seed} {time.perf_counter() - start:.2f} s, {route}", *verdict, sep=", ", flush=True)
            if verdict.is_failure:
                failures += 1
                print(script := f"# Seed {seed}\n{child.shrunk_script(program, verdict)}", flush=True)
                options.failures.mkdir(parents=True, exist_ok=True)
                (options.failures / f"seed_{seed}.py").write_text(script)
            if number % _PROGRAMS_PER_CHILD == 0 or number == len(seeds):
                child.end()
                print(f"{number} programs, {failures} failures:", dict(sorted(counts.items())), flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
