"""One job on one engine, in a process of its own. It prints its result as JSON."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import engines, suites
from benchmarks.agreement import FIRST_STEPS, Tolerances, Trial, require_agreement, trial
from benchmarks.timing import median_seconds, resident_bytes, seconds_of
from graphkiln.backends.cpu.target import release_compiler_memory


def check(suite: str, name: str, engine: str, autocast: torch.dtype | None) -> None:
    """With dropout off, the first results and the change in the weights must be eager's, or as near to float64's."""

    @functools.cache
    def trial_on(which: str, exact: bool = False) -> Trial:
        workload = suites.build(suite, name, dropout=False)
        if exact:
            workload.model.double()
            workload.inputs = tuple(x.double() if x.is_floating_point() else x for x in workload.inputs)
        torch.set_default_dtype(torch.float64 if exact else torch.float32)  # for what the loss makes as it runs
        return trial(engines.load(which, name, workload, None if exact else autocast))

    # A loss is only as exact as the logits that it comes from, in eager too.
    tolerances = Tolerances(results=torch.finfo(autocast).eps) if autocast else Tolerances()
    require_agreement(trial_on(engine), trial_on("eager"), tolerances, exact=lambda: trial_on("eager", exact=True))


class FlopCounter(TorchDispatchMode):
    """PyTorch's own counter also hooks modules, which `autograd.grad` refuses."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if formula := flop_registry.get(op.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def count_flops(suite: str, name: str) -> int:
    runner = engines.load("eager", name, suites.build(suite, name))
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), (counter := FlopCounter()):  # type: ignore[no-untyped-call]
        runner.step()
    return counter.total


def measure(suite: str, name: str, engine: str, seconds: float, autocast: torch.dtype | None) -> dict[str, float]:
    """Compile time is the first three steps, less three steady ones.

    Memory is the peak resident size during steady steps, without mapped code, less the size before the first step
    and less the optimizer's state.
    """
    runner = engines.load(engine, name, suites.build(suite, name), autocast)
    release_compiler_memory()  # Or graphkiln would get credit for giving back what was freed before it ran.
    size_before = resident_bytes()
    first = sum(seconds_of(runner.step) for _ in range(FIRST_STEPS))
    Path("/proc/self/clear_refs").write_text("5")  # Restarts this process's peak resident size.
    step = median_seconds(runner.step, seconds)
    return {
        "step_seconds": step,
        "compile_seconds": first - FIRST_STEPS * step,
        "memory_bytes": resident_bytes(peak=True) - size_before - sum(array.nbytes for array in runner.state()),
    }


def main(job: str, suite: str, name: str, engine: str, seconds: str, autocast: str = "") -> None:
    dtype = getattr(torch, autocast) if autocast else None
    jobs: dict[str, Callable[[], Any]] = {
        "check": lambda: check(suite, name, engine, dtype),
        "flops": lambda: count_flops(suite, name),
        "measure": lambda: measure(suite, name, engine, float(seconds), dtype),
    }
    print(json.dumps(jobs[job]()))


if __name__ == "__main__":
    main(*sys.argv[1:])
