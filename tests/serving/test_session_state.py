"""Sessions whose models change their buffers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphkiln

FREE = ({0: torch.export.Dim.DYNAMIC},)


class Remembering(nn.Module):
    """Attends to all earlier rows, and keeps a running mean that does not start at zero."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("rows", torch.zeros(500, 64))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.ones(64))

    def forward(self, x):
        self.rows.index_copy_(0, self.count + torch.arange(x.shape[0]), y := self.layer(x))
        self.count += x.shape[0]
        self.mean = 0.9 * self.mean + 0.1 * y.mean(0)
        scores = (x @ self.rows.T).masked_fill(torch.arange(500) >= self.count, -torch.inf)
        return scores.softmax(1) @ self.rows + self.mean


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    return (model := Remembering().requires_grad_(False)), graphkiln.export(model, torch.randn(3, 64), FREE)


def assert_follows(run, model, lengths=(3, 1, 2, 2, 2, 2, 2, 2)):
    for length in lengths:
        assert_close(run(x := torch.randn(length, 64)), model(x))


def test_each_state_goes_on_as_a_copy_of_the_module_does(exported):
    model, session = exported
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == ["x", "output"]
    pairs = [(session.new_state(), copy.deepcopy(model)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_follows, *zip(*pairs, strict=True)))
    state, twin = pairs[0]
    assert_close({name: torch.tensor(x) for name, x in state.state_dict().items()}, dict(twin.named_buffers()))
    assert_follows(state.copy(), copy.deepcopy(twin))
    assert_follows(state, twin)
    state.reset()
    assert_follows(state, copy.deepcopy(model))
    state.load_state_dict(twin.state_dict())
    assert_follows(lambda x: state.run(["output"], {"x": x})[0], twin)
    with pytest.raises(graphkiln.InputError, match="'mean' has shape"):
        state.load_state_dict(twin.state_dict() | {"mean": torch.ones(3)})


def test_a_file_starts_afresh_and_a_pickle_goes_on(exported, tmp_path):
    (model, session), path = exported, tmp_path / "model.kiln"
    assert_follows(session, twin := copy.deepcopy(model))
    assert graphkiln.check(session, torch.randn(2, 64))
    session.save(path)
    assert path.stat().st_size < model.rows.nbytes
    assert_follows(graphkiln.Session(path), copy.deepcopy(model))
    loaded = pickle.loads(pickle.dumps(session))
    assert_follows(lambda x: loaded.run_async(None, {"x": x}).result()[0], twin)


def test_a_call_that_fails_changes_nothing(exported):
    state, twin = exported[1].new_state(), copy.deepcopy(exported[0])
    assert_follows(state, twin)
    with pytest.raises(IndexError):
        state(torch.randn(490, 64))
    assert_close(torch.tensor(state.state_dict()["rows"]), twin.rows)
    assert_follows(state, twin)


def test_a_recurrent_network_takes_a_stream_in_pieces_of_any_length():
    class Streaming(nn.GRU):
        def forward(self, x):
            y, self.hidden = super().forward(x, self.hidden)
            return y

    (model := Streaming(64, 5).requires_grad_(False)).register_buffer("hidden", torch.zeros(1, 5))
    assert_follows(graphkiln.export(model, torch.randn(3, 64), FREE), model, (3, 1, 4))


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("memory", torch.randn(4, 6, 4))

    def forward(self, x, at):
        before = self.memory[1, 2] * 1
        self.write(self.memory, x, at)
        return before + self.memory.sum((0, 1))


@pytest.mark.parametrize(
    ("write", "is_partial"),
    [
        (lambda memory, x, at: memory.__setitem__((slice(None), at), x[:, None]), True),
        (lambda memory, x, at: memory.__setitem__((slice(None), slice(1, 6, 2)), x[:, None]), True),
        (lambda memory, x, at: memory.__setitem__((at, at), x[:1]), True),
        (lambda memory, x, at: memory.copy_(memory.roll(1, 1))[:, 0].add_(x), False),
    ],
    ids=["index", "slice", "pairs", "shift"],
)
def test_a_partial_write_stores_only_its_part(write, is_partial):
    torch.manual_seed(0)
    session = graphkiln.export(model := Writing(write), (torch.randn(4, 4), torch.tensor([1])))
    for at in torch.tensor([[1], [2], [-1]]):
        assert_close(session(x := torch.randn(4, 4), at), model(x, at))
    assert any("stored_rows" in kernel.ops for kernel in graphkiln.explain(session).kernels) == is_partial


def test_state_that_shares_its_memory_is_refused():
    model = Writing(lambda memory, x, at: model.corner.add_(1))
    model.register_buffer("corner", model.memory[1])
    with pytest.raises(graphkiln.Unsupported, match="corner, which shares memory with its memory"):
        graphkiln.export(model, (torch.randn(4, 4), torch.tensor([1])))
