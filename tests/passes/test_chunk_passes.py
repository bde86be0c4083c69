"""Chunk loops mean the same in the interpreter and in kernels, at any number of rows."""

import numpy as np
import pytest
from differential import check, random_array, tensor

from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.library.activations import softmax
from graphkiln.ir.ops.chunks import chunk_loops
from graphkiln.ir.symbolic import symbol
from graphkiln.passes.chunking.chunks import Chunking, chunk_huge_intermediates
from graphkiln.passes.expand import expand_composites

N = symbol("n", hint=4)


def classifier():
    x, weight = tensor(N, 3, dtype=DType.F64), tensor(3, 8192, dtype=DType.F64)
    weights = softmax(ops.contract("nd,dv->nv", x, weight), 1)
    return [x, weight], [ops.contract("nv,dv->nd", weights, weight), ops.contract("nd,nv->dv", x, weights)]


def cross_attention():
    query, key = tensor(2, N, 3, dtype=DType.F64), tensor(2, 3000, 3, dtype=DType.F64)
    weights = softmax(ops.contract("bqd,bkd->bqk", query, key), 2)
    return [query, key], [ops.contract("bqk,bkd->bqd", weights, key), ops.contract("bqk,bqd->bkd", weights, query)]


@pytest.mark.parametrize(("build", "height"), [(classifier, 256), (cross_attention, 96)])
def test_rows_around_whole_chunks(build, height):
    parameters, outputs = build()
    sizes = [{"n": rows} for rows in (0, 1, height - 1, height, height + 1, 2 * height, 2 * height + 1)]
    check(parameters, outputs, sizes=sizes)
    whole = expand_composites(Graph(parameters, outputs))
    chunked = chunk_huge_intermediates(whole, Chunking())
    assert chunk_loops(chunked)
    for size in (sizes[0], sizes[-1]):
        arrays = [random_array(np.random.default_rng(0), parameter.tensor, size) for parameter in parameters]
        for ours, expected in zip(interpret(chunked, arrays, size), interpret(whole, arrays, size), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-12)
