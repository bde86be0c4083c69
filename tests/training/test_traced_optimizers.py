"""Optimizers with no rule of their own join the program through a trace of their `step`."""

import copy
import math
import os
import random
from functools import partial
from math import sqrt

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, small_mlp

import graphkiln

OPTIONS = {
    optim.NAdam: [{}, {"weight_decay": 0.1, "decoupled_weight_decay": True}, {"maximize": True, "foreach": True}],
    optim.RAdam: [{"betas": (0.9, 0.99)}, {"weight_decay": 0.1, "maximize": True, "betas": (0.8, 0.99)}],
    optim.Adafactor: [{}, {"weight_decay": 0.1, "d": 2.0, "maximize": True, "beta2_decay": -0.5}],
    optim.Adadelta: [{}, {"rho": 0.5, "weight_decay": 0.1, "maximize": True}],
    optim.Adamax: [{}, {"weight_decay": 0.1, "maximize": True, "foreach": True}],
    optim.ASGD: [{"t0": 3}, {"weight_decay": 0.1, "lambd": 0.1, "maximize": True}],
    optim.Rprop: [{}, {"etas": (0.3, 1.5), "step_sizes": (1e-3, 0.02), "maximize": True}],
}
ALWAYS = optim.NAdam, optim.RAdam, optim.Adafactor
SETTINGS = {"damping": 0.5}


def train_with_schedule(twins, steps, factor=lambda step: 1 / (1 + step)):
    schedulers = [lr_scheduler.LambdaLR(optimizer, factor) for optimizer in twins.optimizers]
    for _ in range(steps):
        twins.check(*batch())
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OPTIONS if os.environ.get("GRAPHKILN_SWEEP") else ALWAYS, ids=lambda x: x.__name__)
def test_pytorchs_optimizers_follow_eager_under_their_options(kind):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in OPTIONS[kind]))

    def groups(model):
        return [{"params": layer.parameters(), **options} for layer, options in zip(model, OPTIONS[kind], strict=True)]

    twins = Twins(model, partial(kind, lr=1e-2), parameters=groups)
    train_with_schedule(twins, 20)
    assert twins.report.compilations <= 3


def test_muon_shares_a_step_with_adamw():
    models = [model := small_mlp(), copy.deepcopy(model)]
    compiled, eager = (
        [optim.Muon([x[0].weight, x[2].weight], lr=0.01, ns_steps=2), ADAMW([x[0].bias, x[2].bias])] for x in models
    )
    step = graphkiln.train_step(partial(classify, model), compiled, clip_grad_norm=0.1, strict=True)
    for _ in range(20):
        step(*(inputs := batch()))
        classify(models[1], *inputs).backward()
        assert_close(step.grad_norm, nn.utils.clip_grad_norm_(models[1].parameters(), 0.1))
        for optimizer in eager:
            optimizer.step()
            optimizer.zero_grad()
        assert_close([x.state_dict()["state"] for x in compiled], [x.state_dict()["state"] for x in eager])
        # Muon orthogonalises in bfloat16, so its move of about `lr` has two digits.
        assert_close(model.state_dict(), models[1].state_dict(), atol=3e-4, rtol=0)
        models[1].load_state_dict(model.state_dict())


