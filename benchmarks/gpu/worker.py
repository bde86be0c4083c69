"""Runs one job: takes the first steps for the check, waits for leave to time, and prints its figures as JSON."""

import gc
import json
import statistics
import sys
import time
from collections import Counter
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import graphkiln
from benchmarks import suites
from benchmarks.agreement import FIRST_STEPS, trial
from benchmarks.gpu import engines
from benchmarks.gpu.jobs import READY, Job, Result
from benchmarks.gpu.models import LARGE
from benchmarks.runner import Runner
from benchmarks.workloads import TRAINING, Workload

_WARM_STEPS, _WINDOWS, _WINDOW_SECONDS = 3, 5, 0.05


def build(name: str) -> Workload:
    """The same weights and inputs at every call."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LARGE[name].build() if name in LARGE else TRAINING[name]()


def _idle_in_graph_pools() -> int:
    """CUDA graphs hold this, though no tensor does."""
    pooled = (segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def _seconds_a_step(runner: Runner, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        loss = runner.step()
    float(loss)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def _peak_bytes(runner: Runner) -> int:
    """In steady steps, less the optimizer's state."""
    gc.collect()
    resting = torch.cuda.memory_allocated() + _idle_in_graph_pools()
    torch.cuda.reset_peak_memory_stats()
    _seconds_a_step(runner, 1)
    state = sum(tensor.nbytes for tensor in runner.state() if tensor.is_cuda)
    return int(max(torch.cuda.max_memory_allocated(), resting) - state)


def _flops(job: Job, workload: Workload) -> int:
    with FlopCounterMode(display=False) as counter, torch.autocast("cuda", torch.bfloat16, job.precision == "bfloat16"):
        workload.model(*workload.inputs).backward()
    return int(counter.get_total_flops())


def _kernels(job: Job, runner: Runner, call: object) -> list[tuple[Any, ...]]:
    """The name, calls and seconds of each kernel in one step. graphkiln's also have their operations and bytes."""
    if job.engine in (engines.OURS, engines.TUNED):
        with graphkiln.profile():
            _seconds_a_step(runner, 3)
        rows = graphkiln.explain(call).profile
        return [(f"{x.kernel.name} {x.kernel.title}", x.calls, x.seconds, x.flops, x.bytes_moved) for x in rows]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds_a_step(runner, 1)
    events = Counter({(event.key, event.count): event.device_time_total for event in profile.key_averages()})
    return [(*key, microseconds / 1e6) for key, microseconds in events.most_common()]


def measure(job: Job, lists_kernels: bool) -> Result:
    def loaded(workload: Workload) -> tuple[Runner, object]:
        plain_calls = FIRST_STEPS if job.engine == engines.REFERENCE else 1
        return engines.load(job.engine, job.workload, workload, job.precision == "bfloat16", plain_calls)

    workload = build(job.workload)
    has_dropout, before, start = suites.drop_dropout(workload.model), torch.cuda.memory_allocated(), time.monotonic()
    runner, call = loaded(workload)
    result: Result = {name: values.tolist() for name, values in trial(runner)._asdict().items()}
    result["first_steps_seconds"] = time.monotonic() - start
    if has_dropout:
        del workload, runner, call
        _forget()
        workload = build(job.workload)
        before, (runner, call) = torch.cuda.memory_allocated() + _idle_in_graph_pools(), loaded(workload)
    _seconds_a_step(runner, _WARM_STEPS + FIRST_STEPS * has_dropout)
    result["bytes"] = _peak_bytes(runner) - before if job.engine != "jax" else None
    print(READY, flush=True)
    input()
    steps = max(int(_WINDOW_SECONDS / _seconds_a_step(runner, 2)), 3)
    result["seconds"] = statistics.median(_seconds_a_step(runner, steps) for _ in range(_WINDOWS))
    if lists_kernels and job.engine != "jax":
        result["kernels"] = _kernels(job, runner, call)
    print(flush=True)
    if job.engine == engines.REFERENCE:
        del runner
        _forget()
        result["flops"] = _flops(job, workload)
    return result


def _forget() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    print(json.dumps(measure(Job(*sys.argv[1:4]), lists_kernels="--kernels" in sys.argv)), flush=True)
