"""Only the parts of a tensor that are read are computed."""

import os

import numpy as np
import pytest
import torch
from differential import assert_close, check, random_array, tensor, tensor_of
from random_graphs import RandomGraph

import graphkiln
from graphkiln.ir import Graph, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.symbolic import minimum, symbol
from graphkiln.ir.verifier import verify
from graphkiln.passes.simplify import simplify
from graphkiln.passes.slices import push_down_slices


def corner(x, rng):
    for axis, size in enumerate(x.shape):
        third = size // 3
        spans = [(0, size), (0, size), (0, 1), (size - 1, 1), (0, third + 1), (size - third - 1, third + 1)]
        x = ops.narrow(x, axis, *rng.choice([*spans, (third, minimum(size - third, 2))]))
    return x


def cropped_graph(seed):
    made = RandomGraph(seed)
    outputs = [corner(x, made.rng) for x in made.values[-2:] for _ in range(made.rng.choice([1, 1, 2, 3, 10]))]
    return made, Graph(made.parameters, outputs, made.effects.tokens())


@pytest.mark.parametrize("first", range(0, int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", "150")), 50))
def test_random_crops_keep_their_values(first):
    changed = 0
    for seed in range(first, first + 50):
        graph = simplify(cropped_graph(seed)[1])
        verify(narrowed := push_down_slices(graph))
        changed += narrowed is not graph
        for sizes in ({"n": 2}, {"n": 7}):
            rng = np.random.default_rng(seed)
            arrays = [random_array(rng, tensor_of(each), sizes) for each in graph.parameters]
            results = (interpret(each, [x.copy() for x in arrays], sizes) for each in (narrowed, graph))
            for ours, expected in zip(*results, strict=True):
                assert_close(np.asarray(ours), np.asarray(expected))
    assert changed > 10


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", "150")) // 10))
def test_random_crops_compile(seed):
    made, graph = cropped_graph(seed)
    check(made.parameters, graph.outputs, made.effects, sizes=[{"n": 2}, {"n": 19}])


def test_a_last_token_takes_one_row_of_each_product():
    x, up, down = tensor(length := symbol("length"), 20), tensor(20, 30), tensor(30, 10)
    y = ops.contract("mk,kn->mn", ops.elementwise("tanh", ops.contract("mk,kn->mn", x, up)), down)
    last = ops.narrow(y, 0, length - minimum(length, 1), minimum(length, 1))
    kernels = check([x, up, down], [last], sizes=[{"length": 0}, {"length": 9}]).kernels
    assert sum(kernel.flops for kernel in kernels) == 2 * (20 * 30 + 30 * 10)


def test_projections_that_are_all_read_stay_one_product():
    x, weight = tensor(10, 20), tensor(20, 48)
    q, k, v = (ops.narrow(ops.contract("mk,kn->mn", x, weight), 1, start, 16) for start in (0, 16, 32))
    assert sum("contract" in kernel.ops for kernel in check([x, weight], [q * k + v]).kernels) == 1


@pytest.mark.cpu_only
def test_a_spectrum_costs_only_the_frequencies_that_are_kept():
    def flops(kept):
        def corners(x):
            spectrum = torch.fft.rfft2(x)
            return (spectrum[:, :kept, :kept] * spectrum[:, -kept:, :kept]).abs()

        x, compiled = torch.randn(3, 48, 48), torch.compile(corners, backend="graphkiln", dynamic=False)
        torch.testing.assert_close(compiled(x), corners(x), rtol=1e-4, atol=1e-2)
        return sum(kernel.flops for kernel in graphkiln.explain(compiled).kernels)

    assert flops(4) < flops(24) / 8
