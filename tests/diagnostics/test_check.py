"""Each fault is planted in one part of the compiler, which `check` must name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close
from ways import Compiled, inputs, line

import graphkiln
from graphkiln.backends.cpu import target as cpu
from graphkiln.backends.gpu import target as gpu
from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.compiler import driver
from graphkiln.frontends.torch.lowerings import LOWERINGS
from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.ir import ops
from graphkiln.ir.ops.maps import TANH


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Faulty code must not reach other tests."""
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_in_memory", {})


def with_wrong_tanh(graph):
    return graph.rewritten(lambda node, given: TANH(*given) * 1.001 if node.op is TANH else None)


def test_right_code_passes_and_the_state_is_as_before(way):
    compiled = Compiled(way)
    before, generator = copy.deepcopy(compiled.model.state_dict()), torch.get_rng_state()
    verdict = graphkiln.check(compiled.target, *inputs(), **{"eager": compiled.model} if "session" in way else {})
    assert verdict and verdict.reference == "eager" and "rounding" in str(verdict)
    assert 0 < max(each.eager_error for each in verdict.differences) < 1e-5
    name = {"step": "layers.0.fc.weight/momentum_buffer", "compile": "layers.0.fc.weight/grad", "session": "output 0"}
    assert name[compiled.way] in {each.name for each in verdict.differences}
    assert_close(compiled.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state()) and all(x.grad is None for x in compiled.model.parameters())
    assert compiled.way != "step" or not compiled.optimizer.state


@pytest.mark.parametrize("way", ["step", "session", "compile-triton"], indirect=True)
def test_a_faulty_pass_is_named(way, own_cache, monkeypatch):
    def merge_sums(graph):
        return with_wrong_tanh(graph)

    for target in (cpu, gpu):
        monkeypatch.setattr(target, "merge_sums", merge_sums)
    verdict = graphkiln.check(Compiled(way).target, *inputs())
    assert not verdict and verdict.culprit[:2] == ("pass", "merge_sums")
    assert "A fault in the pass merge_sums" in str(verdict) and verdict.differences[0].is_fault


@pytest.mark.parametrize("way", ["compile", "session", "step-triton"], indirect=True)
def test_a_faulty_kernel_is_named_with_its_line(way, own_cache, monkeypatch):
    for kind in KernelCompiler.__subclasses__():

        def write(self, name, body, symbols, real=kind._write):
            return real(self, name, with_wrong_tanh(body), symbols)

        monkeypatch.setattr(kind, "_write", write)
    compiled = Compiled(way)
    culprit = graphkiln.check(compiled.target, *inputs()).culprit
    assert culprit.kind == "kernel" and line("tanh") in culprit.sources
    if "triton" not in way:
        assert any(culprit.name in each.name for each in graphkiln.explain(compiled.target).kernels)


def test_a_faulty_lowering_and_a_faulty_plan_are_told_apart(own_cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(LOWERINGS, torch.ops.aten.cos.default, lambda context, x: ops.elementwise("sin", x))
        verdict = graphkiln.check(torch.compile(lambda x: x.cos(), backend="graphkiln"), torch.randn(9))
    assert verdict.culprit.kind == "capture"

    def crowded(*given, real=driver.build_plan):
        plan = real(*given)
        return plan._replace(offsets=(0,) * len(plan.offsets)) if len(plan.steps) > 1 else plan

    monkeypatch.setenv("GRAPHKILN_VERIFY", "0")
    monkeypatch.setattr(driver, "build_plan", crowded)
    assert graphkiln.check(Compiled("step").target, *inputs()).culprit.kind == "plan"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_amplified_rounding_is_no_fault(dtype):
    def function(x):
        cancelled = (x.sum(0) + 1e4) - 1e4 - x.flip(0).sum(0)  # Zero, but for rounding.
        return cancelled, (x @ x.T).relu().argmax(1), x.log()

    assert graphkiln.check(torch.compile(function, backend="graphkiln"), torch.randn(300, 40, dtype=dtype))


def test_a_step_with_dropout_is_held_to_the_interpreter_and_training_goes_on_as_before():
    def trained(checks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        step = graphkiln.train_step(
            lambda x: F.relu(model(x)).mean(), torch.optim.AdamW(model.parameters()), accumulate=2
        )
        for x in torch.randn(4, 7, 4):
            if checks:
                assert (verdict := graphkiln.check(step, x)) and verdict.reference == "interpreter"
            step(x)
        return model.state_dict()

    assert_close(trained(checks=True), trained(checks=False), rtol=0, atol=0)


def test_control_flow_is_compared_with_eager():
    layer = nn.Linear(3, 3)

    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: layer(x).sin(), lambda x: layer(x).cos(), (x,))
        _, z = torch.while_loop(lambda n, z: n < 3, lambda n, z: (n + 1, z.tanh()), (torch.tensor(0), x))
        last, rows = scan(lambda total, row: (total + row, total * row), x[0], x)
        return y, z, last, rows

    verdict = graphkiln.check(torch.compile(function, backend="graphkiln", fullgraph=True), torch.randn(4, 3))
    assert verdict and verdict.reference == "eager" and "weight/grad" in {each.name for each in verdict.differences}


def test_what_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match="not this function"):
        graphkiln.check(lambda x: x, torch.ones(1))
    with pytest.raises(ValueError, match="no compiled program"):
        graphkiln.check(torch.compile(lambda x: x, backend="graphkiln"), torch.ones(1))
