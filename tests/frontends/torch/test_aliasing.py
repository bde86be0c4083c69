import pytest
import torch
from against_eager import Traced, assert_matches_eager, both_routes, kilned, with_gradients

from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.frontends.torch.tracing.trace import Unsupported


def matrices():
    return torch.randn(6, 17), torch.randn(6, 17)


@both_routes
def test_results_alias_what_they_do_in_eager(route):
    def results(x, y):
        total = x + y
        return x * 1, x.clone(), x, x[1:, ::2], y.t(), total, total[2], total.t(), (x * y)[:, 3:], (x - y).t()

    assert_matches_eager(results, matrices, route, exact=True)


@both_routes
def test_reads_and_writes_keep_their_order(route):
    def shuffle(a, b):
        a[:] = b[:]
        b += 1
        b[1:] = b[:-1].clone()
        old = a.clone()
        a.mul_(2)
        return old

    assert_matches_eager(shuffle, matrices, route, exact=True)


@both_routes
def test_writes_through_views(route):
    def write(x, y):
        row, result = x[2], y * 2
        x.t()[3].zero_()
        x.view(2, 3, 17)[1, :, ::4] += 1
        x.diagonal().fill_(7)
        for number, part in enumerate(result.chunk(3)):
            part.sub_(number)
        result[result > 1] = 0
        result[torch.tensor([0, 5]), 2] = row[:2]
        result.unsqueeze_(0).transpose_(1, 2)
        torch.neg(x, out=y)
        return row + 1, result

    assert_matches_eager(write, matrices, route, exact=True)


@both_routes
def test_inputs_with_offsets_and_strides(route):
    def inputs():
        sliced, permuted = torch.randn(9, 20)[2:8, 1:18:2], torch.randn(9, 2, 6).permute(1, 2, 0)
        return sliced, permuted, torch.randn(9).expand(6, 9), torch.randn(60)[6:].view(6, 9)

    def use(sliced, permuted, expanded, shifted):
        sliced.add_(expanded)
        permuted[1].neg_()
        return sliced + shifted, permuted * 2, expanded + 1, shifted[1], sliced[:, 2]

    assert_matches_eager(use, inputs, route, exact=True)


def test_a_write_leaves_the_gaps_alone_and_moves_the_version():
    whole = torch.arange(10.0)
    version = whole._version
    Traced(lambda x: x.zero_())(whole[1:8:3])
    assert whole.tolist() == [0, 0, 2, 3, 0, 5, 6, 0, 8, 9]
    assert whole._version > version


def add_twice(target, source):
    target.add_(1)
    return target + source


def test_overlap_is_refused_at_each_call():
    traced, buffer = Traced(add_twice), torch.zeros(12)
    traced(buffer[:6], buffer[6:])
    with pytest.raises(Unsupported, match="overlaps"):
        traced(buffer[:6], buffer[5:11])
    assert buffer.tolist() == [1] * 6 + [0] * 6


def test_inputs_that_overlap_only_on_a_later_call_run_eagerly():
    compiled = kilned(add_twice, strict=False)
    compiled(torch.zeros(6), torch.zeros(6))
    ours, theirs = torch.arange(9.0), torch.arange(9.0)
    with pytest.raises(Unsupported, match="overlaps"):
        strict = kilned(add_twice)
        strict(torch.zeros(6), torch.zeros(6))
        strict(ours[:6], ours[3:])
    assert torch.equal(compiled(ours[:6], ours[3:]), add_twice(theirs[:6], theirs[3:]))
    assert torch.equal(ours, theirs)
    assert "overlaps" in compiled_parts(compiled).eager_reasons[0]


def test_inputs_that_overlap_from_the_first_call():
    compiled, ours, theirs = kilned(add_twice, strict=False), torch.arange(9.0), torch.arange(9.0)
    assert torch.equal(compiled(ours[2:8], ours[3:]), add_twice(theirs[2:8], theirs[3:]))
    assert torch.equal(ours, theirs)


def test_a_write_through_unfold_keeps_what_lies_between_the_windows():
    def function(x):
        y = x * 1
        y.unfold(0, 2, 3)[0] = -1
        return y

    x = torch.arange(1.0, 6).requires_grad_()
    assert kilned(function, strict=False)(x).tolist() == [-1, -1, 3, 4, 5]


def expanded_row(y):
    y[0].expand(3, 17)[1, 2:].mul_(3)


def one_of_overlapping_windows(y):
    y[1].unfold(0, 5, 2)[3].add_(y[2, :5])


def bits_of_an_expanded_column(y):
    y[:, :1].expand(6, 4).detach().view(torch.int32)[:, 0].add_(1 << 23)


def overlapping_windows(y):
    y.unfold(1, 3, 1).add_(1)


def through(write):
    def function(x):
        write(y := x * 1)
        return y

    return function


@both_routes
@pytest.mark.parametrize("write", [expanded_row, one_of_overlapping_windows, bits_of_an_expanded_column])
def test_a_write_to_part_of_a_view_that_repeats_elements(write, route):
    assert_matches_eager(through(write), lambda: matrices()[:1], route, exact=True)
    assert_matches_eager(lambda x: write(x) or x + 1, lambda: (torch.randn(6, 34)[:, ::2],), route, exact=True)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("write", [expanded_row, overlapping_windows])
def test_writes_that_may_be_left_to_eager_give_its_results(write, gradients):
    function, x = through(write), torch.randn(6, 17, requires_grad=gradients)
    torch.testing.assert_close(with_gradients(kilned(function, strict=False))(x), with_gradients(function)(x))


def test_a_loop_that_runs_zero_times():
    def loop(x, steps):
        state = x.clone()
        for _ in range(steps):
            state = state * 2
        state += 1
        return state, x + 0

    assert_matches_eager(loop, lambda: (torch.randn(5), 0), exact=True)


def test_overlap_with_an_input_that_autograd_writes_back():
    compiled, leaf = kilned(add_twice, strict=False), torch.arange(9.0).requires_grad_()
    compiled((leaf * 1)[:6], (leaf * 1)[3:])
    ours, theirs = leaf * 1, leaf * 1
    assert torch.equal(compiled(ours[:6], ours[3:]), add_twice(theirs[:6], theirs[3:]))
