"""Exports at sizes of one and zero, which PyTorch's tracing assumes away."""

import itertools
import logging.handlers
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import graphkiln

BRANCHES = {
    "equal": lambda x: x.relu() if x.shape[0] == 1 else x * 1,
    "empty": lambda x: x.new_ones(3) if x.shape[0] == 0 else x.sum(0),
    "truth": lambda x: x.sum(0) if x.numel() else x.new_ones(3),
    "shape": lambda x: x.abs() if x.shape == (1, 3) else -x,
    "quotient": lambda x: x.abs() if x.shape[0] // 2 == 0 else -x,
    "float": lambda x: x.abs() if x.shape[0] / 2 < 1 else -x,
    "number": lambda x: x * 2 if min(x.shape[0], 2) < 2 else x,
    "squeeze": lambda x: x.squeeze(0) * 2,
    "slice": lambda x: x[:2] * 2,
    "cond": lambda x: torch.cond(x.sum() < 0, lambda x: x.abs() if x.shape[0] == 1 else x * 2, torch.sin, (x,)),
}


def copies_of(session, tmp_path):
    session.save(tmp_path / "first.kiln")
    graphkiln.Session(tmp_path / "first.kiln").save(tmp_path / "second.kiln")
    return session, graphkiln.Session(tmp_path / "second.kiln"), pickle.loads(pickle.dumps(session))


@pytest.mark.parametrize("name", BRANCHES)
def test_each_size_takes_its_own_branch(name, tmp_path):
    function = BRANCHES[name]
    session = graphkiln.export(function, torch.zeros(4, 3), [{0: Dim("batch")}])
    for copy, size in itertools.product(copies_of(session, tmp_path), (1, 5, 0, 2, 1)):
        assert_close(copy(x := -torch.ones(size, 3)), function(x))


class TwoAxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.lone = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, *, shift):
        y = self.usual(x) + shift[:, None, None]
        if x.shape[0] == 1 and x.shape[1] == 1:
            return self.lone(y)
        return y.abs() if x.shape[1] < 2 else y


def test_several_axes_share_their_weights(tmp_path):
    model, batch = TwoAxes(), Dim("batch")
    example = {"shift": torch.zeros(1), "x": torch.zeros(1, 5, 64)}
    session = graphkiln.export(model, example, {"x": {0: batch, 1: Dim("length")}, "shift": {0: batch}})
    for copy, shape in itertools.product(copies_of(session, tmp_path), itertools.product((3, 1, 0), repeat=2)):
        x, shift = torch.randn(*shape, 64), torch.randn(shape[0])
        assert_close(copy(x=x, shift=shift), model(x, shift=shift))
    weights = model.usual.weight.detach().numpy().tobytes()
    for data in ((tmp_path / "second.kiln").read_bytes(), pickle.dumps(session)):
        assert data.count(weights) == 1 and __file__.encode() not in data


@pytest.mark.parametrize("function", [lambda x: x.topk(2, 0)[0], lambda x: x * 2 if x.shape[0] > 1 else x.missing()])
def test_a_size_that_the_model_refuses_is_refused(function, monkeypatch):
    log = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [log])
    session = graphkiln.export(function, torch.zeros(3, 4), [{0: Dim.AUTO}])
    assert_close(session(x := torch.randn(5, 4)), function(x))
    with pytest.raises(graphkiln.InputError, match=r"'x' has size 1 on axis 0 .* at least 2"):
        session(torch.randn(1, 4))
    assert not log.buffer


def test_a_model_without_branches_keeps_one_graph():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()).eval()
    session = graphkiln.export(model, torch.zeros(3, 4, 5), [{0: Dim("batch"), 2: Dim.AUTO}])
    for shape in ((1, 4, 1), (1, 4, 7), (2, 4, 1)):
        assert_close(session(x := torch.randn(shape)), model(x))
    assert session.report().compilations == 1
