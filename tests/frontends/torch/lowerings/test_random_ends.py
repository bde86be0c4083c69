"""Distributions at the least and the greatest random bits, which real draws reach once in millions."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced
from torch import distributions

from graphkiln.ir import ops

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def positive_draws(x):
    return [
        x.clone().exponential_(),
        x.clone().log_normal_(0, 1),
        x.clone().geometric_(0.3),
        distributions.Exponential(x).rsample(),
        distributions.Weibull(x, x).rsample(),
    ]


def finite_draws(x):
    families = distributions.Gumbel, distributions.Normal, distributions.RelaxedBernoulli
    return [
        x.clone().exponential_().log(),
        F.gumbel_softmax(x),
        x.clone().cauchy_(0, 1e-3),
        *(family(x, x / 2).rsample() for family in families),
    ]


def bounded_draws(x):
    weights = x * torch.tensor([0, 1, 0, 0], dtype=x.dtype)
    return [
        x.clone().uniform_(1000.00004, 1000.00013).double() - 1000,
        x.clone().uniform_(1, 2),
        torch.randint_like(x, 3, 7),
        torch.bernoulli(weights),
        torch.multinomial(weights, 1),
        torch.multinomial(weights, 2, replacement=True),
        x.clone().cauchy_(),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("clamp", "end"), [("min", 0), ("max", 2**32 - 1)])
def test_both_ends_of_the_uniform_draw(monkeypatch, dtype, clamp, end):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", False)
    random_bits = ops.random_bits
    monkeypatch.setattr(ops, "random_bits", lambda *arguments: ops.elementwise(clamp, random_bits(*arguments), end))
    draws = Traced(lambda x: [*positive_draws(x), *finite_draws(x), *bounded_draws(x)])(torch.ones(4, dtype=dtype))
    *unbounded, narrow, spread, whole, coin, choice, choices, cauchy = draws
    assert all(draw.isfinite().all() for draw in unbounded) and all((draw > 0).all() for draw in unbounded[:5])
    assert (unbounded[0] < 1e-6 if end else unbounded[0] > 20).all()
    assert ((narrow >= 0) & (narrow < 1.3e-4) & (spread >= 1) & (spread < 2) & (whole >= 3) & (whole < 7)).all()
    assert (coin.tolist(), choice.tolist(), choices.tolist()) == ([0, 1, 0, 0], [1], [1, 1])
    assert (cauchy > 6e4 if end else cauchy < -6e4).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tails_have_their_probabilities(dtype):
    def draws(x):
        return x.clone().exponential_(2), x.clone().cauchy_(1, 2), x.long().geometric_(0.25)

    torch.manual_seed(0)
    waits, cauchy, trials = Traced(draws)(torch.zeros(count := 200_000, dtype=dtype))
    events = [(waits > 4, math.exp(-8)), (waits < 0.01, -math.expm1(-0.02)), (cauchy < -1, 0.25), (trials == 2, 3 / 16)]
    for flags, rate in events:
        assert abs(flags.double().mean() - rate) < 5 * math.sqrt(rate / count)
