"""What each rank does. Every job runs in processes of its own, of one thread each."""

import importlib
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import graphkiln
from benchmarks import suites
from benchmarks.agreement import FIRST_STEPS, require_agreement, trial
from benchmarks.distributed.costs import Link, Model
from benchmarks.engines import eager_step
from benchmarks.runner import weights_of
from benchmarks.timing import resident_bytes, seconds_of
from graphkiln.backends.cpu.target import release_compiler_memory
from graphkiln.runtime.collectives.rounds import Traffic

OURS, SHARDED, ALONE = "graphkiln", "graphkiln-sharded", "graphkiln-alone"  # The last exchanges nothing.
PEERS = "ddp-eager", "ddp-inductor"
WRAPPED = *PEERS, "ddp-graphkiln"
_PROBE_BYTES = 8 << 20


class RankRunner(NamedTuple):
    step: Any
    weights: Callable[[], list[np.ndarray[Any, Any]]]
    optimizer: torch.optim.Optimizer


def _rank(rank: int, ranks: int, folder: str, job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if os.sched_getscheduler(0) == os.SCHED_BATCH:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    result = job(*arguments)
    if not rank:
        torch.save(result, f"{folder}/result")
    dist.destroy_process_group()


def launch(ranks: int, job: Callable[..., Any], *arguments: Any) -> Any:
    """Gives rank 0's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, folder, job, arguments), ranks)
        return torch.load(f"{folder}/result", weights_only=False)


def _build(name: str, dropout: bool = True) -> Any:
    """Each rank has a batch of the workload's usual size."""
    workload = suites.build("training", name, dropout, scale=dist.get_world_size())
    workload.inputs = tuple(tensor.chunk(dist.get_world_size())[dist.get_rank()].clone() for tensor in workload.inputs)
    return workload


def _load(engine: str, workload: Any) -> RankRunner:
    model, optimizer = workload.model, workload.optimizer(workload.model.parameters(), fused=True)
    if engine in WRAPPED:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        forward = wrapped if engine == "ddp-eager" else torch.compile(wrapped, backend=engine.removeprefix("ddp-"))
        step = partial(eager_step, partial(forward, *workload.inputs), optimizer)
    else:
        options = {"process_group": None if engine == ALONE else dist.group.WORLD, "shard_optimizer": engine == SHARDED}
        step = partial(graphkiln.train_step(model, optimizer, strict=True, **options), *workload.inputs)
    return RankRunner(step, partial(weights_of, model), optimizer)


def check(name: str, engines: Sequence[str]) -> None:
    """With dropout off, the first losses and the change in the weights must be those of eager's DDP."""
    expected = trial(_load(PEERS[0], _build(name, dropout=False)))
    for engine in engines:
        require_agreement(trial(_load(engine, _build(name, dropout=False))), expected)


def _slowest_ranks(run: Callable[[], object], count: int) -> list[float]:
    """The time of each of some calls, which all ranks start together."""
    times = torch.zeros(count)
    for number in range(count):
        dist.barrier()
        times[number] = seconds_of(run)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def _link() -> Link:
    """From an all-reduce of one number, a large one, and a copy."""
    ranks, small, large = dist.get_world_size(), torch.zeros(1), torch.zeros(_PROBE_BYTES // 4)
    memory = torch.zeros(2, 4 * _PROBE_BYTES)
    probes = partial(dist.all_reduce, small), partial(dist.all_reduce, large), partial(memory[0].copy_, memory[1])
    short, long, copy = (statistics.median(_slowest_ranks(probe, 15)) for probe in probes)
    return Link(short / (2 * ranks - 2), (2 - 2 / ranks) * _PROBE_BYTES / (long - short), memory.nbytes / copy)


class Timing(NamedTuple):
    """The median time of a step, with its traffic or the cost model's inputs where the engine has them."""

    seconds: float
    traffic: Traffic | None
    costs: tuple[Model, Link] | None


def time(name: str, engine: str, steps: int) -> Timing:
    runner, traffic = _load(engine, _build(name)), []

    def step() -> None:
        runner.step()
        if engine in (OURS, SHARDED):
            traffic.append(runner.step.func.traffic)

    _slowest_ranks(runner.step, FIRST_STEPS)
    return Timing(
        statistics.median(_slowest_ranks(step, steps)),
        Traffic(*np.median(traffic, axis=0).tolist()) if traffic else None,
        (Model.of(_build(name)), _link()) if engine == ALONE else None,
    )


def memory(name: str, engine: str) -> dict[str, int]:
    """The peak resident size in steady steps, less the size with only the model and the engine's imports."""
    workload = _build(name)
    importlib.import_module(
        "torch._inductor.compile_fx" if engine == "ddp-inductor" else graphkiln.train_step.__module__
    )
    release_compiler_memory()
    size_before = resident_bytes()
    runner = _load(engine, workload)
    _slowest_ranks(runner.step, FIRST_STEPS)
    Path("/proc/self/clear_refs").write_text("5")
    _slowest_ranks(runner.step, FIRST_STEPS)
    peak = resident_bytes(peak=True) - size_before
    state = sum(tensor.nbytes for entries in runner.optimizer.state.values() for tensor in entries.values())
    arena = 0 if engine in WRAPPED else graphkiln.explain(runner.step.func).workspace_bytes
    return {"resident": peak, "state": state, "workspace": arena}
