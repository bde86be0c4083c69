"""`graphkiln.export`, against eager PyTorch."""

import pickle

import pytest
import torch
import transformers
from onnx_models import reopened
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import graphkiln


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(),
        nn.ConvTranspose2d(8, 4, 2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5),
    )  # fmt: skip
    model(torch.randn(4, 3, 8, 8))
    return model.eval()


def test_the_weights_are_a_snapshot():
    model, x = convolutional().to(memory_format=torch.channels_last), torch.randn(2, 3, 8, 8)
    session, expected = graphkiln.export(model, (x,)), model(x)
    for each in model.state_dict().values():
        each.zero_()
    assert_close(session(x), expected)
    assert_close(torch.tensor(pickle.loads(pickle.dumps(session)).run(None, {"input": x.numpy()})[0]), expected)
    with pytest.raises(graphkiln.InputError, match=r"'input' has shape \[3, 3, 8, 8\], but .* float32\[2, 3, 8, 8\]"):
        session(torch.randn(3, 3, 8, 8))


def test_a_dynamic_batch_from_an_example_of_one(tmp_path):
    model = convolutional()
    session = graphkiln.export(model, torch.randn(1, 3, 8, 8), ({0: Dim("batch", max=40)},))
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, 8, 8],
        ["batch", 5],
    ]
    for each in (session, reopened(session, tmp_path)):
        for x in (torch.randn(batch, 3, 8, 8) for batch in (1, 2, 17, 40)):
            assert_close(each(x), model(x))
        with pytest.raises(graphkiln.InputError, match=r"'input' has size 41 on axis 0 \(batch\), .* at most 40"):
            each(torch.randn(41, 3, 8, 8))


def test_a_language_model_by_keyword(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, vocab_size=99, **sizes)).eval()
    example = {"input_ids": torch.randint(0, 99, (2, 9)), "use_cache": False}
    session = graphkiln.export(model, example, {"input_ids": {0: Dim("batch"), 1: Dim.AUTO}, "use_cache": None})
    assert [each.name for each in (*session.get_inputs(), *session.get_outputs())] == ["input_ids", "logits"]
    for each in (session, reopened(session, tmp_path)):
        for ids in (torch.randint(0, 99, shape) for shape in [(1, 1), (1, 20), (3, 5)]):
            assert_close(each(input_ids=ids), model(ids).logits)


def test_derived_sizes_nested_results_and_half_precision(tmp_path):
    def function(x, y):
        x.add_(1)
        return {
            "sum": y.view(-1, 2).sum(1) + x,
            "nothing": None,
            "more": (x.mT if x.ndim > 1 else x, len(x.shape), y.shape[0]),
        }

    half = Dim("half")
    x, y = torch.randn(5).bfloat16(), torch.randn(10).bfloat16()
    session = reopened(graphkiln.export(function, (x.clone(), y), ({0: half}, {0: 2 * half})), tmp_path)
    assert [each.name for each in session.get_outputs()] == ["sum", "more_0", "more_1", "more_2"]
    before = x[:3].clone()
    total, added, rank, length = session(x[:3], y[:6])
    assert torch.equal(x[:3], before) and (rank, length) == (1, 6)
    assert torch.equal(total, function(before, y[:6])["sum"]) and torch.equal(added, before)
    with pytest.raises(graphkiln.InputError, match=r"'y' has size 7 .* expects 6, to match input 'x'"):
        session(x[:3], y[:7])


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.sin, lambda x: x * 2, (self.cell(x)[0],))
        return y[y > 0]


def test_branches_recurrence_and_sizes_from_data(tmp_path):
    session = graphkiln.export(model := Flow(), torch.randn(6, 3, 4), [{1: Dim("batch")}])
    assert session.get_outputs()[0].shape == ["output_0"] and not graphkiln.explain(session).fallbacks
    for each in (session, reopened(session, tmp_path)):
        for x in (torch.rand(6, 1, 4), -torch.rand(6, 5, 4)):
            assert_close(each(x), model(x))


def test_an_op_that_pytorch_runs_is_reported_and_cannot_be_saved(tmp_path):
    session = graphkiln.export(lambda x: torch.i0(x) + 1, x := torch.rand(7))
    assert_close(session(x), torch.i0(x) + 1)
    assert "i0" in str(graphkiln.explain(session).fallbacks[0])
    with pytest.raises(graphkiln.ModelError, match=r"run through PyTorch: aten\.i0"):
        session.save(tmp_path / "model.kiln")
    assert not list(tmp_path.iterdir())


def test_batch_norm_in_training_mode_warns():
    with pytest.warns(UserWarning, match=r"will update running_mean.*call eval"):
        graphkiln.export(nn.BatchNorm1d(3), torch.randn(2, 3))


def test_one_example_for_two_inputs():
    session = graphkiln.export(lambda a, b: a - 2 * b, (x := torch.randn(3), x))
    assert_close(session(x, y := torch.randn(3)), x - 2 * y)


def test_a_bad_index_raises():
    session = graphkiln.export(nn.Embedding(10, 4), torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        session(torch.tensor([1, 10]))


def assert_exports(model, example, dynamic_shapes, calls, folder):
    graphkiln.export(model.eval(), example, dynamic_shapes).save(folder / "model.kiln")
    session = graphkiln.Session(folder / "model.kiln")
    for call in calls:
        feed = {port.name: tensor for port, tensor in zip(session.get_inputs(), tree_leaves(call), strict=True)}
        with torch.no_grad():
            torch.testing.assert_close(session.run(None, feed), tree_leaves(model(*call)))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_recurrent_layer_takes_a_free_length(tmp_path):
    calls = [(torch.randn(2, length, 4),) for length in (7, 19, 1)]
    assert_exports(nn.LSTM(4, 5, batch_first=True), calls[0], ({1: torch.export.Dim("length")},), calls, tmp_path)


class WithPast(nn.Module):
    def forward(self, x, keys, values):
        keys, values = torch.cat([keys, x], 1), torch.cat([values, -x], 1)
        return (x @ keys.mT).softmax(-1) @ values, keys, values


def test_a_past_may_be_empty(tmp_path):
    calls = [(torch.randn(2, 3, 4), *torch.randn(2, 2, past, 4)) for past in (5, 0)]
    assert_exports(WithPast(), calls[0], (None, *[{1: torch.export.Dim.DYNAMIC}] * 2), calls, tmp_path)


class WithNativeSize(nn.Module):
    """As DINOv2, which interpolates its position embeddings for any image but a square of one size."""

    def forward(self, x):
        height, width = x.shape
        return x + 1 if (height // 2) * (width // 2) == 25 and height == width else x * 2


@pytest.mark.parametrize("example", [(10, 10), (6, 8)])
def test_sizes_that_the_model_compares_take_either_path(example, tmp_path):
    calls = [(torch.randn(shape),) for shape in (example, (10, 10), (11, 11), (10, 11), (14, 6))]
    assert_exports(WithNativeSize(), calls[0], (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),), calls, tmp_path)


class SpectralFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.randn(3, 5, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.gains)


def test_weights_may_be_complex_but_inputs_may_not(tmp_path):
    assert_exports(SpectralFilter(), call := (torch.randn(3, 8),), None, [call], tmp_path)
    with pytest.raises(graphkiln.Unsupported, match="complex"):
        graphkiln.export(lambda x: x.abs(), torch.randn(3, dtype=torch.complex64))
