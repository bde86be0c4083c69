"""Optimizers that evaluate the loss themselves."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import assert_same_bits, batch, classify, state_of

import graphkiln

LBFGS = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")


class SharpnessAware(torch.optim.SGD):
    """It starts from gradients that exist already, and its signature does not show that it needs the closure."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)

    @torch.no_grad()
    def step(self, closure=None):
        moves = [(parameter, 0.05 * parameter.grad) for parameter in self.param_groups[0]["params"]]
        for parameter, move in moves:
            parameter.data.add_(move)
        closure()
        for parameter, move in moves:
            parameter.data.sub_(move)
        super().step()


def make(optimizer, loss=classify, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    optimizer = optimizer(model.parameters())
    return model, optimizer, graphkiln.train_step(partial(loss, model), optimizer, **options)


def batches(count):
    return [batch(dtype=torch.float64) for _ in range(count)]


def eager_update(model, optimizer, window, accumulate=1, clip_grad_norm=None):
    """Gives the losses before it."""
    losses = []

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        for inputs in window:
            losses.append(classify(model, *inputs))
            (losses[-1] / accumulate).backward()
        if clip_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_grad_norm)
        return sum(losses[-len(window) :]).detach() / accumulate

    if isinstance(optimizer, SharpnessAware):
        closure()
    optimizer.step(closure)
    return losses[: len(window)]


@pytest.mark.parametrize("kind", [LBFGS, SharpnessAware], ids=["lbfgs", "sharpness"])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_grad_norm": 0.5}], ids=["plain", "clipped"])
def test_updates_equal_eagers(kind, options):
    (model, _, step), (eager_model, eager_optimizer, _) = make(kind, **options), make(kind)
    reused = batches(1)[0]
    for count in (options.get("accumulate", 1), 1, options.get("accumulate", 1)):
        window = batches(count)
        losses = [step(reused[0].copy_(x), reused[1].copy_(y)) for x, y in window]
        step.flush()
        assert_close(losses, eager_update(eager_model, eager_optimizer, window, **options))
        assert_close(model.state_dict(), eager_model.state_dict())
    assert graphkiln.explain(step).kernels


def test_the_batches_are_part_of_the_state(tmp_path):
    (model, _, step), (other_model, _, other) = (make(LBFGS, accumulate=2) for _ in range(2))
    first, second = batches(2)
    step(*first)
    torch.save(step.state_dict(), tmp_path / "step.pt")
    other_model.load_state_dict(model.state_dict())
    other.load_state_dict(torch.load(tmp_path / "step.pt", weights_only=True))
    step(*second), other(*second)
    assert_same_bits(other_model.state_dict(), model.state_dict())


def test_a_later_evaluation_that_fails_changes_nothing():
    countdown = [0]

    @torch.compiler.disable
    def count():
        countdown[0] -= 1
        if countdown[0] == 0:
            raise KeyError("the third evaluation")

    model, optimizer, step = make(LBFGS, lambda *arguments: count() or classify(*arguments))
    step(*batches(1)[0])
    before, countdown[0] = state_of(model, optimizer), 3
    with pytest.raises(KeyError):
        step(*batches(1)[0])
    assert_same_bits(state_of(model, optimizer), before)
