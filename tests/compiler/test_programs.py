"""Compiled programs: the disk cache, overlapping calls, repeatability and other CPUs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from differential import check, run_natively, tensor

from graphkiln.backends.cpu.host import Cpu
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler import driver
from graphkiln.ir import Graph, ops
from graphkiln.ir.symbolic import symbol


def layer(rows):
    x, w = tensor(rows, 500), tensor(70, 500)
    y = ops.elementwise("erf", ops.contract("mk,nk->mn", x, w) * 0.05)
    centred = y - ops.reduce("max", y, [1], keep_axes=True)
    return Graph([x, w], [ops.reduce("add", centred, [0]), ops.contract("mn,mk->nk", centred, x)])


def inputs(seed, rows):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in ((rows, 500), (70, 500))]


def test_a_warm_cache_skips_the_pipeline_and_a_damaged_entry_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    graph, fusions = layer(20), []
    monkeypatch.setattr(driver, "assign_buffers", lambda *a, real=driver.assign_buffers: fusions.append(a) or real(*a))
    for _ in range(2):
        check(graph.parameters, graph.outputs)
    assert len(fusions) == 1
    for count, kind in enumerate(("plans", "objects"), 2):
        for entry in (tmp_path / kind).iterdir():
            entry.write_bytes(entry.read_bytes()[:-9])
        check(graph.parameters, graph.outputs)
        assert len(fusions) == count


def test_overlapping_calls_get_their_own_arenas():
    graph = layer(300)
    compiled = driver.compile_program(graph)
    expected = [run_natively(compiled, graph, inputs(seed, 300)) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda seed: run_natively(compiled, graph, inputs(seed, 300)), range(12)))
    np.testing.assert_equal(actual, expected)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    results = []
    for threads in (1, 2, 5):
        graph = layer(700)
        results.append(run_natively(driver.compile_program(graph, CpuTarget(threads=threads)), graph, inputs(0, 700)))
    np.testing.assert_equal(results[1:], results[:-1])


def test_a_wrong_number_of_addresses_is_refused():
    with pytest.raises(TypeError, match="takes 4 addresses, not 1"):
        driver.compile_program(layer(20)).bind({}).run([0])


@pytest.mark.parametrize(
    "cpu",
    [
        Cpu("x86_64-unknown-linux-gnu", "icelake-server", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl", 1 << 20),
        Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    ],
    ids=["avx512", "neon"],
)
def test_kernels_compile_for_other_cpus(cpu):
    target = CpuTarget(cpu, threads=2)
    kernel_compiler = target.kernel_compiler()
    objects = kernel_compiler.assemble(driver.plan_graph(layer(symbol("n", hint=512)), target, kernel_compiler).objects)
    assert len(objects) > 4
    assert all(code.startswith(b"\x7fELF") for code in objects.values())
