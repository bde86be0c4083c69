"""`print`, loggers and appends in the loss function are made after the program, and do not split it."""

import logging

import pytest
import torch
from torch.testing import assert_close
from twins import Twins, batch, classify

logger = logging.getLogger(__name__)


def test_print_shows_what_eager_does(capsys):
    def loss(model, x, y):
        value = classify(model, x, y)
        print("rows", len(x), x.shape, model[2].bias.detach(), sep="|")
        print(f"{value:.3f} {value.item():.3f} {x.shape[0]}", "%.2f" % value.item(), round(value.item(), 2))  # noqa: UP031
        return value

    twins = Twins(loss=loss)
    for size in (3, 4, 5, 6):
        twins.step(*(inputs := batch(size)))
        compiled = capsys.readouterr().out
        twins.eager_step(*inputs)
        assert compiled == capsys.readouterr().out != ""
    assert twins.report.compilations == 2


def test_a_logger_names_the_users_line_and_follows_its_level(monkeypatch):
    def loss(model, x, y):
        logger.info("mean %.3f", x.mean().item())
        return classify(model, x, y)

    records, twins, (x, y) = [], Twins(loss=loss), batch()
    monkeypatch.setattr(logger, "handle", records.append)
    for level in (logging.INFO, logging.WARNING, logging.INFO):
        logger.setLevel(level)
        twins.step(x, y)
    expected = f"mean {x.mean():.3f}", __file__, "loss", loss.__code__.co_firstlineno + 1
    assert [(x.getMessage(), x.pathname, x.funcName, x.lineno) for x in records] == [expected] * 2
    with pytest.raises(IndexError):
        twins.step(x, y + 3)
    assert len(records) == 2


def test_a_list_that_only_grows_causes_no_recompilation():
    def loss(model, x, y):
        model.pending.append(classify(model, x, y))
        model.history.append({"loss": model.pending[0].detach(), "rows": len(x)})
        return model.pending.pop()

    twins = Twins(loss=loss)
    for model in twins.models:
        model.history, model.pending = [], []
    twins.train(4)
    assert_close(twins.model.history, twins.eager_model.history)
    assert not twins.report.recompiles and not any(torch.is_tensor(x) for x in twins.model.pending)
