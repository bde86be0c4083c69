"""Attention that is long enough to run in blocks."""

import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, randn

double = functools.partial(randn, dtype=torch.float64)


def flops(parts):
    return sum(kernel.flops for kernel in parts.executables[0].bound.kernels)


def attend(mask):
    def attention(query, key, value):
        queries, keys = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
        options = {"is_causal": True} if mask is None else {"attn_mask": mask(queries, keys)}
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

    return attention


@pytest.mark.parametrize(
    ("mask", "skips"),
    [
        (None, True),
        (lambda q, k: k <= q, True),
        (lambda q, k: (q + 1 > k) & (k % 7 != 3), True),
        (lambda q, k: torch.where(k > q, -torch.inf, 0.0).double(), True),
        (lambda q, k: k <= q + 1, False),
        (lambda q, k: (k <= q) | (k % 7 == 3), False),
        (lambda q, k: k >= q, False),
    ],
)
def test_only_provably_hidden_keys_are_skipped(mask, skips):
    def inputs():
        return double(1, 4, 150, 8), double(1, 2, 170, 8), double(1, 2, 170, 8)

    parts = assert_matches_eager(attend(mask), inputs, backward=True)
    assert (flops(parts) < 7 * 2 * 4 * 150 * 170 * 8) == skips


@pytest.mark.parametrize("mask", [None, lambda q, k: (q + k) % 3 > 0])
def test_long_sequences(mask):
    assert_matches_eager(attend(mask), lambda: [double(1, 2, 1100, 4) for _ in range(3)], "compiled", backward=True)


@pytest.mark.cpu_only  # A GPU has no attention kernel for float64.
def test_hand_written_attention_keeps_no_scores():
    def layers(x, weight):
        for _ in range(6):
            y = (x @ weight).view(2, 96, 4, 8).transpose(1, 2)
            x = x + ((y @ y.mT / 8).softmax(-1) @ y).transpose(1, 2).flatten(2) / 4
        return x

    parts = assert_matches_eager(layers, lambda: (double(2, 96, 32), double(32, 32) / 8), backward=True)
    assert parts.executables[0].bound.arena_bytes < 3 * 2 * 4 * 96 * 96 * 8


@pytest.mark.parametrize("special", [1.0, torch.nan, torch.inf])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_padding_hides_no_more_than_in_eager(special, operand):
    def inputs():
        tensors = [torch.randn(3, 2, 70, 16, dtype=torch.float64) for _ in range(3)]
        tensors[operand][1, 0, 66, 3] = special
        mask = torch.arange(70) < torch.tensor([70, 21, 40]).view(3, 1, 1, 1)
        return [*(each.requires_grad_() for each in tensors), mask]

    assert_matches_eager(F.scaled_dot_product_attention, inputs, backward=True)
