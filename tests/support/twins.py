"""Trains two copies of a model, one through `train_step` and one eagerly, and compares them."""

import copy
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphkiln

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-2)


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def small_mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


def batch(size=5, dtype=torch.float32):
    return torch.randn(size, 6, dtype=dtype), torch.randint(3, (size,))


def state_of(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]})


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def force_pieces(optimizer):
    """No trace can follow a hook that reads the clock."""
    optimizer.register_step_pre_hook(lambda *_: time.time() and None)
    return optimizer


class Twins:
    """`loss` takes the model, then the batch. `optimizer` takes what `parameters` gives for the model."""

    def __init__(self, model=None, optimizer=SGD, loss=classify, parameters=nn.Module.parameters, **options):
        self.model = small_mlp() if model is None else model
        self.eager_model = copy.deepcopy(self.model)
        self.optimizer = optimizer(parameters(self.model))
        self.eager_optimizer = optimizer(parameters(self.eager_model))
        self.loss, self.options, self.calls = loss, options, 0
        self.step = graphkiln.train_step(partial(loss, self.model), self.optimizer, **{"strict": True, **options})

    @property
    def models(self):
        return self.model, self.eager_model

    @property
    def optimizers(self):
        return self.optimizer, self.eager_optimizer

    @property
    def report(self):
        return graphkiln.explain(self.step)

    def state(self):
        return state_of(self.model, self.optimizer)

    def eager_step(self, *inputs):
        accumulate = self.options.get("accumulate", 1)
        if self.calls % accumulate == 0:
            self.eager_optimizer.zero_grad()
        loss = self.loss(self.eager_model, *inputs)
        (loss / accumulate).backward()
        self.calls += 1
        if self.calls % accumulate == 0:
            self.eager_flush()
        return loss.detach()

    def eager_flush(self):
        calls, self.calls, limit = self.calls, 0, self.options.get("clip_grad_norm")
        if calls:
            if limit is not None:
                groups = self.eager_optimizer.param_groups
                nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], limit)
            with torch.device("cpu"):  # Where step counts lie for users who set no default device.
                self.eager_optimizer.step()
            self.eager_optimizer.zero_grad()

    def check(self, *inputs):
        """One step of each, after which losses, weights, buffers and optimizer state must agree."""
        loss = self.step(*inputs)
        assert_close(loss, self.eager_step(*inputs))
        assert not loss.requires_grad
        self.assert_agree()

    def assert_agree(self):
        assert_close(self.state(), state_of(self.eager_model, self.eager_optimizer))
        assert all(p.grad is None for group in self.optimizer.param_groups for p in group["params"])

    def train(self, steps=3, make_batch=batch):
        for _ in range(steps):
            self.check(*make_batch())
