"""Each way of sorting and searching, on values that tie and on NaN."""

import pytest
import torch
from against_eager import assert_matches_eager, assert_raises_as_eager, kilned

AWKWARD = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1, -1, 2.5])


def with_ties(*shape, dtype=torch.float32):
    x = torch.where(torch.rand(shape) < 0.3, AWKWARD[torch.randint(8, shape)], (torch.randn(shape) * 9).round())
    return (x if dtype.is_floating_point else x.nan_to_num(0, 2**40, -(2**40))).to(dtype)


@pytest.mark.parametrize(("length", "dtype"), [(9, torch.float32), (70, torch.bfloat16), (300, torch.int64)])
def test_sort_is_stable(length, dtype):
    def both_ways(x):
        return x.sort(stable=True), x.t().sort(dim=0, descending=True, stable=True)

    assert_matches_eager(both_ways, lambda: [with_ties(3, length, dtype=dtype)], exact=True)


def test_sort_with_symbolic_sizes():
    assert_matches_eager(lambda x: x.sort(stable=True), lambda n: [with_ties(n // 4, n)], sizes=[9, 131], exact=True)


@pytest.mark.parametrize(("length", "count"), [(20, 3), (40, 12), (1001, 2), (1001, 10)])
def test_topk_takes_the_first_among_equals(length, count):
    x = with_ties(3, length)
    x[2] = -torch.inf  # It ties with the padding of the last chunk.
    compiled = kilned(lambda x: x.topk(count))
    expected = tuple(each[:, :count] for each in x.sort(descending=True, stable=True))
    torch.testing.assert_close(tuple(compiled(x)), expected, rtol=0, atol=0, equal_nan=True)


def test_medians_and_running_extremes():
    def function(x):
        return x.median(1), x.nanmedian(1), x.cummax(1), x.cummin(0)

    assert_matches_eager(function, lambda: [with_ties(9, 14)], exact=True)


@pytest.mark.parametrize("sizes", [None, [5, 23]])
def test_searches(sizes):
    def function(rows, x):
        ordered = rows.sort().values
        return torch.searchsorted(ordered, x), torch.bucketize(x, ordered[0], right=True), torch.isin(x, rows)

    assert_matches_eager(function, lambda n=23: [with_ties(3, n), with_ties(3, 30)], sizes=sizes, exact=True)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_its_weights(replacement):
    torch.manual_seed(0)
    weights = torch.tensor([0, 1.0, 0, 2, 5, 0])
    compiled = kilned(draw := lambda p: torch.multinomial(p, 3, replacement))
    drawn = compiled(weights.repeat(4000, 1))
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=6) / 4000, weights / 8, rtol=0, atol=0.03)
    assert set(drawn.flatten().tolist()) == {1, 3, 4}
    assert replacement or (drawn.sort().values == torch.tensor([1, 3, 4])).all()
    for bad in (-weights, weights * 0, weights / 0):
        assert_raises_as_eager(compiled, draw, lambda bad=bad: [bad.repeat(4000, 1).nan_to_num(0, torch.inf)])
