"""PyTorch's `cond`, `while_loop`, `scan`, `map` and `print`."""

import _thread
import signal
import threading

import pytest
import torch
from against_eager import assert_matches_eager, kilned, randn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import graphkiln
from graphkiln.frontends.torch.tracing import host


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda y: (y @ w).tanh(), lambda y: y.sin() * 2, (x,))


def halving(x, w):
    def trip(i, y):
        return i + 1, (y @ w).tanh() + y / 2

    return torch.while_loop(lambda i, y: i < x[0, 0].abs() * 20, trip, (torch.tensor(0), x * 2))[1]


def recurrence(x, w):
    def trip(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(trip, torch.ones_like(x[0]), x, reverse=True)


def mapped(x, w):
    return map_rows(lambda row, matrix: (row @ matrix).softmax(0), x, w)


def nested(x, w):
    def trip(state, row):
        state = torch.cond(row.sum() > 0, lambda y: y @ w, lambda y: y + row, (state,))
        return state.sin(), state.sum()

    return scan(trip, x[0] * 1, x)


PROGRAMS = [branch, halving, recurrence, mapped, nested]


def inputs(rows=5):
    return randn(rows, 6, dtype=torch.float64), randn(6, 6, dtype=torch.float64)


@pytest.mark.parametrize("function", PROGRAMS)
def test_values_match_eager_at_any_size(function):
    with torch.no_grad():
        parts = assert_matches_eager(function, inputs, "compiled", sizes=[5, 9, 3, 17])
    assert len(parts.executables) == 1


@pytest.mark.parametrize("function", [branch, halving, recurrence, mapped])
def test_gradients_match_eager(function):
    if function is recurrence and torch.__version__ < "2.13":
        pytest.skip("this PyTorch takes the scan's gradient for an alias")
    assert_matches_eager(function, inputs, "compiled", backward=True)


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_training_step_is_one_program(function):
    def loss_with(weight):
        return lambda x: sum(each.square().mean() for each in torch.utils._pytree.tree_leaves(function(x * 1, weight)))

    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(6, 6) / 3)
    theirs = torch.nn.Parameter(ours.detach().clone())
    step = graphkiln.train_step(loss_with(ours), torch.optim.SGD([ours], lr=0.1), strict=True)
    for rows in (5, 7, 4):
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 6), 0)
        (expected := loss_with(theirs)(x)).backward()
        torch.testing.assert_close(step(x), expected)
        theirs.data -= 0.1 * theirs.grad
        theirs.grad = None
    torch.testing.assert_close(ours, theirs)
    assert graphkiln.explain(step).compilations == 1


def test_printing_keeps_program_order_inside_a_loop(capsys):
    def counting(x):
        def trip(i, y):
            torch._higher_order_ops.print("trip {} gives {value}", i, value=y)
            return i + 1, y * 2

        torch._higher_order_ops.print("before")
        _, y = torch.while_loop(lambda i, y: i < 3, trip, (torch.tensor(0), x))
        torch._higher_order_ops.print("after {}", y.sum())
        return y

    kilned(counting, fullgraph=True)(torch.ones(1))
    trips = [f"trip {i} gives tensor([{2**i}.])" for i in range(3)]
    assert capsys.readouterr().out.splitlines() == ["before", *trips, "after 8.0"]


def test_printing_survives_autograd(capsys):
    def loss(x):
        torch._higher_order_ops.print("mean {}", x.mean())
        return (x * weight).sum()

    weight = torch.nn.Parameter(torch.ones(2))
    kilned(loss, fullgraph=True)(torch.ones(2)).backward()
    graphkiln.train_step(loss, torch.optim.SGD([weight], lr=1), strict=True)(torch.zeros(2))
    assert capsys.readouterr().out.splitlines() == ["mean 1.0", "mean 0.0"]


def test_a_loop_that_runs_zero_times_gives_a_value_of_its_own():
    def function(x, trips):
        start = x + 1
        _, result = torch.while_loop(lambda i, y: i < trips, lambda i, y: (i + 1, y * 2), (torch.tensor(0), start))
        result.add_(1)
        return result, start, x

    assert_matches_eager(function, lambda: [torch.randn(9), torch.tensor(0)], "compiled")


