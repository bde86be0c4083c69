"""Grouped matrix multiplications, triangular solves and histograms."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, randn


def ends_of(rows, groups):
    """One group is empty."""
    ends = torch.randint(rows + 1, (groups,)).sort().values.int()
    ends[1], ends[-1] = ends[0], rows
    return ends


@pytest.mark.parametrize("route, transposed", [("traced", False), ("traced", True), ("compiled", True)])
def test_the_experts_of_transformers(route, transposed):
    pytest.importorskip("transformers.integrations.moe")

    def experts(x, weight, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weight.mT if transposed else weight, ends - ends // 9)

    def inputs(rows):
        weight = torch.randn((5, 17, 24) if transposed else (5, 24, 17), requires_grad=True)
        return torch.randn(rows, 24, requires_grad=True), weight, ends_of(rows, 5)

    assert_matches_eager(experts, inputs, route, sizes=[900, 3, 70], backward=True, rtol=1e-4, atol=1e-4)


def test_grouped_mm_in_bfloat16():
    def inputs():
        x, weight = (torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in ((40, 16), (4, 8, 16)))
        return x, weight, ends_of(40, 4)

    assert_matches_eager(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends), inputs, backward=True)


def test_offsets_that_fall_are_an_error():
    x, weight = torch.ones(8, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
    with pytest.raises(RuntimeError, match="must rise"):
        Traced(lambda x, w, ends: F.grouped_mm(x, w, offs=ends))(x, weight, torch.tensor([6, 2]).int())


@pytest.mark.parametrize(
    "order, upper, left, unit, dtype",
    [
        (1, False, True, False, torch.float32),
        (11, True, False, False, torch.float64),
        (64, False, True, True, torch.float32),
    ],
)
def test_triangular_solves(order, upper, left, unit, dtype):
    def inputs(batch):
        matrices = torch.randn(batch, 1, order, order, dtype=dtype) / order + torch.eye(order)
        return matrices.requires_grad_(), torch.randn(
            2, *(order, 5)[:: 1 if left else -1], dtype=dtype
        ).requires_grad_()

    def solve(a, b):
        unread = torch.ones(order, order).bool().tril(-1) if upper else torch.ones(order, order).bool().triu(1)
        a = a.reshape(-1, 1, order, order).masked_fill(unread, torch.nan)
        return torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unit)

    assert_matches_eager(solve, inputs, sizes=[3, 6], backward=True)


def test_a_large_triangular_solve_is_one_host_call():
    def solve(a, b):
        return torch.linalg.solve_triangular(a / 200, b, upper=True, unitriangular=True)

    assert_matches_eager(
        solve, lambda: (randn(200, 200), randn(200, 1)), fallbacks=["aten.linalg_solve_triangular.default"]
    )


def test_histograms():
    def histograms(x):
        whole = (x * 3).round()
        return x.histc(7, -1, 1.3), x.histc(5), whole.histc(8, 0, 7), (x * 0).histc(3), x.log().histc(4, -2, 0)

    assert_matches_eager(histograms, lambda count: (torch.randn(count),), sizes=[300, 2], exact=True)
