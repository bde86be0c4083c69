"""Steps under bfloat16 autocast, and steps of bfloat16 models."""

import copy

import pytest
import torch
from torch import nn
from twins import classify

import graphkiln


def encoder():
    layers = (nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True) for _ in range(3))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(33 * 64, 10)), torch.randn(16, 33, 64)


def convolutions():
    blocks = ((nn.Conv2d(width, 48, 3, padding=1), nn.BatchNorm2d(48), nn.SiLU()) for width in (3, *[48] * 7))
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10)), torch.randn(16, 3, 12, 12)


def gradient(model, x, labels, autocast, compiled=False):
    """Also gives the step. A compiled gradient is read from the momentum, which starts as a copy of it."""
    model, step = copy.deepcopy(model), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)

    def loss_fn(x, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return classify(model, x, labels)

    if compiled:
        (step := graphkiln.train_step(loss_fn, optimizer, strict=True))(x, labels)
    else:
        loss_fn(x, labels).backward()
        optimizer.step()
    return torch.cat([optimizer.state[weight]["momentum_buffer"].flatten() for weight in model.parameters()]), step


@pytest.mark.parametrize("build", [encoder, convolutions])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16 model"])
def test_gradients_are_about_as_accurate_as_eagers(build, autocast):
    torch.manual_seed(0)
    (model, x), labels = build(), torch.randint(10, (16,))
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    exact, _ = gradient(copy.deepcopy(model).double(), x.double(), labels, autocast=False)
    (ours, _), (eagers, _) = (gradient(model, x, labels, autocast, compiled) for compiled in (True, False))
    assert (ours - exact).norm() < 1.5 * (eagers - exact).norm()


@pytest.mark.parametrize("build", [encoder, convolutions])
def test_autocast_saves_16_bit_activations_and_no_copy_of_a_weight(build):
    (model, x), labels = build(), torch.randint(10, (16,))
    narrow, wide = (graphkiln.explain(gradient(model, x, labels, on, compiled=True)[1]) for on in (True, False))
    assert narrow.arena_bytes < 0.7 * wide.arena_bytes
    matrices = {6 * weight.numel() for weight in model.parameters() if weight.ndim > 1}
    assert not [kernel for kernel in narrow.kernels if kernel.ops == ("cast",) and kernel.bytes_moved in matrices]
