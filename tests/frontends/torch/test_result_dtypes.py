"""Ops whose fake kernels name another dtype or shape than their real kernels give."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, kilned
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import graphkiln
from graphkiln.frontends.torch.backend import compiled_parts


def rising(dtype, size=6):
    return (torch.arange(1, size + 1, dtype=torch.float64) / (size + 1)).to(dtype)


def falling(dtype):
    return rising(dtype).flip(0)


def equal(dtype):
    return torch.ones(300, dtype=dtype)


CASES = {
    "unique": (lambda x: torch.unique(x, return_inverse=True, return_counts=True), equal(torch.uint8)),
    "unique_bool": (lambda x: torch.unique(x, return_counts=True), equal(torch.bool)),
    "unique_cast": (lambda x: torch.unique(x, return_counts=True)[1].float(), equal(torch.float32)),
    "unique_rows": (lambda x: torch.unique(x[:, None], dim=0, return_counts=True), equal(torch.int8)),
    "runs": (lambda x: torch.unique_consecutive(x, return_counts=True), equal(torch.bfloat16).repeat(3)[1:]),
    "bincount": (torch.bincount, equal(torch.uint8)),
    "weighted_bincount": (torch.bincount, equal(torch.int64), equal(torch.uint8)),
    "huber": (F.huber_loss, rising(torch.float32), falling(torch.float64)),
    "huber_cast": (lambda x, y: F.huber_loss(x, y).double(), rising(torch.float32), falling(torch.float64)),
    "soft_margin": (F.soft_margin_loss, rising(torch.float32), falling(torch.float64)),
    "logits": (F.binary_cross_entropy_with_logits, rising(torch.float64), falling(torch.float32)),
    "weighted_entropy": (F.binary_cross_entropy, rising(torch.float32), falling(torch.float32), rising(torch.float64)),
    "addr": (torch.addr, torch.tensor(1 / 3, dtype=torch.float64), rising(torch.float32), falling(torch.float32)),
    "statistics": (
        lambda x, weight: torch.native_layer_norm(x, [6], weight, weight, 1e-5)[1:],
        rising(torch.bfloat16)[None],
        falling(torch.float32),
    ),
}


@pytest.mark.parametrize("route", ["traced", "compiled", "differentiated"])
@pytest.mark.parametrize("name", CASES)
def test_results_have_eagers_dtypes(name, route):
    function, *inputs = CASES[name]
    weight = torch.ones(2, requires_grad=route == "differentiated")

    def both(weight, *inputs):
        return weight * 2, function(*inputs)

    compiled = Traced(both) if route == "traced" else kilned(both, strict=False, fullgraph=True)
    actual = tree_leaves(compiled(weight, *inputs))
    assert_close(actual, tree_leaves(both(weight, *inputs)), rtol=1e-6, atol=0)
    assert route == "traced" or not compiled_parts(compiled).eager_reasons


def test_asking_a_random_kernel_draws_nothing():
    mean, spread = rising(torch.float32), rising(torch.float64)
    compiled = Traced(torch.normal)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws += compiled(mean, spread)
    assert draws[0].dtype is torch.normal(mean, spread).dtype and torch.equal(*draws)


@torch.library.custom_op("graphkiln_tests::misdeclared", mutates_args=())
def misdeclared(x: torch.Tensor, in_shape: bool) -> torch.Tensor:
    return x.repeat(2) if in_shape else x.long() * 300


misdeclared.register_fake(lambda x, in_shape: torch.empty_like(x))


@pytest.mark.parametrize("in_shape", [False, True])
def test_a_wrong_fake_kernel_of_the_users_gives_eagers_result(in_shape):
    def function(x):
        return misdeclared(x, in_shape) + 1

    x, compiled = equal(torch.uint8), kilned(function, strict=False)
    assert_close(compiled(x), function(x))
    assert "as it declares" in str(graphkiln.explain(compiled))


@pytest.mark.parametrize("in_shape", [False, True])
def test_a_wrong_fake_kernel_in_a_step_gives_eagers_update(in_shape):
    weight, x = torch.zeros((), requires_grad=True), equal(torch.uint8)
    step = graphkiln.train_step(lambda x: weight * misdeclared(x, in_shape).sum(), torch.optim.SGD([weight], lr=1))
    step(x)
    step(x)
    assert "as it declares" in str(graphkiln.explain(step))
    assert weight == -2 * misdeclared(x, in_shape).sum()


def test_a_loss_function_reads_eagers_dtype():
    def loss(x, y):
        counts, distance = torch.unique(equal(torch.uint8), return_counts=True)[1], F.huber_loss(x, y)
        return (weight * torch.tensor(300).to(counts.dtype)).to(distance.dtype)

    weight, inputs = torch.ones((), requires_grad=True), (rising(torch.float32), falling(torch.float64))
    expected = loss(*inputs)
    assert_close(graphkiln.train_step(loss, torch.optim.SGD([weight]), strict=True)(*inputs), expected)
