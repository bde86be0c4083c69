import copy
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from ways import Compiled, Net, inputs, line

import graphkiln
from graphkiln import WatchError


def stopped(call, *arguments, **watched):
    with pytest.raises(WatchError) as caught, graphkiln.watch(**watched):
        call(*arguments)
    return caught.value


def test_the_first_bad_op_is_named_with_its_line_and_tensors_are_as_in_eager(way, tmp_path):
    compiled = Compiled(way)
    eager, seen = copy.deepcopy(compiled.model), {}
    eager.layers[1].fc.register_forward_hook(lambda module, given, result: seen.update(fc=result))
    (loss := eager(*inputs())).backward()
    with graphkiln.watch(), graphkiln.dump(tmp_path, ["layers.1.fc*"], steps=[0]):
        assert_close(compiled(*inputs()), loss)
        before = copy.deepcopy(compiled.model.state_dict())
        with pytest.raises(WatchError, match=r"log gave NaN in step 1(.|\n)*y = torch.log") as caught:
            compiled(*inputs(shift=-9.0))
        assert (caught.value.name, caught.value.source, caught.value.step) == ("log", line("log"), 1)
        if compiled.way != "session":
            with pytest.raises(WatchError, match="The gradient of sqrt made an infinity") as caught:
                compiled(*inputs(scale=0.0))
            assert (caught.value.name, caught.value.source, caught.value.step) == ("sqrt.backward", line("sqrt"), 2)
    assert_close(compiled.model.state_dict(), before, rtol=0, atol=0)
    assert pickle.loads(pickle.dumps(caught.value)).source == caught.value.source

    assert [each.name for each in tmp_path.iterdir()] == ["step_0.npz"]
    saved = {name: torch.from_numpy(each) for name, each in np.load(tmp_path / "step_0.npz").items()}
    assert all(name.startswith("layers.1.fc") for name in saved)
    assert_close(saved["layers.1.fc/linear"], seen["fc"])
    if compiled.way == "step":
        assert_close(saved["layers.1.fc.weight/grad"], eager.layers[1].fc.weight.grad)
        assert_close(saved["layers.1.fc.weight"], compiled.model.layers[1].fc.weight)
        assert compiled(*inputs(shift=-9.0)).isnan()  # Nothing watches any more.


def test_each_kind_of_watchpoint_stops_only_at_its_own_values():
    def function(x, hidden):
        scores = (x * 2).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1) + x.exp().half()

    compiled, hidden = torch.compile(function, backend="graphkiln"), torch.tensor([False, True, False])
    with graphkiln.watch():
        compiled(torch.ones(3), hidden)
    assert stopped(compiled, torch.ones(3), hidden, infinity=True).name == "masked_fill"
    assert stopped(compiled, torch.full((3,), 12.0), hidden).name == "half"
    assert "Its input x reaches a magnitude of 100" in str(error := stopped(compiled, torch.full((3,), 100.0), hidden))
    assert error.name == "exp"
    assert stopped(compiled, torch.ones(3), hidden, above=1.5).name == "mul"
    assert stopped(compiled, torch.ones(3), hidden, above=1.5, names="e*").name == "exp"
    assert stopped(compiled, torch.ones(3), torch.ones(3, dtype=torch.bool)).name == "softmax"
    assert "Its input x holds NaN" in str(stopped(compiled, torch.tensor([1, 2, torch.nan]), hidden))
    with graphkiln.watch(nan=False, overflow=False), graphkiln.watch(steps=[1]):
        compiled(torch.tensor([100, 2, torch.nan]), hidden)
    with pytest.warns(UserWarning, match="No tensor is named like.*masked_fill"), graphkiln.watch("typo"):
        compiled(torch.ones(3), hidden)
    for bad in ({"steps": 3}, {"names": [1]}, {"above": -1}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            graphkiln.watch(**bad)


def test_the_optimizer_is_watched_and_healthy_layers_raise_no_alarm():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(9, 8), nn.BatchNorm1d(4)

        def forward(self, ids):
            x = F.dropout(self.norm(self.table(ids)), 0.2)[:, None]
            x = F.max_pool1d(F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0], 3, 1, 1)
            return F.cross_entropy(x.flatten(0, 1), torch.where(ids > 0, ids, -100).flatten())

    model, ids = Model(), torch.randint(8, (3, 4))
    step = graphkiln.train_step(model, optimizer := torch.optim.Adam(model.parameters()), strict=True)
    with graphkiln.watch():
        step(ids)
    optimizer.param_groups[0]["eps"] = 0.0  # The table's last row is never used, so its update is 0 / 0.
    assert stopped(step, ids).name == "table.weight/update"
    assert model.norm.num_batches_tracked == 1


def test_steps_span_graph_breaks_and_taps_reach_into_branches_and_late_sizes(tmp_path):
    def function(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x.neg(), (x,))
        torch._dynamo.graph_break()
        return chosen[None].mode(0).values.bfloat16()  # `mode` runs on the host.

    compiled, x = torch.compile(function, backend="graphkiln"), torch.tensor([4.0, 1.0])
    with graphkiln.dump(tmp_path), graphkiln.watch(), pytest.raises(WatchError, match="sqrt gave NaN in step 2"):
        compiled(x), compiled(-x), compiled(torch.tensor([4.0, -1.0]))
    first, second = (np.load(tmp_path / f"step_{n}.npz") for n in range(2))
    assert first["sqrt"].tolist() == [2, 1] and first["bfloat16"].tolist() == [2, 1] and "neg" not in first
    assert second["neg"].tolist() == [4, 1] and second["mode"].tolist() == [4, 1]

    session = graphkiln.export(lambda x: x[x < 2].log(), x)
    with graphkiln.watch():
        assert session(x).tolist() == [0] and session(x + 9).tolist() == []
    assert stopped(session, -x).name == "log"


def test_dumps_have_logical_axes_whatever_the_layout(tmp_path):
    model, x = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), torch.randn(2, 3, 5, 6)
    expected = model(x)
    with graphkiln.dump(tmp_path):
        graphkiln.train_step(lambda x: model(x).square().mean(), torch.optim.SGD(model.parameters(), lr=0.1))(x)
    saved = np.load(tmp_path / "step_0.npz")
    assert_close(torch.from_numpy(saved["conv2d"]), expected)
    assert_close(torch.from_numpy(saved["weight"]), model.weight)
    assert not any("update" in name for name in saved)


def test_a_saved_session_is_watched_past_its_shortcut(tmp_path):
    graphkiln.export(Net(), inputs()).save(tmp_path / "net.kiln")
    session = graphkiln.Session(tmp_path / "net.kiln")
    for _ in range(6):
        session(*(each.numpy() for each in inputs()))
    error = stopped(session, *(each.numpy() for each in inputs(shift=-9.0)))
    assert (error.name, error.source) == ("log", os.path.basename(line("log")))  # A file keeps no folders.
