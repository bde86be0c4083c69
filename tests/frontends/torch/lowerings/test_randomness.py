import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, kilned, randn
from torch.utils.checkpoint import checkpoint

from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.frontends.torch.capture.prepare import prepare

COUNT = 100_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_mean(samples, mean, variance):
    """Within five standard errors."""
    assert abs(samples.double().mean().item() - mean) < 5 * math.sqrt(variance / samples.numel())


def assert_rate(flags, rate):
    assert_mean(flags, rate, rate * (1 - rate))


def test_distributions():
    def draws(x):
        return (
            [torch.rand(COUNT), torch.rand(COUNT, dtype=torch.float64), torch.rand_like(x, dtype=torch.bfloat16)],
            [torch.randn(COUNT), x.clone().normal_(2, 3), x.clone().uniform_(-1, 3), torch.randint(-2, 5, (COUNT,))],
            [torch.bernoulli(x), x.clone().bernoulli_(0.9), torch.native_dropout(x, 0.2, True)],
        )

    results = Traced(draws)(torch.full((COUNT,), 0.25))
    single, double, half, normal, shifted, spread, whole, coin, biased, dropped, kept = results
    for unit in (single, double):
        assert_mean(unit, 1 / 2, 1 / 12)
    assert all(each.min() >= 0 and each.max() < 1 for each in (single, double, half))
    assert_rate(half < 0.25, 0.25)
    assert_rate((single < 0.5) & (double < 0.5), 0.25)
    assert_mean(normal, 0, 1)
    assert_mean(normal**2, 1, 2)
    assert_mean(shifted, 2, 9)
    assert_mean(spread, 1, 16 / 12)
    assert whole.unique().tolist() == list(range(-2, 5))
    assert_mean(whole, 1, 4)
    assert_rate(coin, 0.25)
    assert_rate(biased, 0.9)
    assert_rate(kept, 0.8)
    assert torch.equal(dropped, kept * (0.25 / 0.8))


def test_draws_differ_and_follow_the_seed():
    compiled = kilned(lambda: torch.rand(64) - torch.rand(64))
    compiled()
    state = torch.get_rng_state()
    first, second = compiled(), compiled()
    torch.set_rng_state(state)
    assert first.count_nonzero() == 64
    assert not torch.equal(first, second)
    assert torch.equal(compiled(), first)


def test_a_graph_with_no_draws_leaves_the_generator_alone():
    traced, state = Traced(lambda x: x + 1), torch.get_rng_state()
    traced(torch.ones(3))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_independent_and_backward_uses_the_same_mask():
    compiled = kilned(lambda x: (F.dropout(x, 0.3), F.dropout(x, 0.3)))
    x = torch.ones(100, COUNT // 100, requires_grad=True)
    (first, second), (later, _) = compiled(x), compiled(x)
    kept = first != 0
    torch.testing.assert_close(first, kept / 0.7)
    assert_rate(kept, 0.7)
    for other in (second != 0, later != 0, kept.roll(1, 0), kept.roll(1, 1)):
        assert_rate(kept == other, 0.7**2 + 0.3**2)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    forward = compiled_parts(compiled).executables[0]
    assert [each.shape for each in forward.outputs] == [x.shape, x.shape, ()]  # Only the seed is saved.


def test_dropout_inside_a_checkpoint_has_the_right_gradient():
    compiled = kilned(lambda x: checkpoint(lambda y: F.dropout(y * 2, 0.5), x, use_reentrant=False), fullgraph=True)
    x = torch.ones(500, requires_grad=True)
    result = compiled(x)
    assert result.unique().tolist() == [0, 4]
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)


def dropped_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.25)


def test_attention_dropout_and_its_gradients():
    query, key = (randn(4, 3, 32, 32, dtype=torch.float64) for _ in range(2))
    value = torch.eye(32).double().repeat(4, 3, 1, 1).requires_grad_()  # The output shows the weights.
    result = kilned(dropped_attention)(query, key, value)
    assert_rate(result != 0, 0.75)
    expected = ((query @ key.mT / math.sqrt(32)).softmax(-1) * (result != 0) / 0.75) @ value
    torch.testing.assert_close(result, expected)
    grad = torch.randn_like(result)
    torch.testing.assert_close(*(torch.autograd.grad(x, (query, key, value), grad) for x in (result, expected)))


def test_a_prepared_graph_runs_eagerly_with_the_same_bits():
    def function(x):
        return F.dropout(dropped_attention(x, x, x), 0.5)

    x, outcomes = randn(1, 2, 6, 4), []
    for compiled in (kilned(function), torch.compile(function, backend=lambda module, _: prepare(module))):
        torch.manual_seed(1)
        result = compiled(x)
        outcomes.append((result, *torch.autograd.grad(result.sum(), x)))
    torch.testing.assert_close(*outcomes)


def test_stock_dropout_that_no_graph_showed():
    def function(x):
        result = F.dropout(x, 0.5) + F.dropout2d(x[None], 0.5)[0] * 0
        return result, *torch.autograd.grad(result.sum(), x)

    traced = Traced(function)
    result, gradient = traced(torch.ones(10, 20, 50, requires_grad=True))
    assert_rate(result == 2, 0.5)
    assert torch.equal(result, gradient)
    assert not traced.parts.executables[0].fallbacks


def test_gamma_draws_follow_their_distribution():
    concentrations = torch.tensor([0.05, 0.7, 1, 2.5, 40, 1e5]).expand(20_000, -1).contiguous()
    torch.manual_seed(0)
    draws = kilned(lambda a: torch.distributions.Gamma(a, 1.0).sample(), fullgraph=True)(concentrations)
    quantiles = torch.special.gammainc(concentrations.double(), draws.double()).sort(0).values
    assert (quantiles - torch.linspace(0, 1, 20_000)[:, None]).abs().max() < 0.015  # Kolmogorov-Smirnov, at 0.03%


def test_beta_draws_are_separate_and_pass_gradients():
    def draws(a):
        beta = torch.distributions.Beta(a, 3.0)
        return beta.rsample(), beta.sample() - beta.sample()

    torch.manual_seed(0)
    a, compiled = torch.full((20_000,), 2.0, requires_grad=True), kilned(draws, False, fullgraph=True)
    first, difference = compiled(a)
    first.sum().backward()
    torch.testing.assert_close(
        torch.stack([first.mean(), a.grad.mean()]), torch.tensor([0.4, 0.12]), atol=0.005, rtol=0
    )
    assert difference.std() > 0.25 and not compiled_parts(compiled).eager_reasons
