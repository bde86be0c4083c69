"""Times training steps on a GPU. Results accumulate in a file, and a run does only the jobs that the file lacks."""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.agreement import Tolerances, relative_error
from benchmarks.gpu.engines import OURS, PEERS, REFERENCE, TUNED, supports
from benchmarks.gpu.jobs import Job, Pool, Result
from benchmarks.gpu.models import LARGE
from benchmarks.workloads import TRAINING
from graphkiln.backends.gpu.executor.peak_rates import peak_rates

ENGINES = (OURS, TUNED, *PEERS)
PRECISIONS = {"float32": Tolerances(2e-3, 0.1), "bfloat16": Tolerances(3e-2, 0.5)}
_SPARE_GIGABYTES = 6


def disagreement(result: Result, reference: Result | None, precision: str) -> str | None:
    """With dropout off, the first losses and the change in the weights must be eager's."""
    if "error" in result:
        return "failed"
    if not reference or "error" in reference:
        return "unchecked"
    for part, limit in PRECISIONS[precision]._asdict().items():
        if not (error := relative_error(np.array(result[part]), np.array(reference[part]))) <= limit:
            return f"{part} off {error:.2g}"
    return None


def _cell(result: Result) -> str:
    return f"{result['seconds'] * 1e3:.3f}" + (f" ({result['bytes'] / 1e6:.0f})" if result["bytes"] else "")


def print_table(found: dict[Job, Result], workloads: list[str], precision: str, peak: float) -> None:
    """Speed is over the fastest peer, and memory over the leanest. Only results that pass the check count."""
    ratios = []
    print(f"\n{precision:14}", *(f"{engine:>17}" for engine in ENGINES), "  speed  memory  of peak")
    for workload in workloads:
        results = {x: result for x in ENGINES if (result := found.get(Job(workload, precision, x)))}
        faults = {x: disagreement(result, results.get(REFERENCE), precision) for x, result in results.items()}
        cells = [f"{faults[x] or _cell(results[x]) if x in results else '':>17}" for x in ENGINES]
        peers = [results[x] for x in PEERS if x in results and not faults[x]]
        if peers and OURS in results and not faults[OURS]:
            ours = results[OURS]
            seconds, nbytes = (min(peer[x] for peer in peers if peer[x]) for x in ("seconds", "bytes"))
            ratios.append((seconds / ours["seconds"], ours["bytes"] / nbytes))
            share = results[REFERENCE]["flops"] / ours["seconds"] / peak
            cells.append("{:6.2f}x{:8.2f}".format(*ratios[-1]) + (f"{share:9.0%}" if precision == "bfloat16" else ""))
        print(f"{workload:14}", *cells)
    if ratios:
        speed, memory = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"geometric mean of {len(ratios)}: speed {speed:.2f}x, memory {memory:.2f}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*LARGE, *TRAINING], default=[*LARGE, *TRAINING])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--json", type=Path, default=Path("build/gpu-results.json"), metavar="FILE")
    parser.add_argument("--again", nargs="+", choices=ENGINES, default=(), help="forget these engines' results")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernels", action="store_true", help="also save the time of each kernel")
    return parser.parse_args()


def _card() -> dict[str, Any]:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    return {"name": torch.cuda.get_device_name(), "torch": torch.__version__, "peak": peak_rates(0)[0]}


def main() -> int:
    options = _arguments()
    saved = json.loads(options.json.read_text()) if options.json.exists() else {"card": _card(), "jobs": []}
    card, found = saved["card"], {Job(*job): result for job, result in saved["jobs"]}
    wanted = [
        Job(workload, precision, engine)
        for engine, workload, precision in itertools.product(options.engines, options.workloads, options.precisions)
        if supports(engine, workload, precision) and (workload not in LARGE or precision == "bfloat16")
    ]
    jobs = [job for job in wanted if job not in found or "error" in found[job] or job.engine in options.again]

    def finish(job: Job, result: Result) -> None:
        found[job] = result
        print(*job, result.get("error") or _cell(result), file=sys.stderr, flush=True)
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"card": card, "jobs": list(found.items())}))

    if jobs and options.seconds:
        if (name := _card()["name"]) != card["name"]:
            sys.exit(f"{options.json} holds results from an {card['name']}, and this is an {name}.")
        gigabytes = torch.cuda.mem_get_info()[0] / 1e9 - _SPARE_GIGABYTES
        pool = Pool(options.processes, gigabytes, ["--kernels"] * options.kernels)
        pool.run(sorted(jobs, key=lambda job: -job.gigabytes), options.seconds, finish)
    print(f"\n{card['name']}, torch {card['torch']}, {card['peak'] / 1e12:.0f} TFLOP/s in bfloat16: ms a step (MB)")
    for group, precision in itertools.product((LARGE, TRAINING), PRECISIONS):
        if workloads := [name for name in group if any(job[:2] == (name, precision) for job in found)]:
            print_table(found, workloads, precision, card["peak"])
    references = {job: found.get(job._replace(engine=REFERENCE)) for job in wanted}
    return any(job not in found or disagreement(found[job], references[job], job.precision) for job in wanted)


if __name__ == "__main__":
    sys.exit(main())
