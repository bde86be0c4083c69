"""A NaN on one rank drops the update on all of them."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.testing import assert_close
from twins import batch, classify, small_mlp

import graphkiln


@on_ranks
@pytest.mark.parametrize("name", ["NAdam", "AdamW"])
def test_all_ranks_skip_together(name):
    eager = copy.deepcopy(model := torch.nn.Sequential(small_mlp(), torch.nn.Linear(3, 400)))
    optimizer, reference = (getattr(torch.optim, name)(x.parameters(), eps=1e-4) for x in (model, eager))
    settings = {"process_group": dist.group.WORLD, "shard_optimizer": name == "AdamW", "strict": True}
    step = graphkiln.train_step(
        partial(classify, model), optimizer, skip_nonfinite=True, clip_grad_norm=0.1, **settings
    )
    for is_poisoned in (True, False, True, False):
        batches = [batch() for _ in range(dist.get_world_size())]
        x, labels = batches[dist.get_rank()]
        step(x * math.nan if is_poisoned and dist.get_rank() == 1 else x, labels)
        assert step.was_skipped == is_poisoned
        if not is_poisoned:
            classify(eager, *map(torch.cat, zip(*batches, strict=True))).backward()
            assert_close(step.grad_norm, torch.nn.utils.clip_grad_norm_(eager.parameters(), 0.1))
            reference.step()
            reference.zero_grad()
        assert_close(model.state_dict(), eager.state_dict())
