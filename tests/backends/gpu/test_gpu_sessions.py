"""A session runs where its inputs lie."""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphkiln
from graphkiln.backends.gpu.executor.program import BoundGpuProgram
from graphkiln.serving import gpu_models, state
from graphkiln.serving import session as sessions
from graphkiln.serving.generation import requests


@pytest.fixture(autouse=True)
def tensors_count_as_a_gpus(on_gpu, monkeypatch):
    if not on_gpu:
        for module in sessions, state, requests:
            monkeypatch.setattr(module, "gpu_of", lambda values: "cpu" if any(map(torch.is_tensor, values)) else None)
        monkeypatch.setattr(gpu_models, "on_callers_stream", lambda device, function: function)


def test_an_exported_model_and_its_saved_file_run_at_any_batch_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5))
    model(torch.randn(4, 3, 5, 5))
    session = graphkiln.export(model.eval(), torch.randn(2, 3, 5, 5), ({0: torch.export.Dim.DYNAMIC},))
    session.save(tmp_path / "model.kiln")
    for each in (session, graphkiln.Session(tmp_path / "model.kiln")):
        for size in (2, 7, 7, 7):
            x = torch.randn(size, 5, 5, 3).permute(0, 3, 1, 2)
            assert_close(each(x), model(x).detach())
        ops = {op for kernel in graphkiln.explain(each).kernels for op in kernel.ops}
        assert "convolution" in ops and "sqrt" not in ops
        assert_close(each(x.cpu().numpy()), model(x).detach().cpu().numpy())


def test_bad_inputs_raise_and_asynchronous_runs_take_a_copy():
    model, ids = nn.Embedding(10, 4), torch.tensor([1, 9, 3])
    session = graphkiln.export(model, ids)
    with pytest.raises(ValueError, match="has dtype float32"):
        session(ids.float())
    future = session.run_async(None, {"input": ids})
    expected = model(ids).detach()
    with pytest.raises(IndexError):
        session(ids.add_(5))
    assert_close(future.result(), [expected])


def test_a_state_follows_its_calls_between_devices():
    class Notes(nn.Module):
        def forward(self, row, at):
            return self.rows.index_copy_(0, at, row).sum(0)

    (model := Notes()).register_buffer("rows", torch.zeros(5, 4))
    session = graphkiln.export(model, (torch.randn(1, 4), torch.tensor([0])))
    for number, row in enumerate(torch.randn(4, 1, 4)):
        inputs = row, torch.tensor([number])
        found = session(*(x.cpu().numpy() for x in inputs)) if number == 2 else session(*inputs)
        assert_close(torch.as_tensor(found), model(*inputs))


@pytest.mark.skipif(not os.environ.get("GRAPHKILN_SWEEP"), reason="it runs in `make sweep`")
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_generator_runs_where_its_tokens_lie(precision):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    model, ids = hf.LlamaForCausalLM(config).eval(), torch.randint(3, 80, (1, 62))
    with torch.device("cpu"):
        generator = graphkiln.Generator(model, 100, precision)
        on_cpu = generator.generate(ids.cpu().numpy(), max_new_tokens=4)
        tokens = generator.generate(ids, max_new_tokens=4)  # The cache grows on the way.
    assert tokens.device == ids.device and tokens.tolist() == on_cpu.tolist()
    assert precision or torch.equal(tokens, model.generate(ids, max_new_tokens=4))
    assert all(isinstance(bound, BoundGpuProgram) for bound in generator._programs.latest.values())


def test_an_output_whose_size_data_decides():
    session = graphkiln.export(lambda x: x[x > 0] * 2, torch.randn(40))
    for x in torch.randn(3, 40):
        assert_close(session(x), x[x > 0] * 2)
