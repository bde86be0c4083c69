"""Layers that are alike are traced once. Whatever tells one from the others, now or later, must still count."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import Twins, batch

from graphkiln.compat import dynamo_layers
from graphkiln.runtime import cache

DEPTH = 4
calls = 0


class Block(nn.Module):
    def __init__(self, index, extra):
        super().__init__()
        self.linear, self.norm, self.activation = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()
        self.index, self.scale, self.extra, self.count, self.options = index, 0.5, extra, 0, {"shifts": [0.0, 1.0]}

    def forward(self, x, passed):
        y = self.activation(self.linear(x) + self.norm(x)) * self.scale + self.options["shifts"][1]
        return self.extra(self, x + y * passed), passed


class Stack(nn.Module):
    def __init__(self, extra=lambda block, x: x):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)
        self.layers = nn.ModuleList(Block(index, extra) for index in range(DEPTH))

    def forward(self, x):
        passed, x = x.sigmoid(), self.first(x)
        for layer in self.layers:
            x, passed = layer(x, passed=passed)
        return self.last(x)


@pytest.fixture
def copies(monkeypatch):
    cache.remove(entry for entry in cache.entries() if entry.kind == "frames")
    made, copy_guards = [], dynamo_layers.copy_guards
    monkeypatch.setattr(dynamo_layers, "copy_guards", lambda *arguments: made.append(copy_guards(*arguments)))
    return made


def test_one_layer_is_traced_and_each_keeps_its_name(copies):
    twins = Twins(Stack(), dynamic=True)
    for size in (5, 7):
        twins.check(*batch(size))
    assert len(copies) == DEPTH - 1
    names = " ".join(map(str, twins.report.kernels))
    assert all(f"layers.{index}.linear" in names for index in range(DEPTH))


CHANGES = {
    "a number": lambda layers: setattr(layers[2], "scale", 2.0),
    "an item": lambda layers: layers[2].options["shifts"].reverse(),
    "a mode": lambda layers: layers[2].eval(),
    "a class": lambda layers: setattr(layers[2], "activation", nn.Softsign()),
    "a method": lambda layers: setattr(layers[2].activation, "forward", torch.sin),
    "a hook": lambda layers: layers[2].linear.register_forward_hook(lambda module, args, y: -y),
    "a frozen weight": lambda layers: layers[2].linear.weight.requires_grad_(False),
    "no bias": lambda layers: setattr(layers[2].linear, "bias", None),
    "a layer used twice": lambda layers: layers.append(layers[1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_copied_layer_is_followed(change, copies):
    twins = Twins(Stack())
    twins.train(1)
    assert copies
    for model in twins.models:
        CHANGES[change](model.layers)
    twins.train(1)


def test_layers_that_share_some_of_their_parts(copies):
    model = Stack()
    model.layers[2].linear.weight = model.layers[0].linear.weight
    model.layers[1].norm = model.layers[0].norm
    Twins(model).train(2)


def count_in_layer(block, x):
    block.count += 1
    return x * block.count


def count_in_global(block, x):
    global calls
    calls += 1
    return x * (calls % DEPTH + 1)


def draw(block, x):
    return x * random.uniform(0.5, 1)


EXTRAS = {
    "its index": lambda block, x: x / (block.index + 1),
    "its own count": count_in_layer,
    "a global count": count_in_global,
    "Python's random numbers": draw,
    "its identity": lambda block, x: x * 2 if block is block.siblings[-1] else x,
    "a sibling's weight": lambda block, x: x + block.siblings[0].linear.bias,
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_layer_that_can_tell_itself_from_the_others(extra, copies):
    model = Stack(EXTRAS[extra])
    siblings = list(model.layers)
    for layer in siblings:
        layer.siblings = siblings
    twins, inputs = Twins(model), batch()
    losses = []
    for step in (twins.step, twins.eager_step):
        random.seed(0)
        losses.append(step(*inputs))
    torch.testing.assert_close(*losses)
    twins.assert_agree()


def test_each_layer_prints(copies, capsys):
    Twins(Stack(lambda block, x: print("here") or x)).step(*batch())
    assert capsys.readouterr().out.count("here") == DEPTH


def test_state_that_the_loop_changes_is_read_again(copies):
    class Shared:
        factor = 1.0

    def loss(model, x, y):
        x = model.first(x)
        for index, layer in enumerate(model.layers):
            if index == 2:
                layer.shared.factor = 0.5
            with torch.set_grad_enabled(index != 1):
                x = x + layer(x, passed=1 + (index == 3))[0]
        layer.shared.factor = 1.0
        return F.cross_entropy(model.last(x), y)

    model, shared = Stack(lambda block, x: x * block.shared.factor), Shared()
    for layer in model.layers:
        layer.shared = shared
    Twins(model, loss=loss).train(2)


def test_a_derivative_through_the_layers(copies):
    def loss(model, x, y):
        x = x.requires_grad_()
        weight = model.layers[2].linear.weight
        slopes = torch.autograd.grad(model(x).sum(), (x, weight), create_graph=True, allow_unused=True)
        return sum(slope.square().mean() for slope in slopes if slope is not None)

    Twins(Stack().eval(), loss=loss).train(1)
