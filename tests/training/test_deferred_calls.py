"""`print`, loggers and appends in the loss function are made after the program, and do not split it."""

import logging
from collections import defaultdict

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
        model.series["rows"].append(len(x))
        return model.pending.pop()

    twins = Twins(loss=loss)
    for model in twins.models:
        model.history, model.pending, model.series = [], [], defaultdict(list)
    twins.train(4)
    assert_close(twins.model.history, twins.eager_model.history)
    assert twins.model.series == {"rows": [5] * 4} and not twins.model.pending and not twins.report.recompiles


@pytest.mark.filterwarnings("ignore:train_step cannot make one")
@pytest.mark.parametrize("is_weight", [False, True], ids=["returned", "in the loss"])
def test_a_metric_has_its_value_wherever_it_is_used(is_weight):
    import torchmetrics

    def loss(model, x, y):
        percent = model.accuracy(logits := model[0](x), y) * 100
        return logits.square().mean() * (percent if is_weight else 1), {"percent": percent}

    model = torch.nn.ModuleList([torch.nn.Linear(6, 3)])
    model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    twins, inputs = Twins(model, loss=loss, strict=not is_weight), batch(20)
    assert_close(twins.step(*inputs), loss(twins.eager_model, *inputs))
    assert_close(*(model.accuracy.compute() for model in twins.models))
