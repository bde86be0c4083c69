"""Sizes with a fractional factor stay symbolic, and equal Python's arithmetic on doubles."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_eager import kilned
from torch.export import Dim
from torch.testing import assert_close

import graphkiln
from graphkiln.ir.scaled_sizes import scaled
from graphkiln.ir.symbolic import evaluate, symbol

LENGTHS = 20, 21, 30, 47, 50, 90, 100, 170


def test_products_and_quotients_round_as_doubles_do():
    generator = random.Random(0)
    factors = [0.5, 1.5, 1 / 3, 0.3, 0.7, 0.29, 1.1, 0.1 * 3, 2**-0.5, math.pi, 1e-9]
    factors += [generator.randint(1, 300) / generator.randint(1, 100) for _ in range(30)]
    for factor in factors:
        for ratio, apply in ((Fraction(factor), np.multiply), (1 / Fraction(factor), np.divide)):
            floor, ceiling, limit, _ = scaled(symbol("n"), ratio)
            step = ratio.limit_denominator(2**24).denominator
            multiples = [step * generator.randint(0, limit // step) for _ in range(500)]
            sizes = np.array([*range(min(limit, 5000)), *multiples, limit])
            assert (evaluate(floor, {"n": sizes}) == np.floor(apply(sizes, factor))).all(), factor
            assert (evaluate(ceiling, {"n": sizes}) == np.ceil(apply(sizes, factor))).all(), factor


def resized(x):
    modes = ("nearest", 0.5), ("linear", 1.5), ("nearest-exact", 1 / 3), ("nearest", 0.7), ("linear", 1.1)
    results = [F.interpolate(x, scale_factor=factor, mode=mode) for mode, factor in modes]
    return [*results, F.interpolate(x, scale_factor=0.3, recompute_scale_factor=True)]


def sliced(x):
    n = x.shape[-1]
    sizes = int(n * 0.75), math.ceil(n / 3), int(n * 0.7), round(n * 0.25), math.floor((n - 3) / 3 + 1)
    return [x[..., :size] * 2 for size in (*sizes, int(n / 1.1), int(n * 0.5 + 0.5))]


@pytest.mark.parametrize("function", [resized, sliced])
def test_eight_lengths_take_two_compilations(function):
    compiled = kilned(function)
    for length in LENGTHS:
        assert_close(compiled(x := torch.randn(2, 3, length)), function(x), atol=1e-4, rtol=0)
    assert graphkiln.explain(compiled).compilations == 2


@pytest.mark.parametrize("function", [resized, sliced])
def test_an_export_serves_every_length(function, tmp_path):
    graphkiln.export(function, torch.zeros(2, 3, 40), [{2: Dim("length")}]).save(tmp_path / "model.kiln")
    session = graphkiln.Session(tmp_path / "model.kiln")
    for length in LENGTHS:
        assert_close(list(session(x := torch.randn(2, 3, length))), function(x), atol=1e-4, rtol=0)


def test_gradients_of_a_halved_image():
    def halved(x):
        return F.interpolate(x, scale_factor=0.5, mode="bilinear").square().sum()

    compiled = kilned(halved, dynamic=True)
    for shape in ((9, 12), (14, 7), (20, 31)):
        x = torch.randn(2, 3, *shape, requires_grad=True)
        assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(halved(x), x))
    assert graphkiln.explain(compiled).compilations <= 2


def test_a_chain_of_products_rounds_at_each():
    def count(x):
        return x.new_ones(int(x.shape[0] * 0.7 * 10)).sum()

    compiled = kilned(count, dynamic=True)
    for length in (4, 3, 6):
        assert compiled(x := torch.ones(length)) == count(x)


def test_a_length_that_is_padded_to_whole_blocks_is_exported():
    class Blocks(torch.nn.Module):
        def forward(self, x):
            padded = F.pad(x, (0, -x.shape[1] % 8))
            return padded.reshape(2, padded.shape[1] // 8, -1).sum(2)

    session = graphkiln.export(Blocks(), (torch.randn(2, 21),), ({1: Dim.AUTO},))
    for length in (21, 17, 30, 47):
        assert_close(session(x := torch.randn(2, length)), Blocks()(x))
