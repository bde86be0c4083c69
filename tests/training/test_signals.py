"""No signal's handler runs between an update and its bookkeeping."""

import faulthandler
import signal
import sys

import pytest
import torch
from torch.testing import assert_close
from twins import ADAMW, Twins, batch, classify, force_pieces, small_mlp, state_of

from graphkiln.runtime.program import BoundProgram

SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMAX


@pytest.fixture(autouse=True)
def handlers_restored():
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def send_after(monkeypatch, owner, name, *numbers):
    stock = getattr(owner, name)

    def and_signal(*arguments):
        result = stock(*arguments)
        for number in numbers:
            signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, and_signal)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "pieces"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGRTMAX])
def test_a_handler_that_exits_sees_a_finished_call(monkeypatch, whole, number):
    twins, seen = Twins(optimizer=ADAMW, accumulate=2, strict=whole), []

    def save_and_exit(received, frame):
        seen.append((received, twins.step.state_dict()["calls"], twins.model[0].weight.grad))
        seen.append(twins.state())
        sys.exit()

    signal.signal(number, save_and_exit)
    for _ in range(2):
        twins.train(1)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            send_after(patch, *((BoundProgram, "run") if whole else (twins.optimizer, "step")), number)
            twins.step(*(inputs := batch()))
        twins.eager_step(*inputs)
        assert_close(seen.pop(), state_of(twins.eager_model, twins.eager_optimizer))
        assert seen.pop() == (number, 0, None)
    assert signal.getsignal(number) is save_and_exit
    twins.train(2)


def test_every_handler_runs_though_the_first_raises(monkeypatch):
    twins, received = Twins(accumulate=2), []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    send_after(monkeypatch, BoundProgram, "run", signal.SIGTERM, signal.SIGUSR1)
    with pytest.raises(SystemExit):
        twins.step(*batch())
    assert received == [signal.SIGUSR1]


def test_what_the_loss_function_sets_is_part_of_the_step(monkeypatch):
    def loss(model, x, y):
        model.total = model.total + x.sum()
        return classify(model, x, y)

    model = small_mlp()
    model.register_buffer("total", torch.zeros(()))
    twins = Twins(model, loss=loss)
    twins.train(2)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    send_after(monkeypatch, BoundProgram, "run", signal.SIGTERM)
    with pytest.raises(SystemExit):
        twins.step(*(inputs := batch()))
    twins.eager_step(*inputs)
    twins.assert_agree()


def test_a_handlers_error_is_not_taken_for_a_failed_op(monkeypatch):
    def loss(model, x, y):
        try:
            factor = torch.linalg.cholesky(x.T @ x + torch.eye(6))
        except RuntimeError:
            factor = torch.eye(6)
        return classify(model, x @ factor, y)

    twins = Twins(loss=loss, strict=False)
    twins.train(3)
    signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
    send_after(monkeypatch, BoundProgram, "run", signal.SIGTERM)
    with pytest.raises(ZeroDivisionError):
        twins.step(*(inputs := batch()))
    twins.eager_step(*inputs)
    twins.assert_agree()
    assert not any(fallback.what.startswith("the step runs") for fallback in twins.report.fallbacks)


@torch.library.custom_op("test_signals::send", mutates_args=())
def send(x: torch.Tensor) -> torch.Tensor:
    if pending_signals:
        signal.raise_signal(pending_signals.pop())
    return x.clone()


pending_signals = []
send.register_fake(torch.empty_like)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "pieces"])
def test_a_handler_may_flush_in_the_middle_of_a_call(whole):
    twins = Twins(loss=lambda model, x, y: classify(model, send(send(x)), y), accumulate=3, strict=False)
    if not whole:
        force_pieces(twins.optimizer)

    def flush_once(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        twins.step.flush()

    twins.train(2)
    signal.signal(signal.SIGUSR1, flush_once)
    pending_signals.append(signal.SIGUSR1)
    twins.eager_flush()
    twins.train(3)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def test_a_native_handler_in_front_of_pythons_stays(tmp_path):
    twins, received = Twins(accumulate=2), []
    signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        twins.train(2)
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert received and "test_signals.py" in (tmp_path / "stacks").read_text()
