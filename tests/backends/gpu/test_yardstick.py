"""The benchmark's steps are planned for an H100 and compiled, but not run."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton

import graphkiln
from benchmarks import suites
from benchmarks.workloads import TRAINING
from graphkiln.backends.gpu import target as gpu
from graphkiln.backends.gpu.codegen.assembler import stack_bytes, triton_kernel
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor.contexts import ExecutionContext
from graphkiln.backends.gpu.executor.races import check_races
from graphkiln.backends.gpu.executor.runs import Run
from graphkiln.compiler.driver import collector_paused

pytestmark = pytest.mark.cpu_only
VARIANTS = [(1, False), (1, True), (16, False), (16, True)] if os.environ.get("GRAPHKILN_SWEEP") else [(1, False)]


def spilled_bytes(launch):
    kernel, tools = triton_kernel(launch, Gpu()), triton.knobs.nvidia
    if not stack_bytes(kernel):
        return 0
    with tempfile.TemporaryDirectory() as folder:
        # Sines and cosines keep an array on the stack, and only the assembler tells that from a spill.
        Path(folder, "k.ptx").write_text(kernel.asm["ptx"])
        command = [tools.ptxas.path, "-v", "--fmad=false", "--gpu-name=sm_90a", "k.ptx"]
        log = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def planned(name, scale, half, monkeypatch):
    """The step's program, and its one run of kernels."""
    runs, workload = [], suites.build("training", name, scale=scale)
    monkeypatch.setattr(gpu, "describe_gpu", lambda index: Gpu())
    monkeypatch.setattr(ExecutionContext, "arena_address", lambda self, nbytes: 0)
    monkeypatch.setattr(Run, "__call__", lambda self, *_: runs.append(self))
    optimizer = workload.optimizer(workload.model.parameters())
    step = graphkiln.train_step(workload.model, optimizer, strict=True, options={"target": "triton"})
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        step(*workload.inputs)
    (run,) = runs
    return step._whole.latest.bound, run


@pytest.mark.parametrize(("scale", "half"), VARIANTS)
@pytest.mark.parametrize("name", TRAINING)
def test_kernels_compile_for_sm_90_without_spills_and_streams_do_not_race(name, scale, half, monkeypatch):
    bound, run = planned(name, scale, half, monkeypatch)
    check_races(run.works, run.tasks)
    assert len({task.stream for task in run.tasks}) > 1
    launches = [each for each in bound.program.launches.values() if "text" in each]
    # In Python 3.11, a collection during `ast.parse` lets another thread break the parser.
    with collector_paused(), ThreadPoolExecutor(2) as pool:
        spills = pool.map(spilled_bytes, launches)
        assert [launch["entry"] for launch, nbytes in zip(launches, spills, strict=True) if nbytes] == []
