"""Trains a model on each rank's batch, beside one process that sees all of them, and compares the two."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphkiln

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# With a smaller `eps`, Adam makes a full step of a gradient that is only rounding noise.
ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-3)
LAMB = partial(graphkiln.Lamb, lr=1e-2, eps=1e-3)


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def mlp():
    """Its middle weight is large enough to be sharded, and does not divide evenly."""
    return nn.Sequential(nn.Linear(6, 33), nn.Tanh(), nn.Linear(33, 35), nn.Tanh(), nn.Linear(35, 3))


def mlp_batch(rank):
    return torch.randn(5, 6), torch.randint(3, (5,))


class WideAndDeep(nn.Module):
    ROWS = 101

    def __init__(self, table=nn.Embedding):
        super().__init__()
        self.wide, self.table = table(self.ROWS, 1), table(self.ROWS, 4, padding_idx=7)
        self.deep = nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, 1))

    def forward(self, ids, clicked):
        logit = self.wide(ids).sum(1) + self.deep(self.table(ids).sum(1))
        return F.binary_cross_entropy_with_logits(logit[:, 0], clicked)

    @classmethod
    def batch(cls, rank, fields=5):
        return torch.randint(cls.ROWS, (6, fields + rank)), torch.rand(6).round()


def call(model, *inputs):
    return model(*inputs)


def state_of(model, optimizer):
    whole = graphkiln.whole_state_dict
    return copy.deepcopy({"model": whole(model), "optimizer": whole(optimizer)["state"]})


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_equal_on_all_ranks(state):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    assert_same_bits(state, states[0])


class Replica:
    """`whole` is the one process's model, and `join` makes its batch of the ranks'. Otherwise it averages losses."""

    def __init__(self, model=None, optimizer=SGD, loss=classify, batch=mlp_batch, whole=None, join=None, **options):
        self.model = mlp() if model is None else model
        self.whole = copy.deepcopy(self.model) if whole is None else whole
        self.whole.load_state_dict(graphkiln.whole_state_dict(self.model))
        self.optimizer, self.whole_optimizer = optimizer(self.model.parameters()), optimizer(self.whole.parameters())
        self.loss, self.batch, self.join, self.options, self.calls = loss, batch, join, options, 0
        options = {"strict": True, "process_group": dist.group.WORLD, **options}
        self.step = graphkiln.train_step(partial(loss, self.model), self.optimizer, **options)

    def state(self):
        return state_of(self.model, self.optimizer)

    def whole_step(self, batches):
        accumulate = self.options.get("accumulate", 1)
        batches = [self.join(batches)] if self.join else batches
        (sum(self.loss(self.whole, *each) for each in batches) / len(batches) / accumulate).backward()
        self.calls += 1
        if self.calls % accumulate == 0:
            self.whole_flush()

    def whole_flush(self):
        calls, self.calls, limit = self.calls, 0, self.options.get("clip_grad_norm")
        if calls:
            if limit is not None:
                assert nn.utils.clip_grad_norm_(self.whole.parameters(), limit) > limit
            self.whole_optimizer.step()
            self.whole_optimizer.zero_grad()

    def train(self, steps=3, batch=None):
        for _ in range(steps):
            batches = [(batch or self.batch)(rank) for rank in range(dist.get_world_size())]
            own = batches[dist.get_rank()]
            with torch.no_grad():
                expected = self.loss(self.whole, *own)
            with torch.random.fork_rng():  # Only some ranks may draw a seed, and all make the same batches.
                assert_close(self.step(*own), expected)
            self.whole_step(batches)
            assert_close(state := self.state(), state_of(self.whole, self.whole_optimizer))
        assert_equal_on_all_ranks(state)
        assert all(each.grad is None for each in self.model.parameters())
        return self
