"""These tests run in Triton's interpreter, or with `--target cuda` on a GPU."""

import pytest
import torch

from graphkiln.backends.gpu.target import gpu_target
from graphkiln.compiler import driver


@pytest.fixture
def on_gpu(request):
    return request.config.option.target == "cuda"


@pytest.fixture(autouse=True)
def real_gpu_only(request, on_gpu):
    torch.manual_seed(0)
    if request.node.get_closest_marker("cuda") and not on_gpu:
        pytest.skip("needs an NVIDIA GPU: run `make test-gpu`")


@pytest.fixture
def gpu_pipeline(on_gpu, monkeypatch):
    """Sends `differential.check` through the GPU target."""
    monkeypatch.setattr(driver, "CpuTarget", lambda: gpu_target(0 if on_gpu else None))
