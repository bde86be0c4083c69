"""What only the GPU's kernels and runtime can get wrong."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import error_of, kilned, launches_of
from torch.testing import assert_close

from graphkiln.frontends.torch.backend import compile_graph, compiled_parts


def test_inputs_at_odd_addresses_are_read_and_written():
    def update(x, y):
        return x.add_(y).sum()

    compiled, ours = kilned(update), torch.randn(300)
    theirs = ours.clone()
    for start in (0, 1, 4, 3, 0):
        assert_close(
            *(f(x[start : start + 64], x[200 + start : 264 + start]) for f, x in ((compiled, ours), (update, theirs)))
        )
        assert_close(ours, theirs)


def test_column_sums_are_atomic_unless_algorithms_are_deterministic():
    compiled = kilned(lambda x: x.sum(0))
    for deterministic in (False, True, False):
        torch.use_deterministic_algorithms(deterministic)
        try:
            for x in torch.randn(3, 2000, 8):  # The accumulator must be zeroed at each run.
                assert_close(compiled(x), x.double().sum(0).float(), atol=1e-4, rtol=1e-5)
        finally:
            torch.use_deterministic_algorithms(False)
    executables = compiled_parts(compiled).executables
    texts = ["".join(each["text"] for each in executable.bound.program.launches.values()) for executable in executables]
    assert ["atomic_add" in each for each in texts] == [True, False]


@pytest.mark.parametrize(("width", "launches"), [(96, 2), (9000, 3)])
def test_rows_and_columns_are_summed_in_one_pass_while_a_row_fits_in_registers(width, launches):
    def function(x):
        return (weights := x.softmax(1)), weights.sum(0)

    compiled, x = kilned(function), torch.randn(20, width)
    assert_close(compiled(x), function(x))
    assert len(launches_of(compiled)) == launches


def test_wide_indices_give_the_same_results(monkeypatch):
    from graphkiln.backends.gpu.executor import runs

    def function(x, ids):
        return F.pad(x[ids], (1, 2)).softmax(1) @ x.new_ones(43, 20), x.sum(0), x.cumsum(1)

    monkeypatch.setattr(runs, "LARGEST_NARROW_TOTAL", 0)
    inputs = torch.randn(33, 40), torch.randint(33, (21,))
    assert_close(kilned(function, dynamic=True)(*inputs), function(*inputs))


def test_an_unknown_target_is_refused():
    with pytest.raises(Exception, match="no target 'tpu'"):
        torch.compile(torch.sin, backend=compile_graph, options={"target": "tpu"})(torch.ones(2))


@pytest.mark.cuda
@pytest.mark.parametrize("dynamic", [False, True])
def test_more_than_two_to_the_31_elements(dynamic):
    x = torch.zeros(3, 1 << 30, dtype=torch.uint8)
    x[2, -5:] = 7
    flipped = kilned(lambda x: x.flip(0) + 1, dynamic=dynamic)(x)
    assert flipped[0, -6:].tolist() == [1, 8, 8, 8, 8, 8] and int(flipped[1:].max()) == 1 == int(flipped.min())


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [(64, 96, 40), (512, 512, 4096), (4096, 2048, 1024)])
def test_float32_products_are_as_accurate_as_eagers_unless_tf32_is_allowed(sizes, monkeypatch):
    compiled, (rows, columns, depth) = kilned(torch.mm), sizes
    for a, b in [(make(rows, depth), make(depth, columns)) for make in (torch.randn, torch.rand)]:
        exact = a.double() @ b.double()
        assert error_of(compiled(a, b), exact) < 3 * error_of(a @ b, exact)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-6 < error_of(compiled(a, b), exact) < 2e-3


@pytest.mark.cuda
def test_float32_products_keep_infinities_and_exact_values():
    a = torch.randn(128, 64) * torch.logspace(-30, 30, 64)
    assert torch.equal(kilned(torch.mm)(a, torch.eye(64)), a)
    a, b = torch.rand(128, 64), torch.rand(64, 64) + 0.1
    a[1, 2], a[2, 3], a[3, 4], a[4, 0] = torch.inf, -torch.inf, torch.nan, torch.finfo().max
    b[0] = 0.5
    assert_close(kilned(torch.mm)(a, b), a @ b, equal_nan=True)