def test_a_host_op_runs_in_each_trip():
    def function(x):
        return scan(lambda state, row: ((state + row).i0(), state.clone()), x[0] * 1, x)

    assert_matches_eager(function, lambda: [torch.rand(4, 3) + 3], "compiled", fallbacks=["aten.i0.default"])


def test_a_bad_index_raises_only_in_the_branch_that_runs():
    compiled = kilned(lambda x, i: torch.cond(i.sum() < 9, lambda: x[i] * 1, lambda: x[:1] * 1), fullgraph=True)
    x = torch.arange(4.0)
    assert (compiled(x, torch.tensor([3])), compiled(x, torch.tensor([9]))) == (3, 0)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([4]))


def test_each_trip_draws_its_own_random_numbers():
    compiled = kilned(lambda x: map_rows(lambda row: map_rows(torch.rand_like, row), x), fullgraph=True)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(compiled(torch.zeros(4, 5, 3, dtype=torch.float64)))
    assert torch.equal(draws[0], draws[1])
    assert torch.cat(draws[1:]).unique().numel() == 120


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch refuses such bodies, in eager too")
def test_bodies_change_outer_tensors_in_place():
    def function(x, counts, total):
        def count():
            counts[1:].add_(1)
            return x * counts

        def trip(i):
            total.add_(counts * i)
            return (i + 1,)

        y = torch.cond(x.sum() > 0, count, lambda: x - counts)
        torch.while_loop(lambda i: i < 3, trip, (torch.tensor(0),))
        return y, counts + total

    with torch.no_grad():
        assert_matches_eager(function, lambda: [torch.randn(5) for _ in range(3)], "compiled")


def doubling_rows(xs, ys, total):
    return map_rows(lambda rows: rows[1].mul_(2) + rows[0], (xs, ys)), ys + 1


def summing_into_a_total(xs, ys, total):
    def step(carry, rows):
        total.add_(rows[0])
        return carry + rows[0], carry * rows[1]

    return scan(step, torch.ones(3), (xs, ys))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch refuses such bodies, in eager too")
@pytest.mark.parametrize("function", [doubling_rows, summing_into_a_total])
def test_a_map_changes_its_rows_and_a_scan_an_outer_tensor(function):
    with torch.no_grad():
        assert_matches_eager(function, lambda: [torch.randn(4, 3), torch.randn(4, 3), torch.randn(3)], "compiled")


def test_an_interrupt_ends_a_first_step_that_never_would_and_changes_nothing(monkeypatch):
    def loss(x):
        torch._higher_order_ops.print("started")
        (y,) = torch.while_loop(lambda y: y.sum() >= 0, lambda y: (y * 0.5,), (x,))
        return (y * weight).sum()

    weight = torch.nn.Parameter(torch.ones(2))
    step = graphkiln.train_step(loss, optimizer := torch.optim.Adam([weight]), strict=True)
    monkeypatch.setattr(host, "print", lambda _: threading.Timer(0.05, _thread.interrupt_main).start(), raising=False)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(torch.ones(2))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert weight.tolist() == [1, 1]
    assert not optimizer.state[weight]


@pytest.mark.cpu_only
@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_is_one_loop_for_every_length(reverse):
    def loss(decay, x):
        pairs = decay.sigmoid().expand_as(x), x * decay
        _, states = associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), pairs, 1, reverse, "generic")
        return (states * x).sum()

    ours, eager = (torch.nn.Parameter(torch.linspace(-1, 1, 4)) for _ in range(2))
    step = graphkiln.train_step(loss, torch.optim.SGD([ours], lr=0.01), strict=True)
    for length in (5, 9, 6, 30):
        x = torch.randn(2, length, 4)
        step(ours, x)
        eager = eager - 0.01 * torch.autograd.grad(loss(eager, x), eager)[0]
    torch.testing.assert_close(ours, eager)
    assert graphkiln.explain(step).compilations == 2
