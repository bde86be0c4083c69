"""The generated attention kernels, and the library's."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import assert_as_accurate_as_eager, kilned, launches_of, routines_of
from torch.testing import assert_close

from graphkiln.backends.gpu.passes import selection


def attention(mask=None, causal=False):
    def attend(*tensors):
        given = mask.to(tensors[0].dtype) if mask is not None and mask.is_floating_point() else mask
        heads_first = (tensor.transpose(1, 2) for tensor in tensors)
        return F.scaled_dot_product_attention(*heads_first, given, is_causal=causal, enable_gqa=True)

    return attend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "causal", "padding", "additive"])
def test_attention_and_its_gradients_are_as_accurate_as_eagers(kind, dtype):
    leaves = [torch.randn(2, length, heads, 24) for length, heads in ((70, 2), (81, 1), (81, 1))]
    masks = {
        "padding": torch.arange(81) < torch.tensor([81, 5]).view(2, 1, 1, 1),
        "additive": torch.randn(70, 81).to(dtype),
    }
    compiled = assert_as_accurate_as_eager(attention(masks.get(kind), kind == "causal"), leaves, dtype)
    assert sum("lib.dot" in launch.get("text", "") for launch in launches_of(compiled)) == 3


@pytest.mark.parametrize("kind", ["plain", "causal", "padding", "packed", "window", "one hole"])
def test_tiles_that_hide_nothing_skip_the_mask(kind, monkeypatch):
    monkeypatch.setattr(selection, "_SHORTEST_SUMMARIZED", 0)
    queries, keys = torch.arange(200)[:, None], torch.arange(211)
    masks = {
        "padding": (keys < 140).view(1, 1, 1, -1),
        "packed": (keys <= queries) & (keys // 150 == queries // 150),
        "window": (queries - keys).abs() < 130,
        "one hole": (queries != 127) | (keys != 64),
    }
    leaves = [torch.randn(1, length, 1, 16) for length in (200, 211, 211)]
    compiled = assert_as_accurate_as_eager(attention(masks.get(kind), kind == "causal"), leaves, torch.float32)
    forward = next(launch["text"] for launch in launches_of(compiled) if "lib.dot" in launch.get("text", ""))
    assert forward.count("lib.dot") == 4


def test_attention_drops_the_same_scores_forward_and_backward():
    query, key, value = torch.randn(1, 2, 20, 16), torch.randn(1, 2, 16, 16), torch.eye(16).repeat(1, 2, 1, 1)
    kept = kilned(lambda value: F.scaled_dot_product_attention(query, key, value, dropout_p=0.5))(
        value.requires_grad_()
    )
    weights = torch.randn_like(kept)
    assert 0.35 < (kept == 0).float().mean() < 0.65
    assert_close(torch.autograd.grad(kept, value, weights)[0], kept.detach().mT @ weights)


@pytest.mark.parametrize(("causal", "key_heads"), [(False, 2), (True, 1)])
def test_the_librarys_attention_reads_packed_heads(causal, key_heads, monkeypatch):
    monkeypatch.setattr(selection, "prefers_library_attention", lambda *_: True)

    def attend(packed):
        return attention(causal=causal)(*packed.split([2, key_heads, key_heads], 2))

    compiled = assert_as_accurate_as_eager(attend, [torch.randn(2, 136, 2 + 2 * key_heads, 128)], torch.bfloat16)
    assert routines_of(compiled) == ["attention", "attention_backward"]
