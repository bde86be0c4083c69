"""A user's own code in the compiler takes effect at once, whatever the caches hold."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import kilned
from torch._decomp import decomposition_table

import graphkiln
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.driver import compile_program
from graphkiln.frontends.torch.lowerings import LOWERINGS
from graphkiln.frontends.torch.lowerings.registry import lowers
from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.ir import DType, Graph, Tensor, ops
from graphkiln.ir.ops.maps import ABS
from graphkiln.passes import simplify
from graphkiln.passes.rewriter import Rules

aten = torch.ops.aten


def compiled_result(function):
    torch.compiler.reset()
    return kilned(lambda x: function(x))(torch.tensor([3.0])).item()


def test_a_lowering_and_what_it_closes_over(monkeypatch):
    assert compiled_result(torch.relu) == 3
    monkeypatch.setitem(LOWERINGS, aten.relu.default, LOWERINGS[aten.relu.default])
    factors = [2]
    lowers("relu.default")(lambda context, x: x * factors[0])
    assert compiled_result(torch.relu) == 6
    factors[0] = 5
    assert compiled_result(torch.relu) == 15
    monkeypatch.undo()
    assert compiled_result(torch.relu) == 3


def test_a_lowering_of_an_op_that_has_run_alone(monkeypatch):
    for factor in (2, 5):
        monkeypatch.setitem(LOWERINGS, aten.relu.default, lambda context, x, factor=factor: x * factor)
        with graphkiln.op_by_op():
            result = torch.ones(1).relu()
        assert result == factor


def test_a_decomposition(monkeypatch):
    monkeypatch.delitem(LOWERINGS, aten.sinc.default, raising=False)
    stock = decomposition_table[aten.sinc.default]
    for factor in (2, 5):
        decomposition = functools.wraps(stock)(lambda x, factor=factor: x * factor)
        monkeypatch.setitem(decomposition_table, aten.sinc.default, decomposition)
        assert compiled_result(torch.sinc) == 3 * factor


def test_a_function_that_takes_the_name_of_one_of_pytorchs(monkeypatch):
    stock = F.softsign
    for factor in (2, 5):
        replacement = functools.wraps(stock)(lambda x, factor=factor: x * factor)
        monkeypatch.setattr(F, "softsign", torch.compiler.allow_in_graph(replacement))
        assert compiled_result(F.softsign) == 3 * factor


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_replaces_one_of_pytorchs():
    assert not trace_cache._is_extended()
    for factor in (2, 5):
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("frac", lambda x, factor=factor: x * factor, "AutogradCPU")
            assert compiled_result(torch.frac) == 3 * factor


def test_a_rule(monkeypatch):
    assert compiled_result(torch.abs) == 3
    stock = list(simplify.RULES)
    for factor in (2, 5):
        (rules := Rules()).on(ABS)(lambda node, factor=factor: node.inputs[0] * factor)
        monkeypatch.setattr(simplify, "RULES", [*rules, *stock])
        assert compiled_result(torch.abs) == 3 * factor


def test_a_target():
    @dataclasses.dataclass(frozen=True)
    class Scaling(CpuTarget):
        def rewrites(self, weights=()):
            return [lambda graph: Graph(graph.parameters, [graph.outputs[0] * factor]), *super().rewrites(weights)]

    x, given, result = ops.parameter("x", Tensor(DType.F32, (1,))), torch.ones(1), torch.empty(1)
    for factor in (2, 5):
        compile_program(Graph([x], [-x]), Scaling()).bind({}).run([given.data_ptr(), result.data_ptr()])
        assert result == -factor
