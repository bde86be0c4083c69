"""Sizes and indices that are known only after a kernel has run."""

import pytest
import torch
from against_eager import assert_matches_eager, kilned, randn

import graphkiln


def assigned(x):
    y, mask = x.clone(), x > 0
    y[mask] = x[mask].exp()
    return y


def accumulated(x):
    return x.index_put((x[:, 0] > 0,), x[0], accumulate=True)


def by_item(x):
    count = (x[:, 0] > 0).sum().item()
    return x[:count] * 2, x[-count:].sum(0), x.select(0, count - 1), torch.ones(count, 2), x * count


def row_written_by_item(x):
    y = x * 2
    y[x[:, 1].argmax().item()] = x[0]
    return y


DIFFERENTIABLE = {
    "mask": lambda x: x[x > 0],
    "mask of rows": lambda x: x[x[:, 0] > 0].softmax(1) @ x.t(),
    "mask of columns": lambda x: x[:, x[0] > 0].sum(1),
    "nothing selected": lambda x: x[x > 100].sum() + x,
    "masked_select": lambda x: x.masked_select(x[0] < 0) * 2,
    "mask of a masked tensor": lambda x: (y := x[x > 0])[y < 1] * 2,
    "where": lambda x: x[torch.where(x < 0)],
    "assigned": assigned,
    "accumulated": accumulated,
    "by item": by_item,
    "row written by item": row_written_by_item,
}
OTHERS = {
    "nonzero": lambda x: (x.relu().nonzero(), (x[0, 0] > 0).nonzero(), x.relu()[None].nonzero(as_tuple=True)),
    "unique": lambda x: torch.unique((x * 2).round(), return_inverse=True, return_counts=True),
    "unique integers": lambda x: [torch.unique((x * 99).to(each)) for each in (torch.int64, torch.int8, torch.bool)],
    "unique_consecutive": lambda x: torch.unique_consecutive(x.sign(), return_inverse=True, return_counts=True),
    "a view of an input": lambda x: x[: (x[:, 0] > 0).sum().item()],
    "a count": lambda x: (x[x > 0].shape[0], x[x < 0]),
    "branches of two sizes": lambda x: torch.cond(x.sum() > 0, lambda: x[x > 0], lambda: x[0] * 2) + 1,
    "in a loop": lambda x: torch.while_loop(
        lambda y, total: y.max() > 0, lambda y, total: (y - 0.5, total + y[y > 0].sum()), (x * 1, torch.zeros(()))
    ),
    "a loop that counts in an int": lambda x: torch.while_loop(
        lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y + x.select(0, i)), (0, x[0] * 1)
    ),
}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_values_match_eager_at_any_size(name):
    function = {**DIFFERENTIABLE, **OTHERS}[name]
    parts = assert_matches_eager(function, lambda rows: [torch.randn(rows, 6)], "compiled", sizes=[5, 40, 3, 9])
    assert len(parts.executables) == 1


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_eager(name):
    assert_matches_eager(DIFFERENTIABLE[name], lambda: [randn(7, 6)], "compiled", backward=True)


def test_unique_keeps_each_nan_and_one_zero():
    values = torch.tensor([float("nan"), -0.0, 3, float("-inf"), 0.0, -float("nan"), -2, float("inf"), 3])
    assert_matches_eager(lambda x: torch.unique(x, return_counts=True), lambda: [values.clone()], "compiled")


def test_a_host_op_may_decide_a_size():
    def counted(x):
        return torch.bincount(x) * 2, torch.unique(x.reshape(-1, 2), dim=0) + 1

    fallbacks = "aten.bincount.default", "aten.unique_dim.default"
    assert_matches_eager(counted, lambda: [torch.randint(0, 4, (12,))], "compiled", fallbacks=fallbacks)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 9][0] + 1,
        lambda x: x[x > 9].max(),
        lambda x: x[x > 9].argmin(),
        lambda x: x[x > 9].amax(0),
        lambda x: x[x.sum().long().item()] + 1,
        lambda x: torch.zeros(-x.sum().long().item()),
        lambda x: x[x > 0] + x[:3],
        lambda x: x[x > 0].reshape(-1, 4) * 2,
        lambda x: x.narrow(0, 4, (x > 0).sum().item()) * 2,
    ],
)
def test_a_size_that_breaks_an_op_raises(function):
    """Dynamo turns some of eager's IndexErrors into assertions, which raise RuntimeError."""
    for each in (function, kilned(function, fullgraph=True)):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            each(torch.ones(6) * 2)
        assert caught.type in (IndexError, RuntimeError)


@pytest.mark.parametrize("loss", [torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss])
def test_a_loss_over_more_rows_than_labels_raises_and_changes_nothing(loss):
    weight = torch.ones(4, 3, requires_grad=True)
    step = graphkiln.train_step(
        lambda y: loss(weight[y >= 0], target=y[y > 0]), torch.optim.SGD([weight], lr=1), strict=True
    )
    step(torch.tensor([1, -1, 2, 2]))
    before = weight.detach().clone()
    with pytest.raises((RuntimeError, ValueError), match=r"assumption|batch_size"):
        step(torch.tensor([1, -1, 0, 2]))
    assert torch.equal(weight, before)


def test_a_loss_over_masked_rows_is_one_program():
    def loss_of(model):
        return lambda x, y: torch.nn.functional.cross_entropy(model[1](model[0](x)[y >= 0]), y[y >= 0])

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 3)))
    optimizers = [torch.optim.Adam(each.parameters()) for each in models]
    step = graphkiln.train_step(loss_of(models[0]), optimizers[0], strict=True)
    for count in (9, 1, 20, 2):
        x, y = torch.randn(20, 5), torch.randint(3, (20,)).masked_fill(torch.randperm(20) >= count, -100)
        (expected := loss_of(models[1])(x, y)).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        torch.testing.assert_close(step(x, y), expected)
    torch.testing.assert_close(*(each.state_dict() for each in models))
    assert graphkiln.explain(step).compilations == 1
