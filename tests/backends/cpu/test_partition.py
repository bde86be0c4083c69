"""One program on any number of threads: how its launches are cut, and that no bit depends on it."""

from dataclasses import replace

import numpy as np
import pytest
from differential import assert_close, before_guard_page, random_array, run_natively, tensor

from graphkiln.backends.cpu.executor.partition import chunk_count
from graphkiln.backends.cpu.host import host_cpu
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler import driver
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.symbolic import symbol

N = symbol("n", low=1, hint=128)


def launches_by_threads(inputs, outputs, weights=(), sizes=None, counts=(1, 2, 5, 16, 48), cpu=None):
    """Checks the results at each count, against the interpreter's and against each other's bits."""
    graph, rng, sizes = Graph([*weights, *inputs], outputs), np.random.default_rng(0), sizes or {}
    arrays = [before_guard_page(random_array(rng, node.tensor, sizes)) for node in graph.parameters]
    frozen = FrozenProgram(graph, dict(zip(weights, arrays, strict=False)), cpu and CpuTarget(cpu))
    results, launches = [], {}
    for threads in counts:
        frozen.program.threads = threads
        results.append(run_natively(frozen, graph, arrays[len(weights) :], sizes))
        bound = frozen.bind(sizes)
        launches[threads] = [launch for launch, _ in bound._tasks(bound._size, threads).pieces]
    for ours, reference in zip(results[0], interpret(graph, arrays, sizes), strict=True):
        assert_close(ours, np.asarray(reference))
    assert len({b"".join(array.tobytes() for array in result) for result in results}) == 1
    return launches


def softmax(x):
    exponentials = ops.elementwise("exp", x - ops.reduce("max", x, [2], keep_axes=True))
    return exponentials / ops.reduce("add", exponentials, [2], keep_axes=True)


def attention(heads, queries, keys, mix="hqk,hkd->hqd"):
    query, key, value = tensor(heads, queries, 64), tensor(heads, keys, 64), tensor(heads, keys, 64)
    weights = softmax(ops.contract("hqd,hkd->hqk", query, key) * 0.125)
    return [query, key, value], [ops.contract(mix, weights, value)]


@pytest.mark.parametrize(("heads", "length", "n"), [(3, 197, 0), (12, 128, 0), (2, N, 301), (6, N, 97)])
def test_attention_is_cut_into_query_blocks(heads, length, n):
    launches = launches_by_threads(*attention(heads, length, length), sizes={"n": n} if n else {})
    assert launches[1][0].parts == 1
    for threads in (5, 16):
        assert len((launch := launches[threads][0]).calls) == 3
        assert launch.chunks >= 0.75 * threads


def test_a_group_that_sums_over_its_rows_is_never_cut_between_them():
    launches = launches_by_threads(*attention(2, 200, 200, mix="hqk,hqd->hkd"))
    assert [len(launch.calls) for launch in launches[2]] == [3]
    assert [(len(launch.calls), launch.parts) for launch in launches[16]] == [(1, 1)] * 3
    assert min(launch.chunks for launch in launches[16]) >= 12


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "cpu"),
    [
        (4, 3072, 192, DType.F32, None),
        (13, 2500, 70, DType.F32, None),
        (N, 4000, 130, DType.F32, None),
        (5, 3000, 70, DType.F64, None),
        (4, 7001, 128, DType.BF16, replace(host_cpu().limited_to("avx2"), modelled=("vdpbf16ps",))),
    ],
)
def test_a_deep_product_with_few_blocks_is_split_along_its_depth(rows, depth, columns, dtype, cpu):
    x, weight, bias = tensor(rows, depth, dtype=dtype), tensor(columns, depth, dtype=dtype), tensor(columns)
    product = ops.contract("mk,nk->mn", ops.cast(x, dtype.widened), ops.cast(weight, dtype.widened))
    result = product + ops.cast(bias, product.dtype)
    launches = launches_by_threads([x], [result], [weight, bias], {"n": 3}, cpu=cpu)
    assert len(launches[1]) == 1
    passes, adding = launches[48]
    assert passes.chunks > adding.tiles


@pytest.mark.parametrize("equation", ["mk,nk->mn", "km,kn->mn"])
@pytest.mark.parametrize(("rows", "n"), [(101, 0), (400, 0), (N, 37), (N, 1700)])
def test_blocks_follow_the_threads_and_the_calls_size(equation, rows, n):
    extents = {"m": rows, "n": 330, "k": 350}
    a, b = (tensor(*map(extents.get, term)) for term in equation.partition("->")[0].split(","))
    launches = launches_by_threads([a, b], [ops.contract(equation, a, b)], sizes={"n": n})
    assert all(launches[threads][-1].chunks >= 0.75 * threads for threads in (2, 5, 16))


def test_a_cache_serves_any_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    graph = Graph(*attention(3, 100, 100))
    programs = [driver.compile_program(graph, CpuTarget(threads=threads)) for threads in (2, 1, 64)]
    assert [(program.origin.was_cached, program.threads) for program in programs] == [(False, 2), (True, 1), (True, 64)]


@pytest.mark.parametrize(
    ("cycles", "threads", "expected"),
    [(2000, 16, 1), (4000, 2, 2), (10_000, 16, 6), (40_000, 64, 20), (10**8, 16, 128), (10**8, 1, 1)],
)
def test_a_launch_takes_only_the_threads_that_repay_it(cycles, threads, expected):
    assert chunk_count(1000, cycles, threads) == expected
