"""How speed and memory hold up: over time, at scale, under a budget and beside other work.

Run `python -m benchmarks.behaviour [NAME ...]`.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import graphkiln
from benchmarks import engines, suites, workloads
from benchmarks.agreement import relative_error
from benchmarks.timing import median_seconds, resident_bytes, seconds_of

MEGABYTE = 1e6


def _step(workload: workloads.Workload, **options: Any) -> Any:
    assert workload.optimizer
    return graphkiln.train_step(workload.model, workload.optimizer(workload.model.parameters()), strict=True, **options)


def _warm(step: Callable[..., object], *inputs: torch.Tensor) -> Callable[[], object]:
    for _ in range(3):
        step(*inputs)
    return partial(step, *inputs)


def accuracy() -> None:
    """The distance from eager after 20 steps with dropout off, relative to the norm of eager's figure."""
    for name in ("mlp", "bert-mini", "bert-base"):
        figures = []
        for engine in ("graphkiln", "eager"):
            runner = engines.load(engine, name, suites.build("training", name, dropout=False))
            losses = [runner.step() for _ in range(20)]
            groups = losses, map(torch.from_numpy, runner.weights()), [x for x in runner.state() if x.ndim]
            figures.append([torch.cat([tensor.flatten() for tensor in group]) for group in groups])
        errors = (relative_error(ours.numpy(), eager.numpy()) for ours, eager in zip(*figures, strict=True))
        print("  {}: losses {:.0e}, weights {:.0e}, optimizer state {:.0e}".format(name, *errors), flush=True)


def varying_batches() -> None:
    """A small BERT, on 2,000 batches of random size and length."""
    rng = random.Random(0)
    step = _step(workloads.bert_train(2, 128, 2, batch=8, length=64))

    def batch(size: int, length: int) -> tuple[torch.Tensor, ...]:
        return *workloads.tokens(size, length, workloads.BERT_VOCABULARY), torch.randint(2, (size,))

    def run(count: int) -> None:
        for _ in range(count):
            step(*batch(rng.randint(2, 8), rng.randint(16, 96)))
        seconds, report = median_seconds(_warm(step, *batch(7, 60)), 2), graphkiln.explain(step)
        resident = resident_bytes() / MEGABYTE
        print(f"  {count} more: {seconds * 1e3:.2f} ms, {report.compilations} compilations, {resident:.0f} MB")

    for count in (20, 1000, 1000):
        run(count)


def many_steps() -> None:
    """Resident memory over 10,000 steps of `mlp`."""
    workload = suites.build("training", "mlp")
    step = _warm(_step(workload), *workload.inputs)
    before = resident_bytes()
    for _ in range(10_000):
        step()
    print(f"  grew by {(resident_bytes() - before) / MEGABYTE:.2f} MB")


def depth() -> None:
    """Cold compilation against the number of layers."""
    for layers in (1, 4, 40):
        with tempfile.TemporaryDirectory() as os.environ["GRAPHKILN_CACHE_DIR"]:
            workload = workloads.bert_train(layers, 64, 2, batch=2, length=16)
            print(f"  {layers} layers: {seconds_of(partial(_warm, _step(workload), *workload.inputs)):.1f} s")
    del os.environ["GRAPHKILN_CACHE_DIR"]


def _tenant(engine: str) -> None:
    step = _warm(engines.load(engine, "bert-mini", suites.build("training", "bert-mini")).step)
    print("ready", flush=True)
    while input() == "go":
        times = [seconds_of(step) for _ in range(12)]
        print(sum(times) / len(times), flush=True)


def sharing() -> None:
    """Mean `bert-mini` step time, alone and with a second process on the same cores."""
    for engine in ("graphkiln", "eager"):
        command = [sys.executable, "-c", f"from benchmarks.behaviour import _tenant; _tenant({engine!r})"]
        tenants: list[Any] = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(2)
        ]
        for tenant in tenants:
            tenant.stdout.readline()
        slowest = []
        for group in (tenants[:1], tenants):
            for tenant in group:
                print("go", file=tenant.stdin, flush=True)
            slowest.append(max(float(tenant.stdout.readline()) for tenant in group))
        for stopping in tenants:
            stopping.communicate("stop\n")
        print(f"  {engine}: {slowest[0] * 1e3:.0f} ms alone, {slowest[1] / slowest[0]:.2f}x as long together")


def neighbours() -> None:
    """`recurrent` steps between eager products, and the CPU time of an idle second."""
    workload, matrix = suites.build("training", "recurrent"), torch.randn(400, 400)
    parts = _warm(_step(workload), *workload.inputs), partial(torch.mm, matrix, matrix)
    apart, mixed = sum(median_seconds(part, 1) for part in parts), median_seconds(lambda: [f() for f in parts], 2)
    start = time.process_time()
    time.sleep(1)
    print(f"  {apart * 1e3:.2f} ms apart, {mixed * 1e3:.2f} ms mixed; idle: {time.process_time() - start:.3f} s of CPU")


def budgets() -> None:
    """`bert-base` under falling budgets, beside a checkpoint on each layer."""

    def run(label: str, checkpointed: bool = False, **options: Any) -> int:
        workload = suites.build("training", "bert-base")
        if checkpointed:
            workload.model.get_submodule("inner").gradient_checkpointing_enable()  # type: ignore[operator]
        step = _step(workload, **options)
        seconds, used = median_seconds(_warm(step, *workload.inputs), 0), graphkiln.explain(step).workspace_bytes
        print(f"  {label:26}{used / MEGABYTE:6.0f} MB{seconds * 1e3:7.0f} ms", flush=True)
        return used

    default = run("default")
    for share in (3 / 4, 1 / 2, 1 / 3):
        run(f"{share:.0%} of the default", memory_budget=share * default)
    run("checkpoint on each layer", checkpointed=True)


CHECKS = {
    check.__name__: check for check in (accuracy, varying_batches, many_steps, depth, sharing, neighbours, budgets)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        print(f"{name}: {CHECKS[name].__doc__}", flush=True)
        CHECKS[name]()
