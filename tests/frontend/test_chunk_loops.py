"""Attention and the cross-entropy take memory linear in the length, whatever sizes came first."""

import functools

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, randn

pytestmark = pytest.mark.cpu_only
double = functools.partial(randn, dtype=torch.float64)


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def test_causal_grouped_attention_around_whole_chunks():
    def inputs(length):
        return double(2, 4, length, 4), double(2, 2, length, 4), double(2, 2, length, 4)

    parts = assert_matches_eager(causal, inputs, sizes=[20, 512, 513, 725], backward=True)
    assert len(parts.executables) == 1
