"""These tests run in Triton's interpreter, or with `--target cuda` on a GPU."""

import pytest
import torch


@pytest.fixture
def on_gpu(request):
    return request.config.option.target == "cuda"


@pytest.fixture(autouse=True)
def real_gpu_only(request, on_gpu):
    torch.manual_seed(0)
    if request.node.get_closest_marker("cuda") and not on_gpu:
        pytest.skip("needs an NVIDIA GPU: run `make test-gpu`")
