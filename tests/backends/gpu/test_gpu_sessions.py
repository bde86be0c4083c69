"""A session runs where its inputs lie."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphkiln
from graphkiln.serving import gpu_models
from graphkiln.serving import session as sessions


@pytest.fixture(autouse=True)
def tensors_count_as_a_gpus(on_gpu, monkeypatch):
    if not on_gpu:
        monkeypatch.setattr(sessions, "gpu_of", lambda values: "cpu" if any(map(torch.is_tensor, values)) else None)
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


def test_an_output_whose_size_data_decides():
    session = graphkiln.export(lambda x: x[x > 0] * 2, torch.randn(40))
    for x in torch.randn(3, 40):
        assert_close(session(x), x[x > 0] * 2)