class Handmade(optim.Optimizer):
    """Counts in Python, calls `math`, reads a global, and replaces its tensors where it could write to them."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.99), "total": 0.0})
        self.steps, self.floor = 0, 1e-3

    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            group["total"] += group["lr"]
            try:
                share = group["lr"] / group["total"]
            except ZeroDivisionError:
                share = 0
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state, gradient = self.state[parameter], parameter.grad.data
                state["step"] = state.get("step", 0) + 1
                state.setdefault("first", {group["lr"] * 0: copy.deepcopy(gradient)})
                state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * gradient
                state["norm"] = max(gradient.norm().item(), self.floor)
                rate = float(group["lr"]) * sqrt(1 - beta2 ** state["step"]) / (1 - math.pow(beta1, self.steps))
                parameter.data = parameter.data - (rate + share / 100) / state["norm"] * state["mean"]
                if self.steps % 3 == 0:
                    torch._foreach_mul_([parameter.data], 1 - SETTINGS["damping"] * group["lr"])


def test_a_users_optimizer_reads_all_its_numbers_live(monkeypatch):
    twins = Twins(optimizer=Handmade)
    train_with_schedule(twins, 7, lambda step: step / 4)
    compilations = twins.report.compilations
    monkeypatch.setitem(SETTINGS, "damping", 3.0)
    for optimizer in twins.optimizers:
        optimizer.floor, optimizer.param_groups[0]["betas"] = 5.0, (0.5, 0.6)
    twins.train(3)
    assert twins.report.compilations == compilations == 3
    assert twins.optimizer.state_dict()["param_groups"] == twins.eager_optimizer.state_dict()["param_groups"]
    assert (type(twins.optimizer.steps), twins.optimizer.steps) == (int, 10)

    before, (x, labels) = twins.state(), batch()
    with pytest.raises(IndexError):
        twins.step(x, labels + 3)
    assert graphkiln.check(twins.step, x, labels)
    assert_same_bits(twins.state(), before)
    twins.optimizer.load_state_dict(copy.deepcopy(twins.eager_optimizer.state_dict()))
    twins.train(2)
    assert twins.report.compilations == compilations


class Lookahead(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.1, momentum=0.5, foreach=True)
        super().__init__(self.inner.param_groups, {})
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            parameter.copy_(slow.lerp_(parameter, 0.5))


def test_an_optimizer_around_another_with_accumulation():
    Twins(optimizer=Lookahead, accumulate=2, clip_grad_norm=0.5).train(4)


def test_a_moving_average_in_a_step_hook_joins_the_program():
    twins = Twins(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), SGD)
    averages = [swa_utils.AveragedModel(x, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)) for x in twins.models]
    for average, model, optimizer in zip(averages, twins.models, twins.optimizers, strict=True):
        optimizer.register_step_post_hook(lambda *_, average=average, model=model: average.update_parameters(model))
    twins.train(4)
    assert_close(averages[0].state_dict(), averages[1].state_dict())
    assert averages[0].n_averaged == 4 and not twins.report.fallbacks


def test_a_teacher_that_the_loss_reads_can_follow_the_student():
    def loss(models, x, labels):
        return (models["student"](x) - models["teacher"](x)).square().mean()

    def follow(models, *_):
        torch._foreach_lerp_([models["teacher"].weight], [models["student"].weight.detach()], 0.3)

    models = nn.ModuleDict({"student": nn.Linear(6, 3), "teacher": nn.Linear(6, 3).requires_grad_(False)})
    twins = Twins(models, partial(optim.SGD, lr=0.1), loss, lambda models: models["student"].parameters())
    for models, optimizer in zip(twins.models, twins.optimizers, strict=True):
        optimizer.register_step_post_hook(partial(follow, models))
    twins.train()


@pytest.mark.parametrize("optimizer", [ADAMW, optim.Adamax], ids=["rule", "traced"])
def test_complex_parameters(optimizer):
    model = nn.ParameterList([torch.randn(6, 3, dtype=torch.complex64)])
    twins = Twins(model, optimizer, lambda model, x, _: (x.cfloat() @ model[0]).abs().mean(), clip_grad_norm=0.1)
    twins.train()


@pytest.mark.parametrize("hooked", [0, 1])
def test_a_hook_sees_only_the_updates_of_earlier_optimizers(hooked):
    model, seen = small_mlp(), torch.zeros(9 + 3)
    optimizers, before = [SGD(model[0].parameters()), SGD(model[2].parameters())], model[2].bias.clone()
    optimizers[hooked].register_step_post_hook(
        lambda *_: seen.copy_(torch.cat([model[0].bias, model[2].bias]).detach())
    )
    step = graphkiln.train_step(partial(classify, model), optimizers, strict=True)
    step(*batch())
    assert_same_bits(seen, torch.cat([model[0].bias, model[2].bias if hooked else before]))
    optimizers[hooked].register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.1))
    with pytest.raises(graphkiln.Unsupported, match="gradient of a parameter that is not its own"):
        step(*batch())


def test_foreach_ops_compile_outside_an_optimizer():
    def update(averages, weights):
        torch._foreach_lerp_(averages, weights, 0.1)
        torch._foreach_addcdiv_(averages, weights, torch._foreach_add(torch._foreach_abs(weights), 1), [0.5, 2.0])
        return torch._foreach_norm(torch._foreach_maximum(torch._foreach_sub(averages, weights, alpha=2), 0.0))

    ours, weights = ([torch.randn(3), torch.randn(2, 4)] for _ in range(2))
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(update, backend="graphkiln", fullgraph=True, options={"strict": True})
    assert_close((compiled(ours, weights), ours), (update(theirs, weights), theirs))


def branching(self, parameter):
    if parameter.grad.norm() > 0:
        parameter.sub_(parameter.grad)


def counting(self, parameter):
    self.history.append(1)
    parameter.sub_(parameter.grad / len(self.history))


def drawing(self, parameter):
    parameter.sub_(parameter.grad * (random.random() >= 0))


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (branching, r"branches on a tensor's value \(at .*norm\(\) > 0"),
        (counting, "length of a list"),
        (drawing, "random"),
    ],
)
def test_what_no_trace_can_follow_runs_in_pieces(update, cause):
    class Untraceable(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.history = []

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                update(self, parameter)

    twins = Twins(optimizer=Untraceable, strict=False)
    with pytest.warns(UserWarning, match=f"the optimizer Untraceable .*{cause}") as caught:
        twins.train()
    assert len(caught) == 1


def test_lists_of_optimizers_are_checked():
    optimizer = SGD(small_mlp().parameters())
    with pytest.raises(ValueError, match="same SGD twice"):
        graphkiln.train_step(classify, [optimizer, optimizer])
    for wrong in ([], [optimizer, "Adam"]):
        with pytest.raises(TypeError, match="or a list of them"):
            graphkiln.train_step(classify, wrong)
