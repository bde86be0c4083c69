import pytest
import torch

from graphkiln.serving import session as sessions


@pytest.fixture(params=["step", "compile", "session", "step-triton", "compile-triton", "session-triton"])
def way(request, monkeypatch):
    """A session takes the GPU's pipeline for tensors that lie on one, so here all tensors count as such."""
    if request.param == "session-triton":
        monkeypatch.setattr(sessions, "gpu_of", lambda values: "cpu" if any(map(torch.is_tensor, values)) else None)
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
