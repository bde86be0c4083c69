"""Whoever changes weights or optimizer state, and however, the next step sees it."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, small_mlp, state_of

import graphkiln


def scale_data(model, optimizer):
    model[0].weight.data.mul_(0.5)


def replace_data(model, optimizer):
    model[0].weight.data = model[0].weight.data * 0.5


def transpose_layout(model, optimizer):
    model[0].weight.data = model[0].weight.data.t().contiguous().t()


def reinterpret_layout(model, optimizer):
    model[0].weight.data = model[0].weight.data.view(6, 9).t()


def replace_moment(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"] = torch.ones(6, 9).t()


def replace_moment_data(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"].data = torch.ones(9, 6)


def forget_state(model, optimizer):
    optimizer.state.clear()


def forget_one_state(model, optimizer):
    optimizer.state[model[2].bias].clear()


def reload_state(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["step"] += 10
    saved["param_groups"][0]["lr"] = 0.03
    optimizer.load_state_dict(saved)


def replace_parameter(model, optimizer):
    model[2].bias = optimizer.param_groups[0]["params"][3] = nn.Parameter(torch.ones(3))
    optimizer.state.popitem()


def leave_gradient(model, optimizer):
    model[0].weight.grad = torch.ones(9, 6)


def freeze(model, optimizer):
    model[0].requires_grad_(False)


def thaw(model, optimizer):
    model.requires_grad_()


def test_changes_between_steps():
    twins = Twins(optimizer=ADAMW)
    twins.train(2)
    for change in [
        scale_data, replace_data, replace_moment_data, replace_moment, forget_one_state, forget_state,
        reload_state, replace_parameter, leave_gradient, freeze, thaw, reinterpret_layout, transpose_layout,
    ]:  # fmt: skip
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            change(model, optimizer)
        twins.train(2)


def test_a_model_cast_after_the_first_step():
    twins = Twins(optimizer=partial(torch.optim.SGD, lr=0.1))
    twins.train(2)
    for model in twins.models:
        model.double()
    twins.train(2, partial(batch, dtype=torch.float64))


def test_channels_last_parameters_keep_their_strides():
    model = nn.ParameterList([torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)])
    twins = Twins(model, ADAMW, lambda model, x: (model[0] * x).sin().sum(), accumulate=2)
    twins.train(4, lambda: [torch.randn(2, 3, 4, 5)])
    assert twins.optimizer.state[model[0]]["exp_avg"].stride() == model[0].stride() == (60, 1, 15, 3)


def test_frozen_unused_and_tied_parameters():
    model = nn.ModuleList(nn.Linear(6, 6) for _ in range(5))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight

    def loss(model, x, y):
        model[3](x)
        return classify(model[2], model[1](model[0](x)), y)

    twins = Twins(model, ADAMW, loss)
    twins.train()
    assert len(twins.optimizer.state) == 3


def test_version_counters_move():
    twins = Twins()
    for _ in range(3):
        pending = twins.model[0].weight.square().sum()
        twins.check(*batch())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()


def test_resuming_from_a_checkpoint_gives_the_same_bits():
    def start():
        model = nn.Sequential(small_mlp(), nn.Dropout(0.3))
        optimizer = ADAMW(model.parameters())
        return model, optimizer, graphkiln.train_step(partial(classify, model), optimizer, strict=True)

    model, optimizer, step = start()
    resumed_model, resumed_optimizer, resumed_step = start()
    for _ in range(3):
        step(*batch())
    resumed_model.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    generator = torch.get_rng_state()
    losses = [step(*batch()) for _ in range(3)]
    torch.set_rng_state(generator)
    assert_same_bits([resumed_step(*batch()) for _ in range(3)], losses)
    assert_same_bits(state_of(resumed_model, resumed_optimizer), state_of(model, optimizer))


def test_the_seed_decides_dropout():
    model = nn.Sequential(small_mlp(), nn.Dropout(0.5))
    step = graphkiln.train_step(partial(classify, model), SGD(model.parameters(), lr=0), strict=True)
    inputs = batch(32)

    def losses(seed):
        torch.manual_seed(seed)
        return [float(step(*inputs)) for _ in range(3)]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 6


def test_a_step_can_be_pickled_between_updates():
    twins = Twins(accumulate=2)
    twins.train(3)
    model, optimizer, step = pickle.loads(pickle.dumps((twins.model, twins.optimizer, twins.step)))
    inputs = batch()
    assert_same_bits(step(*inputs), twins.step(*inputs))
    assert_same_bits(state_of(model, optimizer), twins.state())


def test_threads_take_turns():
    twins, inputs = Twins(), batch()
    twins.check(*inputs)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: twins.step(*inputs), range(9)))
    for _ in range(9):
        twins.eager_step(*inputs)
    twins.check(*inputs)


def test_a_dropped_step_frees_its_model():
    twins = Twins()
    twins.train(2)
    watched = [weakref.ref(each) for each in (twins.step, twins.optimizer, twins.model[0].weight)]
    del twins
    for _ in range(2):
        gc.collect()
    assert [each() for each in watched] == [None] * 3
