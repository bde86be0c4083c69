"""Each optimizer, option and schedule against eager."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, small_mlp

import graphkiln

OPTIONS = {
    optim.SGD: [
        {},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        {"momentum": 0.5, "maximize": True, "weight_decay": 0.1, "foreach": True},
        {"momentum": 0.9, "dampening": 0.2, "fused": True},
    ],
    optim.Adam: [
        {},
        {"weight_decay": 0.1, "maximize": True, "foreach": True},
        {"amsgrad": True, "betas": (0.3, 0.5), "eps": 1e-3},
        {"weight_decay": 0.3, "decoupled_weight_decay": True, "betas": (0.0, 0.9)},
    ],
    optim.AdamW: [{}, {"weight_decay": 0.0}, {"amsgrad": True, "maximize": True, "fused": True}],
    optim.RMSprop: [
        {},
        {"momentum": 0.7, "alpha": 0.8},
        {"centered": True, "weight_decay": 0.1},
        {"centered": True, "momentum": 0.5, "maximize": True, "eps": 1e-3},
    ],
    optim.Adagrad: [{}, {"lr_decay": 0.2, "weight_decay": 0.1}, {"maximize": True, "eps": 1e-2}],
    graphkiln.Lamb: [{}, {"weight_decay": 0.0, "betas": (0.5, 0.7)}, {"maximize": True, "weight_decay": 0.2}],
}


@pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_option_in_a_group_of_its_own(kind, dtype):
    options = OPTIONS[kind]
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in options)).to(dtype)

    def groups(model):
        return [{"params": layer.parameters(), **each} for layer, each in zip(model, options, strict=True)]

    twins = Twins(model, partial(kind, lr=1e-2), parameters=groups)
    twins.train(6, partial(batch, dtype=dtype))
    assert twins.report.compilations == 1


@pytest.mark.skipif(torch.__version__ < "2.12", reason="eager's Adagrad fails on a new group")
def test_adagrad_starts_a_new_group_from_its_initial_accumulator():
    optimizer = partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)
    twins = Twins(optimizer=optimizer, parameters=lambda model: model[0].parameters())
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        optimizer.add_param_group({"params": model[2].parameters()})
    twins.train()


def test_lamb_moves_a_weight_by_the_rate_times_its_norm():
    weight, zero = nn.Parameter(torch.tensor([3.0, 4.0])), nn.Parameter(torch.zeros(2))
    weight.grad, zero.grad = torch.tensor([0.5, -2.0]), torch.tensor([0.5, -2.0])
    graphkiln.Lamb([weight, zero], lr=0.1, eps=0, weight_decay=0.5).step()
    direction = torch.tensor([1 + 0.5 * 3, -1 + 0.5 * 4])
    assert_close(weight.data, torch.tensor([3.0, 4.0]) - 0.1 * 5 * direction / math.hypot(2.5, 1))
    assert_close(zero.data, torch.tensor([-0.1, 0.1]))


@pytest.mark.parametrize("bad", [{"lr": -1}, {"eps": -1}, {"weight_decay": -1}, {"betas": (0.9, 1.0)}])
def test_lamb_names_a_bad_setting(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        graphkiln.Lamb(small_mlp().parameters(), **bad)


@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["momentum", "betas"])
def test_one_cycle_neither_recompiles_nor_warns(optimizer):
    twins = Twins(optimizer=optimizer)
    schedulers = [lr_scheduler.OneCycleLR(each, 0.05, total_steps=10) for each in twins.optimizers]
    for _ in range(9):
        twins.check(*batch())
        with warnings.catch_warnings(action="error"):
            for each in schedulers:
                each.step()
    assert twins.report.compilations == 1


def test_a_tensor_rate_is_read_at_each_call():
    twins = Twins(optimizer=lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.02)))
    schedulers = [lr_scheduler.ExponentialLR(each, 0.5) for each in twins.optimizers]
    for _ in range(4):
        twins.check(*batch())
        for each in schedulers:
            each.step()
    assert twins.report.compilations == 1


def test_settings_that_change_the_program_take_effect():
    twins = Twins(optimizer=partial(optim.SGD, lr=0.1, dampening=0.5))
    for change in [{}, {"momentum": 0.9}, {"weight_decay": 0.2}, {"maximize": True}, {"momentum": 0}]:
        for each in twins.optimizers:
            each.param_groups[0].update(change)
        twins.train(2)


def test_a_group_added_later_starts_its_own_count():
    model = small_mlp()
    model[0].requires_grad_(False)
    twins = Twins(model, ADAMW, parameters=lambda model: model[2].parameters())
    twins.train()
    for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.03})
    twins.train()


@pytest.mark.parametrize("limit", [0.05, 100.0])
def test_clipping(limit):
    Twins(clip_grad_norm=limit).train()


@pytest.mark.parametrize("options", [{}, {"clip_grad_norm": 0.1}], ids=["plain", "clipped"])
def test_accumulation(options):
    twins = Twins(accumulate=3, **options)
    twins.train(10)
    assert twins.report.compilations == 2


def test_accumulation_keeps_the_gradient_of_a_branch_that_the_last_call_skips():
    def loss(heads, x, head):
        return heads[head](x).square().mean()

    twins = Twins(nn.ModuleDict({"a": nn.Linear(6, 2), "b": nn.Linear(6, 2)}), ADAMW, loss, accumulate=2)
    for head in "abaabbba":
        twins.check(torch.randn(4, 6), head)


def test_subnormal_moments_become_zero():
    model = nn.Embedding(4, 3)
    optimizer = ADAMW(model.parameters())
    step = graphkiln.train_step(lambda ids: model(ids).sum(), optimizer, strict=True)
    step(torch.tensor([0]))
    moment = optimizer.state[model.weight]["exp_avg"]
    moment[1], moment[2] = 1.2e-38, 1e-30
    step(torch.tensor([0]))
    assert_same_bits(moment[1], torch.zeros(3))
    assert_close(moment[2], torch.full((3,), 0.9e-30), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_parameters(dtype):
    model = nn.ParameterList([1 + torch.rand(4, 6, dtype=dtype)])
    twins = Twins(model, partial(optim.AdamW, lr=0.05, eps=1e-3), lambda model, x: (model[0] * x).sum())
    for _ in range(2):
        twins.check(1 + torch.rand(4, 6, dtype=dtype))
        twins.eager_model.load_state_dict(twins.model.state_dict())  # Keeps roundings from adding up.
        twins.eager_optimizer.load_state_dict(copy.deepcopy(twins.optimizer.state_dict()))
