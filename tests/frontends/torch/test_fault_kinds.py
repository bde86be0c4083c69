"""Faults that users of other compilers have met. Each kind has more programs in the tests of its ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, assert_raises_as_eager, kilned, randn
from torch import nn

import graphkiln

LENGTHS = [7, 8, 9, 16, 33]


def squares(n):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-5, 6, (n, n)).float(), torch.randint(-5, 6, (n, n)).float()


def specials(n):
    largest = torch.finfo().max
    x = torch.tensor([0.0, -0.0, 1, math.inf, -math.inf, math.nan, largest, -largest, 1e-45, 0.1, 3]).repeat(n)
    return (x[torch.randperm(len(x))],)


def one_nan_in_each_lane(n):
    return (torch.rand(n + 1, n).fill_diagonal_(math.nan) + 0.5,)


def unusual_strides(n):
    wide = torch.randint(-5, 6, (n + 2, 2 * n + 1)).float()
    return wide[1:-1, 1::2], torch.randint(-5, 6, (n, n)).float().t(), wide[0, n + 1 :].clone().expand(n, n)


def whole_numbers(n):
    return torch.randint(100, 256, (n, n), dtype=torch.uint8), torch.randint(2**40, 2**50, (n,))


def negative_images(n):
    return (-torch.randint(1, 9, (2, 3, n, n)).float(),)


def results_that_equal_an_input_or_each_other(x, y):
    same = [x - 0, x / 1, x**1, --x, torch.cat([x]), F.pad(x, (0, 0)), x.roll(0, 0), x.repeat(1, 1), x.double().float()]  # noqa: B002
    return same, x.flip(0).flip(0), x[None].amax(0), y + 1, y + 1, torch.zeros_like(y), torch.zeros_like(y)


def copies_that_are_needed(x, y):
    x[:, 1:] = x[:, :-1].clone()
    x.copy_(x.t().clone())
    y.copy_(y.flip(1))
    y[0], y[-1] = y[-1].clone(), y[0].clone()
    y.add_(y.roll(1, 0))


def reads_before_writes(x, y):
    total, old = x.sum(0), y.clone()
    y.copy_(x)
    x.copy_(old)
    x.copy_(x @ y)
    y.sub_(y[0].clone())
    return total, old[1:] * 2


def reads_through_strides(sliced, transposed, expanded):
    return sliced @ transposed, expanded @ sliced, sliced.cumsum(0), expanded.sum(0), torch.cat([sliced, transposed])


def logical_positions(sliced, transposed, expanded):
    pooled = F.max_pool2d(transposed[None], 2, return_indices=True)[1]
    return sliced.argmax(), transposed.argmin(), expanded.argmax(0), transposed.flip(0).max(1)[1], pooled


def nans_win(x):
    reduced = x.amax(1), x.amin(0), x.argmax(1), x.argmin(0), x.max(0), F.max_pool2d(x[None], 2)
    return reduced, x.relu(), x.clamp(0.7, 1.2), F.hardtanh(x), x.minimum(x.flip(1)), torch.ones(()).clamp(x, x)


def false_identities(x):
    cancelled = x / x, x + 1e30 - 1e30, x * 2 / 2, x / 3 * 3, 1 / (1 / x), -(x - 1), -x + 0, x * -0.0, x.sqrt() ** 2 > 2
    return (
        cancelled,
        x == x,
        ~(x < 1),
        (x[:, None] @ torch.zeros(1, 3)).isnan(),
        torch.where(x > 0, x, 0),
        (x + x) * 0.5,
    )


def floor_divisions(x, y):
    tenths, constant = y.abs() * 0.1 + 0.1, torch.ones(3, dtype=torch.float64) // 0.1
    return x // tenths, torch.div(x, -0.1, rounding_mode="floor"), x.double() // 0.1, 1 // tenths, constant


def negative_index_arithmetic(x, y):
    n = x.shape[0]
    counted = torch.arange(-n, n) // 3, torch.arange(-n, n) % 4, x + (3 - 2 * n) // 4
    return counted, x.t()[1:].flip(0, 1).repeat(2, 3)[:, ::2] + 0, y.roll((-3, -2 * n - 1), (0, 1)).flatten().flip(0)


def narrow_integers(small, large):
    signed, counted = small.to(torch.int8), torch.arange(small.numel()).to(torch.uint8)
    wrapped = (small + small).float(), (-small).long(), (small << 1) // 3, (signed @ signed).int(), (counted * 9).sum()
    return wrapped, small.sum(0, dtype=torch.uint8) / 2, (small + 200) > small, (large.int() * 77).long()


def chains_of_casts(small, large):
    thirds = small / 3
    rounded = (
        large.float().long(),
        large.int().long(),
        large.double().float().double(),
        (small.int() << 8).byte().bool(),
    )
    return rounded, thirds.bfloat16().float().amax(0), thirds.half().double().sum(1), thirds.int().float()


def padding_before_windows(x):
    padded, ones = F.pad(x, (1, 1, 1, 1)), torch.ones(2, 3, 3, 3)
    pooled = F.max_pool2d(padded, 3, 1), F.max_pool2d(padded, 2, 2, 1), F.avg_pool2d(padded, 2, 2, 0, False, False)
    return pooled, F.conv2d(F.pad(x, (1, 1, 1, 1), value=2), ones), F.conv2d(padded + 1, ones, padding=1)


def duplicate_targets(x, y):
    rows = (y[0] > 0).long()
    scattered = x.scatter_add(1, (y > 0).long(), y), x.scatter_reduce(0, (y > 2).long(), y, "amax", include_self=False)
    x.index_put_((rows, rows), y[1], accumulate=True)
    return scattered, x.index_add(0, rows, y)


EXACT = {
    results_that_equal_an_input_or_each_other: squares,
    copies_that_are_needed: squares,
    reads_before_writes: squares,
    reads_through_strides: unusual_strides,
    logical_positions: unusual_strides,
    nans_win: one_nan_in_each_lane,
    false_identities: specials,
    floor_divisions: squares,
    negative_index_arithmetic: squares,
    narrow_integers: whole_numbers,
    chains_of_casts: whole_numbers,
    padding_before_windows: negative_images,
    duplicate_targets: squares,
}


@pytest.mark.parametrize("function", EXACT)
def test_bit_for_bit_around_the_vector_width(function):
    assert_matches_eager(function, EXACT[function], sizes=LENGTHS, exact=True)


def test_copies_that_are_needed_when_threads_share_the_work():
    assert_matches_eager(copies_that_are_needed, lambda: squares(600), "compiled", exact=True)


@pytest.mark.parametrize("views", [lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[:3], x[0].expand(3, 9))])
def test_an_input_sees_a_write_to_another_that_overlaps_it(views):
    def update(written, read):
        before = read * 2
        written.mul_(3)
        return before, read + 1

    compiled = kilned(update, strict=False)
    for _ in range(3):
        ours = torch.randn(9, 9)
        theirs = ours.clone()
        torch.testing.assert_close((compiled(*views(ours)), ours), (update(*views(theirs)), theirs))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_no_division_traps(dtype):
    def divisions(x, y):
        return x.div(y, rounding_mode="trunc"), x // -1, x.fmod(y), x % -1

    smallest = torch.full((9,), torch.iinfo(dtype).min, dtype=dtype)
    results = Traced(divisions)(smallest, torch.full_like(smallest, -1))
    torch.testing.assert_close(results, [smallest, smallest, smallest * 0, smallest * 0])
    for function in (lambda x: x // 0, lambda x: x.fmod(x * 0), lambda x: torch.where(x != 0, 7 // x, 0)):
        assert_raises_as_eager(Traced(function), function, lambda: (torch.arange(9).to(dtype),))


def test_sums_of_narrow_types_accumulate_wide_in_any_direction():
    def totals(x, flags):
        scattered = x[:1].index_add(0, flags.long() - 1, x) - 1
        return x.sum(0), x.t().mean(1), x.t() @ x, scattered, F.avg_pool2d(x[None], (10_000, 1)), flags.sum()

    results = Traced(totals)(torch.ones(10_000, 9).half(), torch.ones(10_000, dtype=torch.bool))
    assert [each.unique().item() for each in results] == [10_000, 1, 10_000, 10_000, 1, 10_000]


@pytest.mark.parametrize("rows", [4, 5000])
def test_no_normalisation_cancels(rows):
    def spreads(x):
        normalized = (
            F.batch_norm(x, None, None, training=True),
            F.group_norm(x.t()[None], 3),
            F.instance_norm(x.t()[None]),
        )
        return [x.var(0), x.std(), *normalized]

    x = 40_000 + torch.arange(rows * 9.0).view(rows, 9) % 4
    expected = [each.float() for each in spreads(x.double())]
    torch.testing.assert_close(Traced(spreads)(x), expected, rtol=0, atol=2**-7)  # The inputs' spacing is 2^-8.


def test_equal_draws_are_not_merged():
    def draws(x):
        pairs = [lambda: torch.randn(64), lambda: torch.randint(99, (64,)), x.bernoulli, lambda: F.dropout(x)]
        return [draw() != draw() for draw in pairs], torch.rand_like(x[:1].expand(64)).diff() != 0

    different, neighbours = kilned(draws)(torch.full((64,), 0.5))
    assert all(each.sum() > 16 for each in (*different, neighbours))


def test_state_that_starts_as_a_constant_is_not_folded():
    total, norm = torch.zeros(()), nn.BatchNorm1d(2, momentum=0.5)

    def count(x):
        total.add_(1)
        return norm(x).detach() * 0 + total + norm.num_batches_tracked

    compiled = kilned(count)
    assert [compiled(torch.full((3, 2), 8.0))[0, 0].item() for _ in range(3)] == [2, 4, 6]
    assert norm.running_mean.tolist() == [7, 7]


SCALAR_USES = {
    "padding": lambda x, number: F.pad(x, (1, 0), value=number),
    "operand": lambda x, number: (x.add(x, alpha=number), x.clamp(max=number), x**number, torch.full((2,), number)),
    "attribute": lambda x, number: (F.leaky_relu(x - 2, number), F.layer_norm(x, (9,), eps=number)),
}


@pytest.mark.parametrize("numbers", [(2, 5, 3, 4), (0.5, 2.0, 3.5, 0.25)])
@pytest.mark.parametrize("use", SCALAR_USES)
def test_each_call_uses_its_own_scalar(use, numbers):
    compiled, x = kilned(SCALAR_USES[use]), torch.rand(9) + 1
    for number in numbers:
        torch.testing.assert_close(compiled(x, number), SCALAR_USES[use](x, number))


def test_near_misses_of_fused_patterns_keep_their_attributes():
    def near_misses(x, y, labels):
        scores = x @ y.mT
        attention = (scores / -3).softmax(-1) @ y, (scores * 0.3).softmax(0) @ y, scores.tril(1).softmax(-1) @ y
        return attention, F.nll_loss(scores[0].log_softmax(0), labels), F.nll_loss(scores[1].softmax(1), labels)

    def inputs():
        return randn(2, 9, 4, dtype=torch.float64), randn(2, 9, 4, dtype=torch.float64), torch.randint(9, (9,))

    assert_matches_eager(near_misses, inputs, backward=True)


def test_a_loop_of_no_trips_leaves_its_start_and_its_result_separate():
    def loop(x, trips):
        start = x * 2
        _, result = torch.while_loop(lambda n, y: n > 0, lambda n, y: (n - 1, y + 1), (trips, start))
        return result.add_(5), start * 3, start

    compiled, x = kilned(loop, fullgraph=True), torch.arange(9.0)
    for trips in (0, 2, 0):
        torch.testing.assert_close(compiled(x, torch.tensor(trips)), (x * 2 + trips + 5, x * 6, x * 2))


def test_the_mean_beside_a_variance_does_not_cancel():
    x = torch.tensor([1e8, 1.0, -1e8, 2.0, 1e8, 3.0, -1e8, 2.0])
    assert torch.compile(lambda x: torch.var_mean(x)[1], backend="graphkiln")(x) == 1


@pytest.mark.parametrize("fail", [lambda x: x.sum(3), lambda x: x[5], lambda x: x.view(3)], ids=["axis", "row", "view"])
def test_an_op_that_fails_on_its_shapes_reaches_the_handler_of_eagers_error(fail):
    def handled():
        try:
            return fail(weight)
        except IndexError:
            return weight.sum()
        except RuntimeError:
            return weight.sum() * 2

    weight = torch.ones(2, requires_grad=True)
    expected = handled()
    assert torch.compile(handled, backend="graphkiln")() == expected
    with pytest.warns(UserWarning, match="cannot make one"):
        assert graphkiln.train_step(handled, torch.optim.SGD([weight]))() == expected
