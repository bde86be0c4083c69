"""Checks, compiles and times one case on each engine in turn. It prints JSON lines, and waits for leave to time."""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import graphkiln
from benchmarks import suites
from benchmarks.agreement import Array, Tolerances, require_agreement, trial
from benchmarks.runner import weights_of

READY = "ready"
_WARM_STEPS, _WINDOWS, _WINDOW_SECONDS = 6, 5, 0.04
_TOLERANCES = {"float32": Tolerances(2e-3, 0.1), "bfloat16": Tolerances(3e-2, 0.5)}


class Case(NamedTuple):
    name: str
    scale: int
    precision: str


class Trainer:
    def __init__(self, case: Case, engine: str, dropout: bool = True) -> None:
        workload = suites.build("training", case.name, dropout, case.scale)
        assert workload.optimizer
        self.model, self._inputs = workload.model.cuda(), [tensor.cuda() for tensor in workload.inputs]
        self.optimizer = workload.optimizer(self.model.parameters(), fused=True)
        self._autocast = torch.autocast("cuda", torch.bfloat16) if case.precision == "bfloat16" else None
        self._engine = engine
        self.call: Callable[..., torch.Tensor] = self.model
        if engine == "graphkiln":
            self.call = graphkiln.train_step(self.model, self.optimizer, strict=True)
        elif engine != "eager":
            self.call = torch.compile(self.model, mode="reduce-overhead" if engine == "reduce-overhead" else None)

    def step(self) -> torch.Tensor:
        if self._engine == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        if self._autocast:
            with self._autocast:
                loss = self.call(*self._inputs)
        else:
            loss = self.call(*self._inputs)
        if self._engine != "graphkiln":
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss

    def weights(self) -> list[Array]:
        return weights_of(self.model)


def check(case: Case) -> None:
    """With dropout off, the first losses and the change in the weights must be eager's."""
    ours, eagers = (trial(Trainer(case, engine, dropout=False)) for engine in ("graphkiln", "eager"))
    require_agreement(ours, eagers, _TOLERANCES[case.precision])


def _idle_in_graph_pools() -> int:
    """CUDA graphs hold this, though no tensor does."""
    pooled = (segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def _seconds_a_step(trainer: Trainer, steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def measure(case: Case, engine: str) -> dict[str, Any]:
    """Memory is the peak during steady steps, less what was held before the first and less the optimizer's state."""
    trainer = Trainer(case, engine)
    before = torch.cuda.memory_allocated() + _idle_in_graph_pools()
    _seconds_a_step(trainer, _WARM_STEPS)
    gc.collect()
    idle, resting = _idle_in_graph_pools(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    _seconds_a_step(trainer, 1)
    peak = max(torch.cuda.max_memory_allocated(), resting + idle)
    state = sum(x.nbytes for entries in trainer.optimizer.state.values() for x in entries.values() if x.is_cuda)
    print(READY, flush=True)
    input()
    steps = max(int(_WINDOW_SECONDS / _seconds_a_step(trainer, 2)), 2)
    seconds = statistics.median(_seconds_a_step(trainer, steps) for _ in range(_WINDOWS))
    return {"engine": engine, "seconds": seconds, "bytes": peak - before - state}


def forget() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def main(name: str, scale: str, precision: str, *engines: str) -> None:
    case = Case(name, int(scale), precision)
    if "graphkiln" in engines:
        check(case)
    for engine in engines:
        forget()
        print(json.dumps(measure(case, engine)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
