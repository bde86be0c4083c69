"""Work that a contraction leaves out at run time must change nothing, NaN included."""

import os

import numpy as np
import pytest
from differential import CPUS, check, run_natively, tensor

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.driver import compile_program
from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.library.indexing import along, take
from graphkiln.ir.symbolic import symbol


def with_zeros(rng, rows, depth, dtype=np.float32):
    """Zero rows, zero stretches of the depth, and a few values astray in both."""
    x = rng.standard_normal((rows, depth)).astype(dtype)
    for axis, size in enumerate(x.shape):
        for start, stop in np.sort(rng.integers(0, size + 1, 4)).reshape(2, 2):
            x[(slice(None),) * axis + (slice(start, stop),)] = 0
    x.flat[rng.integers(0, x.size, 3)] = 1
    return x


@pytest.mark.parametrize("seed", range(18))
def test_stretches_of_zeros(seed):
    rng, dtype = np.random.default_rng(seed), DType.F64 if seed % 5 == 4 else DType.F32
    m, k, n = (int(rng.choice(sizes)) for sizes in ([6, 7, 50, 103], [16, 75, 256, 700], [5, 16, 40, 130]))
    a, b = with_zeros(rng, m, k, dtype.numpy), rng.standard_normal((k, n)).astype(dtype.numpy)
    for special in (np.nan, np.inf)[: seed // 6]:
        a.flat[rng.integers(a.size)] = special
        b[rng.integers(k, size=3), [0, n // 2, n - 1]] = special
    equation, a = ("mk,kn->mn", a) if seed % 2 else ("km,kn->mn", a.T.copy())
    nodes = [tensor(*each.shape, dtype=dtype) for each in (a, b)]
    check(nodes, [ops.contract(equation, *nodes)], cpu=CPUS[seed % 3], arrays=[a, b])


def test_the_bits_do_not_depend_on_which_rows_share_a_tile():
    rng = np.random.default_rng(0)
    arrays = [with_zeros(rng, 100, 600), rng.standard_normal((600, 48), np.float32)]
    nodes = [tensor(*each.shape) for each in arrays]
    graph = Graph(nodes, [ops.contract("mk,kn->mn", *nodes)])
    programs = (compile_program(graph, CpuTarget(threads=threads)) for threads in (1, 3, 7))
    assert len({run_natively(each, graph, arrays)[0].tobytes() for each in programs}) == 1


@pytest.mark.parametrize("seed", range(18))
def test_masked_scores(seed):
    rng = np.random.default_rng(seed)
    queries, keys, features = (int(rng.choice(each)) for each in ([6, 31, 64], [20, 64, 150], [6, 32]))
    q, k = (rng.standard_normal((2, length, features), np.float32) for length in (queries, keys))
    allowed = np.arange(keys) < rng.integers(0, keys, (2, 1, 1)) + (seed % 2) * np.arange(queries)[:, None]
    allowed[1, queries // 2, -2] = True
    for x, special in ((q, [np.nan, 1e36]), (k, [np.inf, 1e36])) if seed >= 6 else ():
        x[rng.integers(2), -rng.integers(1, 7), rng.integers(features)] = rng.choice(special)
    hidden = -np.inf if seed % 3 else np.finfo(np.float32).min
    mask = allowed if seed % 3 == 2 else np.where(allowed, 0, hidden).astype(np.float32)
    nodes = [tensor(*each.shape, dtype=DType(each.dtype.name)) for each in (q, k, mask)]
    scores = ops.contract("bqd,bkd->bqk", *nodes[:2]) * 0.25
    scores = ops.select(nodes[2], scores, -np.inf) if seed % 3 == 2 else scores + nodes[2]
    # The tolerance follows the largest result, which this keeps small.
    squashed = ops.select(scores.equals(hidden), 2, ops.elementwise("tanh", scores * 0.1))
    check(nodes, [squashed], cpu=CPUS[seed // 2 % 3], arrays=[q, k, mask])


def test_masked_scores_of_any_length():
    length = symbol("n")
    q, k = tensor(3, length, 16), tensor(3, length, 16)
    rows, columns = (ops.iota((3, length, length), axis) for axis in (1, 2))
    scores = ops.select(columns <= rows, ops.contract("bqd,bkd->bqk", q, k), -np.inf)
    check([q, k], [scores], sizes=[{"n": n} for n in (0, 1, 5, 6, 17, 200)])


@pytest.mark.parametrize("seed", range(300 if os.environ.get("GRAPHKILN_SWEEP") else 6))
def test_ragged_batches(seed):
    rng, dtype = np.random.default_rng(seed), [DType.F32, DType.BF16][seed % 2]
    rows, depth, columns = (int(rng.choice(pool)) for pool in ([5, 37, 400, 700], [7, 64, 700], [9, 64, 150]))
    height = symbol("n") if seed % 3 == 2 else rows
    nodes = [tensor(4, height, size, dtype=dtype) for size in (depth, columns)] + [
        tensor(3, depth, columns, dtype=dtype)
    ]
    x, y, matrices, owners, lengths = nodes = [*nodes, tensor(4, dtype=DType.I64), tensor(4, dtype=DType.I64)]
    arrays = [
        rng.standard_normal(shape).astype(dtype.numpy)
        for shape in ((4, rows, depth), (4, rows, columns), matrices.shape)
    ]
    arrays += [rng.integers(0, 3, 4), np.array([-1, rng.integers(rows), rng.integers(rows), rows + 3])]
    arrays[0][0] = arrays[1][1, -1] = np.nan  # past the ends

    def masked(blocks):
        return ops.select(ops.iota(blocks.shape, 1) < along(lengths, 0, 3), blocks, 0)

    def product(equation, a, b):
        return ops.contract(equation, ops.cast(a, DType.F32), ops.cast(b, DType.F32))

    outputs = [
        masked(product("bmk,bkn->bmn", x, take(matrices, owners, 0))) + 1,
        product("bmk,bmn->bkn", masked(x), masked(y)),
        product("bmk,bmn->bkn", masked(x), y),  # Zero times NaN must show.
    ]
    check(nodes, outputs, sizes=[{"n": rows}], cpu=CPUS[seed // 2 % 3], arrays=arrays)
