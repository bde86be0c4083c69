"""A failed step changes nothing, and its error names the cause."""

import signal
from functools import partial

import pytest
import torch
from torch import nn
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, force_pieces, small_mlp

import graphkiln
from graphkiln.runtime.program import BoundProgram


@pytest.mark.parametrize("strict", [True, False], ids=["whole", "pieces"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_label_leaves_weights_statistics_state_and_count(strict, accumulate):
    model = nn.Sequential(nn.Linear(6, 9, bias=False), nn.BatchNorm1d(9), nn.Linear(9, 3))
    twins = Twins(model, SGD, strict=strict, accumulate=accumulate)
    if not strict:
        force_pieces(twins.optimizer)
    for _ in range(4):
        before = twins.state()
        with pytest.raises(IndexError):
            twins.step(torch.randn(5, 6), torch.tensor([0, 1, 2, 3, 0]))
        assert_same_bits(twins.state(), before)
        twins.check(*batch())
    assert bool(twins.report.fallbacks) != strict


class Refused(Exception):
    pass


@pytest.mark.parametrize("strict", [True, False])
def test_the_users_own_errors_arrive_as_they_are(strict):
    def loss(model, x, y):
        value = classify(model, x, y)
        if len(x) == 7:
            raise Refused("seven rows")
        return value

    twins = Twins(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), loss=loss, strict=strict)
    before = twins.state()
    with pytest.raises(Refused, match=r"^seven rows$"):
        twins.step(*batch(7))
    with pytest.raises(ValueError, match=r"^Expected input batch_size"):
        twins.step(torch.randn(5, 6), torch.zeros(4, dtype=torch.long))
    with pytest.raises(TypeError, match="missing 1 required"):
        twins.step(torch.randn(5, 6))
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        twins.step(*batch())
    assert_same_bits(twins.state(), before)
    twins.train(2)
    assert twins.report.fallbacks == []


@pytest.mark.parametrize(
    "result, error, message",
    [(lambda y: y, RuntimeError, "one element"), (lambda y: None, TypeError, "NoneType")],
)
def test_a_result_with_no_loss(result, error, message):
    twins = Twins(loss=lambda model, x: result(model(x)))
    with pytest.raises(error, match=message):
        twins.step(torch.randn(5, 6))


def test_state_of_the_wrong_size_is_not_written_past_its_end():
    twins = Twins(optimizer=ADAMW)
    twins.train(2)
    twins.optimizer.state[twins.model[0].weight]["exp_avg"] = torch.zeros(2)
    with pytest.raises(graphkiln.Unsupported, match="exp_avg"):
        twins.step(*batch())


@pytest.fixture
def ctrl_c_raises():
    """A background job inherits an ignored SIGINT."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_interrupt_waits_for_the_steps_end(monkeypatch, accumulate):
    run = BoundProgram.run

    def interrupted(*arguments):
        run(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(BoundProgram, "run", interrupted)
    twins = Twins(optimizer=ADAMW, accumulate=accumulate)
    for inputs in [batch() for _ in range(4)]:
        with pytest.raises(KeyboardInterrupt):
            twins.step(*inputs)
        twins.eager_step(*inputs)
    torch.testing.assert_close(twins.optimizer.state_dict(), twins.eager_optimizer.state_dict())
    torch.testing.assert_close(twins.model.state_dict(), twins.eager_model.state_dict())


@pytest.mark.parametrize(
    "bad, error",
    [
        ({"loss_fn": 3}, TypeError),
        ({"optimizer": torch.optim.SGD}, TypeError),
        ({"accumulate": 0}, ValueError),
        ({"accumulate": 1.5}, ValueError),
        ({"clip_grad_norm": -1.0}, ValueError),
        ({"clip_grad_norm": float("nan")}, ValueError),
        ({"clip_grad_norm": True}, ValueError),
    ],
)
def test_a_bad_argument_is_named(bad, error):
    model = small_mlp()
    with pytest.raises(error, match=next(iter(bad))):
        graphkiln.train_step(**{"loss_fn": partial(classify, model), "optimizer": SGD(model.parameters()), **bad})
