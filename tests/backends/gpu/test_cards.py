"""Steps are planned and compiled for each supported card, but not run."""

import functools
import json
import os
import re
import subprocess
import tempfile
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton
from gpu_programs import TRITON

import graphkiln
from benchmarks import suites
from benchmarks.gpu import models
from benchmarks.workloads import SGD, TRAINING, Adapter, Workload
from graphkiln.backends.gpu import target
from graphkiln.backends.gpu.codegen.assembler import compiled, fits, stack_bytes, triton_kernel
from graphkiln.backends.gpu.codegen.kernel import Schedule
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor.contexts import ExecutionContext
from graphkiln.backends.gpu.executor.races import check_races
from graphkiln.backends.gpu.executor.runs import Run
from graphkiln.backends.gpu.target import GpuTarget
from graphkiln.compiler.driver import compile_program
from graphkiln.ir import DType, Graph, Tensor, ops

pytestmark = pytest.mark.cpu_only
SWEEP = bool(os.environ.get("GRAPHKILN_SWEEP"))
# An A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
CARDS = {
    f"sm_{capability}": Gpu(capability, multiprocessors, kilobytes * 1024)
    for capability, multiprocessors, kilobytes in (
        (80, 108, 163), (86, 82, 99), (89, 128, 99), (90, 132, 227), (100, 148, 227), (120, 170, 99)
    )
}  # fmt: skip


class Attention(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.heads = torch.nn.Parameter(torch.zeros(3, 2, 4, 512, features))

    def forward(self):
        return F.scaled_dot_product_attention(*self.heads, is_causal=True).square().sum()


BUILDERS = {name: functools.partial(suites.build, "training", name) for name in TRAINING}
BUILDERS |= {"gpt2": lambda: models.gpt2(1), "vit-b": lambda: models.vit(1), "llama-1b": lambda: models.llama(1)}
BUILDERS |= {"resnet50": models.LARGE["resnet50"].build}
BUILDERS |= {f"heads of {n}": lambda n=n: Workload(Adapter(Attention(n), lambda m: m()), (), SGD) for n in (80, 128)}
STEPS = [("bert-mini", True), ("resnet18", False), ("wide-deep", False)]
if SWEEP:
    STEPS = [(name, is_half) for name in TRAINING for is_half in (False, True)]
    STEPS += [(name, True) for name in ("vit-b", "gpt2", "llama-1b", "resnet50")]


@functools.cache
def traced(name, is_half):
    """The step's graph, and its runs of kernels on an H100."""
    runs, workload = [], BUILDERS[name]()
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu", torch.bfloat16, enabled=is_half):
        patch.setattr(target, "describe_gpu", lambda index: Gpu())
        patch.setattr(ExecutionContext, "arena_address", lambda self, nbytes: 0)
        patch.setattr(Run, "__call__", lambda self, *_: runs.append((self.works, self.tasks)))
        step = graphkiln.train_step(
            workload.model, workload.optimizer(workload.model.parameters()), strict=True, **TRITON
        )
        step(*workload.inputs)
    return step._whole.latest.bound.program.origin.graph(), runs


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


@pytest.fixture
def assembled(monkeypatch):
    """All that the compiler does for a card, short of loading the code."""

    def assemble(graph, gpu):
        monkeypatch.setattr(GpuTarget, "load", lambda self, plan, objects: Loaded(plan, objects))
        return compile_program(graph, GpuTarget(gpu, 0)).launches

    return assemble


class Loaded:
    def __init__(self, plan, objects):
        self.plan, self.launches = plan, [json.loads(text) for text in objects.values()]


@pytest.mark.parametrize(("name", "is_half"), STEPS)
def test_streams_do_not_race(name, is_half):
    ((works, tasks),) = traced(name, is_half)[1]
    check_races(works, tasks)
    assert len({task.stream for task in tasks}) > 1


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(("name", "is_half"), STEPS)
def test_the_benchmarks_kernels_fit_as_first_scheduled(name, is_half, card):
    """Outside the sweep, a sample of them. None may spill registers on an H100."""
    gpu = CARDS[card]
    program = compile_program(traced(name, is_half)[0], GpuTarget(gpu, None))
    launches = [launch for launch in program.launches.values() if "text" in launch]
    launches.sort(key=lambda launch: ("lib.dot" not in launch["text"], zlib.crc32((card + launch["text"]).encode())))
    for launch in launches if SWEEP else launches[:1] + launches[-1 - 4 * (card == "sm_90") :]:
        assert fits(compiled(launch, gpu), gpu), launch["text"]
        assert card != "sm_90" or not spilled_bytes(launch), launch["text"]


@pytest.mark.parametrize("card", CARDS if SWEEP else ["sm_86", "sm_100"])
@pytest.mark.parametrize("features", [80, 128] if SWEEP else [80])
def test_float32_attention_with_wide_heads_fits(features, card, assembled):
    launches = assembled(traced(f"heads of {features}", False)[0], gpu := CARDS[card])
    assert sum("lib.dot" in launch["text"] for launch in launches) == 3
    assert all(launch["shared"] <= gpu.shared_bytes and launch["tensor_memory"] <= 512 for launch in launches)


def product_graph():
    left, right = (ops.parameter(name, Tensor(DType.F32, (256, 256))) for name in "ab")
    return Graph([left, right], [ops.contract("mk,kn->mn", left, right)])


def test_a_kernel_that_does_not_fit_takes_its_next_schedule(assembled, monkeypatch):
    monkeypatch.setattr(target, "schedules_for", lambda *_: [Schedule(64, 64, 8, 1, 128), Schedule(16, 16, 2, 1, 16)])
    (launch,) = assembled(product_graph(), Gpu(86, 82, 8 << 10))
    assert launch["warps"] == 2 and launch["shared"] <= 8 << 10


def test_attention_becomes_plain_products_on_a_card_with_too_little_shared_memory():
    program = compile_program(traced("heads of 80", False)[0], GpuTarget(Gpu(86, 82, 48 << 10), None))
    assert not any("attend" in code.ops for code in program.plan.codes)
