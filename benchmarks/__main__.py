"""Checks and times each workload on each engine, in processes of their own with empty cache folders."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME
from llvmlite.binding import get_host_cpu_name

from benchmarks import table
from benchmarks.engines import CLIPPED, ENGINES, supports
from benchmarks.suites import SUITES
from graphkiln.diagnostics.roofline import peak_flops

CACHE_VARIABLES = ("TMPDIR", "XDG_CACHE_HOME", "GRAPHKILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class JobFailed(Exception):
    pass


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="training")
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help="default: the whole suite")
    parser.add_argument("--engines", nargs="+", choices=(*ENGINES, CLIPPED), default=ENGINES)
    parser.add_argument("--autocast", choices=["bfloat16"], default="", help="for the forward pass; leaves out JAX")
    parser.add_argument("--seconds", type=float, default=4, help="how long to time steady steps")
    parser.add_argument("--skip-check", action="store_true", help="do not compare results with eager's")
    parser.add_argument("--skip-warm", action="store_true", help="do not compile again with a warm cache")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    options = parser.parse_args()
    known = SUITES[options.suite]
    options.workloads = options.workloads or list(known)
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload named {', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    return options


def run_job(job: str, suite: str, name: str, engine: str, folder: Path, seconds: float = 0, autocast: str = "") -> Any:
    """Every cache and temporary file of the job goes under `folder`."""
    folders = {variable: folder / variable.lower() for variable in CACHE_VARIABLES}
    for path in folders.values():
        path.mkdir(parents=True, exist_ok=True)
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", job, suite, name, engine, str(seconds), autocast],
        env={"HF_HOME": HF_HOME} | os.environ | {variable: str(path) for variable, path in folders.items()},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        raise JobFailed(f"{name} on {engine}: {job} ended with {finished.returncode}\n{finished.stderr[-2000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def run_engine(options: argparse.Namespace, name: str, engine: str, seconds_at_peak: float) -> table.Row:
    with tempfile.TemporaryDirectory() as scratch:
        if not engine.startswith(("eager", "inductor")) and not options.skip_check:
            run_job("check", options.suite, name, engine, Path(scratch, "check"), autocast=options.autocast)
        job = "measure", options.suite, name, engine, Path(scratch, "measure")
        cold = run_job(*job, seconds=options.seconds, autocast=options.autocast)
        warm = (
            None
            if options.skip_warm or engine.startswith(("eager", "jax"))
            else run_job(*job, autocast=options.autocast)
        )
    return table.Row(
        workload=name,
        engine=engine,
        step_seconds=cold["step_seconds"],
        share_of_peak=seconds_at_peak / cold["step_seconds"],
        cold_seconds=cold["compile_seconds"],
        warm_seconds=warm["compile_seconds"] if warm else None,
        memory_bytes=cold["memory_bytes"],
    )


def main() -> int:
    options = parse_options()
    threads = torch.get_num_threads()
    peak = peak_flops()
    machine = f"{get_host_cpu_name()}, {threads} threads, {peak / 1e9:.0f} GFLOP/s, torch {torch.__version__}"
    precision = f" under {options.autocast} autocast" if options.autocast else ""
    print(f"{options.suite}{precision} on {machine}\n{table.HEADER}", flush=True)
    rows: list[table.Row] = []
    failures: list[str] = []
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            flops = run_job("flops", options.suite, name, "eager", Path(scratch))
        for engine in (
            engine for engine in options.engines if supports(engine, options.suite, name, bool(options.autocast))
        ):
            try:
                rows.append(run_engine(options, name, engine, flops / peak))
            except JobFailed as failure:
                failures.append(str(failure))
                print(failure, file=sys.stderr)
        print(*(table.line(row, rows) for row in rows if row.workload == name), sep="\n", flush=True)
    print(*table.summary(rows), sep="\n")
    if options.json:
        figures = {"machine": machine, "rows": list(map(dataclasses.asdict, rows)), "failures": failures}
        options.json.write_text(json.dumps({"suite": options.suite, "autocast": options.autocast, **figures}, indent=1))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
