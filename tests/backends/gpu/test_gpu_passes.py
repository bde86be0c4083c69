"""The GPU target's own rewrites: padding, one-pass variance, pointwise convolutions, fused updates and chunk loops."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import TRITON, assert_as_accurate_as_eager, kilned, launches_of, routines_of
from torch import nn
from torch.testing import assert_close
from twins import ADAMW, Twins

from graphkiln.backends.gpu import preferences, target
from graphkiln.backends.gpu.passes import padding
from graphkiln.passes.chunking.chunks import Chunking

LABELS = [0, 516, 3, -100, 77, 515, 9]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "head",
    [
        lambda logits: F.cross_entropy(logits, torch.tensor(LABELS), label_smoothing=0.1, reduction="none"),
        lambda logits: (logits - 50).softmax(-1),
        lambda logits: (1 / logits.exp()).mean(-1) + logits.amin(-1) + logits.sum(0)[:7] + logits[:, -1],
    ],
    ids=["cross-entropy", "softmax", "sums"],
)
def test_padded_columns_reach_no_result(head, dtype, monkeypatch):
    monkeypatch.setattr(padding, "_FEWEST_MULTIPLY_ADDS", 0)
    leaves = torch.randn(7, 16), torch.randn(517, 16) / 4, torch.randn(517)
    compiled = assert_as_accurate_as_eager(lambda *x: head(F.linear(*x)), leaves, dtype)
    assert any("576" in launch["text"] for launch in launches_of(compiled))


def test_an_infinite_input_makes_no_nan_in_a_padded_step(monkeypatch):
    monkeypatch.setattr(padding, "_FEWEST_MULTIPLY_ADDS", 0)
    x, first, second = torch.rand(7, 16), torch.rand(16, 517) + 1, torch.rand(517, 16) + 1
    x[2, 3] = torch.inf
    assert_close(kilned(lambda x: (x @ first) @ second)(x), (x @ first) @ second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (100, 1), (3.3, 0)])
def test_a_batch_norms_sums_take_one_pass_and_do_not_cancel(mean, deviation, dtype):
    def statistics(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[2]

    x = (mean + deviation * torch.randn(700, 8)).to(dtype)
    compiled = kilned(statistics)
    assert_close(compiled(x).double(), statistics(x.double()), rtol=max(1e-5, torch.finfo(dtype).eps / 2), atol=0)
    assert sum("atomic_add" in launch["text"] for launch in launches_of(compiled)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("taps", "stride", "calls"), [(1, 1, []), (1, 2, []), ((1, 3), (2, 3), ["convolution_input_gradient"])]
)
def test_windows_that_never_overlap_are_one_product(taps, stride, calls, dtype):
    leaves = torch.randn(2, 5, 7, 10), nn.Conv2d(5, 6, taps).weight.detach(), torch.randn(6)
    compiled = assert_as_accurate_as_eager(partial(F.conv2d, stride=stride), leaves, dtype)
    assert routines_of(compiled) == calls


def test_a_large_weights_update_is_the_epilogue_of_its_gradient(monkeypatch):
    monkeypatch.setattr(preferences, "_UPDATED_FOR_EACH_MULTIPROCESSOR", 1)
    layers = [layer for _ in range(4) for layer in (nn.Linear(24, 24, bias=False), nn.Tanh())]
    twins = Twins(nn.Sequential(*layers), partial(ADAMW, eps=1e-3), **TRITON)
    twins.train(3, lambda: (torch.randn(10, 24), torch.randint(24, (10,))))
    assert sum(kernel.ops.count("contract") for kernel in twins.report.kernels if "sqrt" in kernel.ops) == 4
    before = twins.state()
    with pytest.raises(IndexError):
        twins.step(torch.randn(10, 24), torch.full((10,), 24))
    assert_close(twins.state(), before, rtol=0, atol=0)


def test_logits_take_one_chunks_memory_whatever_batch_came_first(monkeypatch):
    monkeypatch.setattr(target, "_CHUNKING", Chunking(1 << 10, 128, 2))
    twins = Twins(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2048)), **TRITON)
    for rows in (40, 41, 260):
        twins.check(torch.randn(rows, 8), torch.randint(2048, (rows,)))
    bound = twins.step._whole.latest.bound
    assert twins.report.compilations == 2
    assert bound.program.bind(dict.fromkeys(bound.sizes, 8192)).arena_bytes < 8192 * 2048 * 4 / 8
