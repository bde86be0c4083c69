"""Kinds of fault that `make fuzz` has found."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, assert_raises_as_eager, both_routes, kilned, randn


@both_routes
def test_results_have_eagers_strides_where_fake_tensors_guess_others(route):
    def guessed(x, rows):
        indexed = x[rows], x[rows, :, rows.t()], x[:, rows], x.transpose(0, 2)[rows[0]]
        return indexed, F.logsigmoid(x), x // x[0, 0, 0].int().clamp(2), F.batch_norm(x, None, None, training=True)

    assert_matches_eager(guessed, lambda: (torch.randn(5, 4, 3).permute(2, 1, 0), torch.randint(3, (6, 6)).t()), route)


@both_routes
def test_a_convolution_follows_the_stride_that_an_activation_gives_an_axis_of_size_one(route):
    def convolved(x, weight):
        return [F.conv1d(f(x), weight, padding=2) for f in (F.hardtanh, F.relu6, torch.nan_to_num, torch.deg2rad)]

    assert_matches_eager(convolved, lambda: (torch.randn(1, 2, 2).permute(1, 2, 0), torch.randn(2, 2, 2)), route)


def test_a_write_through_a_reshape_reaches_what_it_does_in_eager():
    def write(x):
        y = F.logsigmoid(x)
        y.reshape(-1)[0] = 7
        return y

    assert_matches_eager(write, lambda: (torch.randn(3, 4).t(),))


def test_typical_sizes_keep_to_the_guards():
    def tails(x):
        x[5:-1:2] += x[5:-1:2].clone()
        return x[6:].cumsum(0) * 2, x.unfold(0, 6, 1).sum(1)

    assert_matches_eager(tails, lambda n: (torch.randn(n),), sizes=[7, 12])


STORES = {
    "where": lambda x, number: torch.where(x > 0, x, number),
    "fill": lambda x, number: torch.full_like(x, number),
    "masked_fill": lambda x, number: x.masked_fill(x > 0, number),
    "clamp": lambda x, number: x.clamp(max=number),
    "index_fill": lambda x, number: x.index_fill(0, torch.tensor([1]), number),
    "scatter": lambda x, number: x.scatter(0, torch.tensor([1]), number),
}


@pytest.mark.parametrize(
    ("name", "dtype", "fitting", "overflowing"),
    [(name, torch.int8, -128, -129 if name == "clamp" else 128) for name in STORES]
    + [("fill", torch.uint8, -255, -256), ("fill", torch.half, 65504, 65505), ("clamp", torch.float, torch.inf, 1e39)],
)
def test_a_run_time_number_that_overflows_raises(name, dtype, fitting, overflowing):
    def store(x, number):
        return STORES[name](x, number.item())

    def inputs(number):
        return torch.arange(3).to(dtype), torch.tensor(number, dtype=torch.float64 if type(number) is float else None)

    assert_matches_eager(store, lambda: inputs(fitting))
    assert_raises_as_eager(Traced(store), store, lambda: inputs(overflowing))


@pytest.mark.skipif(torch.__version__ < "2.15", reason="eager refuses such bounds, or wraps them")
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_a_run_time_bound_beyond_the_dtype_clamps_nothing(dtype):
    def clamp(x, low, high):
        return x.clamp(low.item(), high.item()), x.clamp_min(-high.item()), x.clamp_max(high.item())

    assert_matches_eager(clamp, lambda: (torch.arange(3).to(dtype), torch.tensor(-1), torch.tensor(300)))


def test_an_assignment_checks_its_indices_though_nothing_reads_it():
    def assign(x, rows):
        y = x * 2
        total = y.sum()
        y[rows] = 0
        return total

    assert_raises_as_eager(kilned(assign), assign, lambda: (torch.randn(4), torch.tensor([4])))


def test_an_assignment_passes_on_a_gradient():
    def assign(x, weight):
        x[1:] = weight

    x, weight = torch.zeros(3), torch.ones((), requires_grad=True)
    kilned(assign)(x, weight)
    assert torch.autograd.grad(x.sum(), weight)[0] == 2


def test_a_result_that_was_changed_in_place_keeps_its_strides():
    def add_rows(x, rows):
        return x.T.exp().index_add_(0, torch.tensor([2, 0]), rows)

    def inputs():
        return torch.randn(4, 3), torch.randn(2, 4, requires_grad=True)

    assert_matches_eager(add_rows, inputs, "compiled", backward=True)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT, lambda x: x[::2], lambda x: x[:1].expand(4, 3, 3)])
def test_a_host_op_whose_gradient_depends_on_its_operands_strides(view):
    def gradient(x):
        return torch.autograd.grad(torch.linalg.det(view(x)).sum(), x)

    x = torch.randn(4, 3, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(Traced(gradient)(x), list(gradient(x)))


def test_a_map_of_an_expanded_and_a_permuted_tensor_has_eagers_strides():
    def inputs():
        return torch.randn(2, 2, 2).expand(2, 2, 2, 2), torch.randn(2, 2, 2, 2).permute(3, 2, 1, 0)

    assert_matches_eager(torch.add, inputs)


def test_halving_small_even_products():
    def halved(x):
        return torch.div(((x & 7) - 3) * 6, 2, rounding_mode="trunc"), (x & 7).sub(3).mul(10) // -2

    assert_matches_eager(halved, lambda: [torch.randint(100, (40,))])
    assert_matches_eager(lambda x: F.adaptive_avg_pool2d(x, (3, 2)), lambda: [randn(24, 8, 6)], backward=True)


def test_dropout_that_is_off_gives_its_input_itself():
    def function(x):
        return F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), x * 2

    assert_matches_eager(function, lambda: [randn(5)], "compiled", backward=True)


def test_the_gradient_of_a_soft_margin_far_on_the_right_side():
    def inputs():
        return torch.tensor([15.0, -30, 0.5], requires_grad=True), torch.tensor([1.0, -1, -1])

    assert_matches_eager(F.soft_margin_loss, inputs, backward=True, rtol=1e-5, atol=0)


def test_a_layer_norm_with_a_zero_weight_and_no_bias_gives_positive_zero():
    assert_matches_eager(lambda x: F.layer_norm(x, (9,), torch.zeros(9)), lambda: [torch.randn(2, 9)], exact=True)


def test_the_gradient_through_a_result_whose_windows_overlap():
    x = torch.arange(8.0).requires_grad_()
    windows = kilned(lambda x: (x * 1).unfold(0, 3, 1), strict=False)(x)
    (gradient,) = torch.autograd.grad(windows, x, torch.arange(18.0).view(6, 3))
    assert gradient.tolist() == [0, 4, 12, 21, 30, 39, 30, 17]


@pytest.mark.parametrize("op", [torch.add, torch.maximum, torch.eq])
def test_a_pointwise_op_that_broadcasts_has_eagers_strides(op):
    assert_matches_eager(op, lambda: (torch.randn(32).as_strided((1, 1, 4), (2, 4, 8)), torch.randn(1, 3).T))


@pytest.mark.parametrize("op", [torch.logical_and, torch.logical_or, torch.logical_xor])
def test_a_logical_op_on_a_permuted_tensor_has_eagers_strides(op):
    assert_matches_eager(op, lambda: (torch.randint(2, (1, 1, 1)), torch.randint(2, (2, 3)).T))


@pytest.mark.parametrize("rows", [5, 6, 7, 9])
@pytest.mark.parametrize("op", [torch.logical_xor, torch.add])
def test_overlapping_windows_that_broadcast_give_eagers_strides(op, rows):
    def windowed(x, other):
        return op(x.unfold(0, 4, 1), other), op(other, x.unfold(0, 4, 1))

    assert_matches_eager(windowed, lambda: (torch.randn(rows, 6, 6), torch.randn(1, 6, 6, 4)))


@pytest.mark.parametrize("zeros", [(0.0, -0.0, 0.0), (-0.0, 0.0, -0.0)])
def test_a_constant_zero_that_changes_its_sign(zeros):
    def reciprocal(x, number):
        return 1 / torch.full_like(x, number)

    compiled, x = kilned(reciprocal), torch.ones(3)
    for zero in zeros:
        assert torch.equal(compiled(x, zero), reciprocal(x, zero))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_running_total_in_a_float64_scalar(needs_grad):
    def accumulate(total, x, k):
        total.add_(x.sum().detach())
        return x * k

    compiled, total = kilned(accumulate), torch.ones((), dtype=torch.float64)
    for k in (2.0, 3.0, 4.0):
        assert compiled(total, torch.ones(2, requires_grad=needs_grad), k).tolist() == [k, k]
    assert total == 7


def test_equal_results_have_their_own_storage():
    def twice(x, w):
        return F.batch_norm(x, None, None, training=True), F.batch_norm(x, None, None, training=True)[1], w * 2

    first, second, _ = kilned(twice)(torch.ones(2, 3), torch.ones(1, requires_grad=True))
    first.fill_(1)
    assert second.tolist() == [0, 0, 0]


@both_routes
def test_updated_copies_of_a_view_with_gaps_have_eagers_strides(route):
    def updated(x, rows):
        view, ones = x.diagonal(1, 0, 2), torch.ones(2, 2, 2)
        filled = view.index_fill(1, rows, 4), view.index_fill(0, rows, x[0, 0, 0, 0]), view.masked_fill(view > 0, 1)
        return filled, view.index_put((rows,), ones), view.index_copy(1, rows, ones), view.put(rows, rows.float())

    assert_matches_eager(updated, lambda: (torch.randn(3, 2, 3, 2), torch.tensor([1, 0])), route)


@pytest.mark.parametrize("fill", [-torch.inf, torch.nan, -0.0, 0.5, 300.0])
def test_widened_bytes_are_padded_with_numbers_that_no_byte_holds(fill):
    def padded(x):
        return 1 / torch.nn.functional.pad(x.float(), [1, 7], value=fill)

    x = torch.tensor([1, -2], dtype=torch.int8)
    torch.testing.assert_close(torch.compile(padded, backend="graphkiln")(x), padded(x), equal_nan=True)
