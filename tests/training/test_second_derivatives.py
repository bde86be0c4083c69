"""Losses that hold derivatives with respect to their inputs, in each way that people write them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import SGD, Twins, force_pieces, state_of

import graphkiln


def field():
    return nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 1))


def residual(net, points):
    u = net(points)
    (slopes,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
    (bends,) = torch.autograd.grad(slopes[:, 1].sum(), points, create_graph=True)
    return (slopes[:, 0] + u[:, 0] * slopes[:, 1] - bends[:, 1]).square().mean()


def by_assignment(net, points):
    points.requires_grad = True
    return residual(net, points)


def used_before(net, points):
    scale = points.mean()
    return residual(net, points.float().requires_grad_(True)) * scale


def by_transforms(net, points):
    bends = torch.func.vmap(torch.func.jacrev(torch.func.grad(lambda point: net(point)[0])))(points)
    return bends.diagonal(dim1=1, dim2=2).sum(1).square().mean()


FORMS = {
    "method": lambda net, points: residual(net, points.requires_grad_()),
    "assignment": by_assignment,
    "used before": used_before,
    "copy": lambda net, points: residual(net, points.detach().clone().requires_grad_(True)),
    "keyword": lambda net, points: residual(net, torch.full((5, 2), 0.3, requires_grad=True) + points),
    "transforms": by_transforms,
}


def check(twins, ours, theirs):
    assert_close(twins.step(ours), twins.eager_step(theirs))
    assert_close(twins.state(), state_of(twins.eager_model, twins.eager_optimizer))
    assert ours.requires_grad == theirs.requires_grad
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_that_asks_for_gradients_itself_is_one_program(form):
    twins = Twins(field(), loss=FORMS[form])
    for points in torch.rand(3, 5, 2):
        check(twins, points.clone(), points.clone())
    assert twins.report.compilations == 1


def test_points_that_come_with_requires_grad_gather_their_gradients_at_any_size():
    twins = Twins(field(), loss=residual, accumulate=2)
    for rows in (5, 9, 12, 7):
        points = torch.rand(rows, 2)
        pair = [points.clone().requires_grad_() for _ in range(2)]
        for _ in range(2):
            check(twins, *pair)
    assert twins.report.compilations <= 4


def test_an_outside_parameter_is_updated_once_the_optimizer_holds_it():
    twins = Twins(field(), loss=FORMS["copy"], parameters=lambda net: net[0].parameters())
    for number, points in enumerate(torch.rand(4, 5, 2)):
        check(twins, points, points)
        assert_close(*(net[2].weight.grad for net in twins.models))
        for net, optimizer in zip(twins.models, twins.optimizers, strict=True):
            if number == 1:
                optimizer.add_param_group({"params": net[2].parameters()})


def test_points_that_the_loss_function_keeps_get_their_gradient():
    def loss(net, points):
        net.latest = points.clone().requires_grad_()
        return residual(net, net.latest)

    twins = Twins(field(), loss=loss, strict=False)
    check(twins, *[torch.rand(5, 2)] * 2)
    assert_close(*(net.latest.grad for net in twins.models))


def test_after_a_graph_break_the_step_runs_eagerly():
    def loss(net, points):
        torch._dynamo.graph_break()
        return residual(net, points)

    twins = Twins(field(), loss=loss, strict=False)
    for points in torch.rand(2, 5, 2):
        check(twins, *(points.clone().requires_grad_() for _ in range(2)))
    # Dynamo 2.15 leaves the frame that takes the derivative to eager by itself.
    what = "the step runs eagerly" if torch.__version__ < "2.15" else "the step runs in pieces"
    assert [each.what for each in twins.report.fallbacks] == [what]


def test_torch_compile_refuses_them_and_loses_no_term():
    compiled = torch.compile(field(), backend="graphkiln")
    points = torch.rand(5, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="train_step"):
        residual(compiled, points)
    with pytest.raises(RuntimeError, match="train_step"):
        step = graphkiln.train_step(partial(residual, compiled), force_pieces(SGD(compiled.parameters())))
        step(points)
