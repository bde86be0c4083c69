import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, both_routes, randn


def test_reductions_and_their_gradients():
    def reductions(x):
        return (
            [x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.mean(-1), x.prod(0), x.amax((1, 2)), x.min()],
            [x.max(1), x.min(2, keepdim=True), x.var(1), x.std((0, 1), correction=0), torch.var_mean(x, 2)],
            [x.cumsum(1), x.logsumexp(2), x.norm(dim=1), x.softmax(1), x.log_softmax(-1)],
        )

    assert_matches_eager(reductions, lambda: (randn(3, 5, 17, dtype=torch.float64),), backward=True)


def test_integer_and_bool_reductions():
    def reductions(x):
        return x.sum(0), x.prod(1), x.cumsum(1), x.cumprod(0), x.argmax(1), x.any(1), x.all(), (x > 0).sum(), x.amin(0)

    assert_matches_eager(reductions, lambda: (torch.randint(-3, 3, (4, 19), dtype=torch.int8),), exact=True)


@both_routes
def test_positions_are_logical_and_nan_wins(route):
    def inputs():
        x = torch.randint(0, 4, (17, 6)).float()
        x[3, 2] = x[9, 2] = math.nan
        return x.t(), torch.randn(5, 7).t()

    def extremes(x, y):
        return x.argmax(1), x.argmin(0), x.argmax(), x.max(1), x.amin(0), x.max(), y.argmin()

    assert_matches_eager(extremes, inputs, route, exact=True)


def test_half_precision_accumulates_wide():
    def totals(x, y):
        return x.sum(), y.sum(), x.mean(), x.cumsum(0)[-1:].clone(), x[None] @ x[:, None]

    assert_matches_eager(totals, lambda: (torch.ones(10_000).half(), torch.ones(10_000).bfloat16()), exact=True)


def test_variance_does_not_cancel():
    x = 40_000 + torch.arange(4.0)[None]
    normalized, variance = Traced(lambda x: (F.layer_norm(x, (4,)), x.var()))(x)
    torch.testing.assert_close(normalized, F.layer_norm(x.double(), (4,)).float())
    torch.testing.assert_close(variance, torch.tensor(5 / 3))


@both_routes
def test_empty_and_zero_dimensional_tensors(route):
    def edges(rows, scalar, x, nothing):
        return (
            [rows.sum(0), rows.mean(0), rows.prod(), rows.amax(1), rows.softmax(1), rows.t() @ rows, rows * 2],
            [scalar.sum(0), scalar.argmax(), scalar.softmax(0), scalar.cumsum(0), scalar.max(0), scalar + x],
            [torch.cat([x, nothing, x], 1), torch.cat([rows, x]), x[:0].sum()],
        )

    assert_matches_eager(edges, lambda: (torch.randn(0, 3), torch.randn(()), torch.randn(2, 3), torch.randn(0)), route)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matrix_products(dtype):
    def products(a, b, bias, stack):
        return (
            [a @ b, F.linear(a, b.t(), bias), torch.addmm(bias, a, b, beta=0.5, alpha=2), b @ bias, bias @ bias],
            [stack @ b, stack @ stack.mT, torch.baddbmm(a[:, :5], stack, stack.mT, alpha=0.25)],
            torch.addmm(bias.detach() * math.nan, a, b, beta=0),
        )

    def inputs():
        return [randn(*shape, dtype=dtype) for shape in ((5, 7), (7, 17), (17,), (2, 5, 7))]

    assert_matches_eager(products, inputs, backward=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_layers_round_once(dtype):
    def layers(x, weight, bias):
        return F.linear(x, weight, bias), F.layer_norm(x, (16,), bias, bias), x.softmax(1), F.gelu(x), x.var(1)

    inputs = [torch.randn(shape).to(dtype) for shape in ((5, 16), (16, 16), (16,))]
    expected = [each.to(dtype) for each in layers(*(each.double() for each in inputs))]
    torch.testing.assert_close(Traced(layers)(*inputs), expected)


@pytest.mark.parametrize("length", [2, 3, 12])
def test_many_short_rows(length):
    def reductions(x):
        return x.softmax(1), x.logsumexp(1), x.max(1), x.var(1), (x > 0).any(1), x.T.sin().sum(0), x.sum(0), x.amax(0)

    def inputs(rows):
        return (torch.randn(rows, length, dtype=torch.float64, requires_grad=True),)

    assert_matches_eager(reductions, inputs, sizes=[1101, 2, 64], backward=True)
