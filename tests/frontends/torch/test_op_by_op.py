"""Eager ops as cached programs of their own."""

import copy

import pytest
import torch
from torch import nn

import graphkiln
from graphkiln.frontends.torch.lowerings import LOWERINGS
from graphkiln.frontends.torch.tracing import single_ops


def test_a_model_trains_as_in_eager_and_compiles_only_in_its_first_step(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 3)
    )
    twin = copy.deepcopy(model)
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.1, foreach=False) for each in (model, twin)}

    def step(network, x, y):
        network.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizers[network].step()

    for _ in range(3):
        batch = torch.randn(5, 2, 5, 5), torch.randint(3, (5,))
        with graphkiln.op_by_op(compare=True, strict=True) as record:
            step(model, *batch)
        step(twin, *batch)
        monkeypatch.setattr(single_ops, "trace", None)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert record.compiled["aten.convolution_backward.default"] == 1
    assert record.differences.keys() == record.compiled.keys()
    assert 0 < max(record.differences.values()) < 1e-5


def test_ops_that_differ_in_one_attribute_or_layout_never_share_a_program():
    def variants(x, whole):
        scaled = [x * 0.0, x * -0.0, whole * 2, whole * 2.0, whole + True]
        return [x.sum(0), x.sum(1), x.sum(1, True), x.t().sum(1), x.double().sum(1), x[:2].sum(1), *scaled]

    x, whole = torch.rand(4, 4), torch.arange(4)
    with graphkiln.op_by_op(strict=True):
        actual = variants(x, whole)
    torch.testing.assert_close(actual, expected := variants(x, whole))
    assert [each.signbit().tolist() for each in actual] == [each.signbit().tolist() for each in expected]


def test_comparing_names_a_wrong_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(single_ops, "_programs", {})
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.cos.default, lambda context, x: x)
    with graphkiln.op_by_op(compare=True) as record:
        torch.ones(3, 1, 7).cos().sin()
    assert [name for name, each in record.differences.items() if each > 1e-6] == ["aten.cos.default"]


def test_other_ops_are_listed_or_refused_and_errors_are_eagers():
    x = torch.rand(3)
    with graphkiln.op_by_op() as record:
        assert x[x > 2].shape == (0,)
        assert x.i0().shape == (3,)
        with pytest.raises(IndexError):
            x[torch.tensor([3])]
        with pytest.raises(RuntimeError, match="must match"):
            x + torch.ones(2)
    assert record.fallbacks == {"aten.i0.default": "it has no generated code"}
    with pytest.raises(graphkiln.Unsupported, match="i0"), graphkiln.op_by_op(strict=True):
        x.i0()
