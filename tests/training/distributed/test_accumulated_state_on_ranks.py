"""A distributed step's accumulated gradients can be used, dropped, saved and restored."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from replicas import ADAMW, Replica, WideAndDeep, assert_same_bits, call, classify, mlp, mlp_batch, state_of
from torch.testing import assert_close

import graphkiln


def sharded_with_tables():
    settings = {"accumulate": 3, "clip_grad_norm": 0.01, "shard_optimizer": True}
    return Replica(WideAndDeep(graphkiln.SplitEmbedding), ADAMW, call, WideAndDeep.batch, WideAndDeep(), **settings)


def flush_and_compare(replica):
    replica.step.flush()
    replica.whole_flush()
    assert_close(replica.state(), state_of(replica.whole, replica.whole_optimizer))


@on_ranks
def test_flushing_and_checkpoints_with_sharded_state_and_split_tables():
    replica = sharded_with_tables()
    for calls in (0, 2, 4):
        flush_and_compare(replica.train(calls) if calls else replica)
    replica.train(2)
    owners = replica.model, replica.optimizer, replica.step
    own = copy.deepcopy([owner.state_dict() for owner in owners])
    whole = copy.deepcopy(list(map(graphkiln.whole_state_dict, owners)))
    assert_close(whole[-1]["gradients"], dict(enumerate(weight.grad for weight in replica.whole.parameters())))
    flush_and_compare(replica)

    for states, compare in (own, assert_same_bits), (whole, assert_close):
        other = sharded_with_tables()
        for owner, state in zip((other.step, other.optimizer, other.model), reversed(states), strict=True):
            owner.load_state_dict(state)
        other.step.flush()
        compare(other.state(), replica.state())

    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, own[-1])
    with pytest.raises(ValueError, match="whole_state_dict"):
        replica.step.load_state_dict(states[dist.get_rank() - 1])
    replica.train(3)


@on_ranks
def test_ranks_with_different_counts_cannot_flush():
    replica = Replica(accumulate=2)
    replica.step(*mlp_batch(0))
    if dist.get_rank() == 0:
        replica.step.zero_grad()
    with pytest.raises(graphkiln.RankError, match="different numbers of calls"):
        replica.step.flush()
    replica.optimizer.load_state_dict(replica.optimizer.state_dict())
    replica.train(2)


@on_ranks
def test_a_closure_gives_the_mean_over_the_ranks():
    model = mlp().double()
    whole, lbfgs = copy.deepcopy(model), partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    step = graphkiln.train_step(partial(classify, model), lbfgs(model.parameters()), process_group=dist.group.WORLD)
    batches = [(x.double(), y) for x, y in map(mlp_batch, range(dist.get_world_size()))]

    def closure():
        whole.zero_grad()
        loss = sum(classify(whole, *inputs) for inputs in batches) / len(batches)
        loss.backward()
        return loss.detach()

    step(*batches[dist.get_rank()])
    lbfgs(whole.parameters()).step(closure)
    assert_close(model.state_dict(), whole.state_dict())
