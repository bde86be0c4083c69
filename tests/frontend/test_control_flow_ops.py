"""PyTorch's `cond`, `while_loop`, `scan`, `map` and `print`."""

import pytest
import torch
from against_eager import assert_matches_eager, kilned, randn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import graphkiln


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


@pytest.mark.parametrize("function", PROGRAMS)
def test_gradients_match_eager(function):
    assert_matches_eager(function, inputs, "compiled", backward=True)


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_training_step_is_one_program(function):
    def loss_with(weight):
        return lambda x: sum(each.square().mean() for each in torch.utils._pytree.tree_leaves(function(x * 1, weight)))

    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(6, 6) / 3)
    theirs = torch.nn.Parameter(ours.detach().clone())
    step = graphkiln.train_step(loss_with(ours), torch.optim.SGD([ours], lr=0.1), strict=True)
    for rows in (5, 5, 7, 4):
        x = torch.randn(rows, 6)
        (expected := loss_with(theirs)(x)).backward()
        torch.testing.assert_close(step(x), expected)
        theirs.data -= 0.1 * theirs.grad
        theirs.grad = None
    torch.testing.assert_close(ours, theirs)
    assert graphkiln.explain(step).compilations == 2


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
