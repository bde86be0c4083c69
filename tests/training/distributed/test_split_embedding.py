import copy

import pytest
import torch
import torch.distributed as dist
from ranks import in_sweep, on_ranks
from replicas import ADAMW, LAMB, SGD, Replica, WideAndDeep, assert_same_bits, call
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import graphkiln


def wide_and_deep(optimizer=ADAMW, **options):
    model = WideAndDeep(graphkiln.SplitEmbedding)
    return Replica(model, optimizer, call, WideAndDeep.batch, whole=WideAndDeep(), **options)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=in_sweep)])
@on_ranks
def test_lookups_and_gradients_equal_the_whole_tables(compiled):
    whole, split, ranks = (
        nn.Embedding(11, 3, padding_idx=-2),
        graphkiln.SplitEmbedding(11, 3, -2),
        dist.get_world_size(),
    )
    split.load_state_dict(whole.state_dict())
    lookup = torch.compile(split, backend="graphkiln", fullgraph=True, options={"strict": True}) if compiled else split
    every_row, one_owner = (
        [torch.arange(11).repeat(2, rank + 1) for rank in range(ranks)],
        [torch.tensor([0, 0])] * ranks,
    )
    none_on_rank_0 = [torch.full((rank,), 10, dtype=torch.int32) for rank in range(ranks)]
    for ids in (every_row, one_owner, none_on_rank_0):
        whole.zero_grad(), split.zero_grad()
        assert_same_bits(found := lookup(ids[dist.get_rank()]), whole(ids[dist.get_rank()]))
        found.sin().sum().backward()
        (sum(whole(each).sin().sum() for each in ids) / ranks).backward()
        assert_close(split.weight.grad, whole.weight.grad[split.first_row :][: len(split.weight)])
    for bad in (-1, 11):
        with pytest.raises(IndexError, match="on this rank or another"):
            lookup(torch.tensor([1, bad if dist.get_rank() == 1 else 2]))


@on_ranks
def test_wide_and_deep_equals_one_process_and_survives_a_bad_index():
    replica = wide_and_deep(clip_grad_norm=0.01).train(2)
    assert len(replica.model.table.weight) <= WideAndDeep.ROWS // dist.get_world_size() + 1
    before, (ids, clicked) = (
        replica.state(),
        list(map(WideAndDeep.batch, range(dist.get_world_size())))[dist.get_rank()],
    )
    ids[0, 0] = WideAndDeep.ROWS if dist.get_rank() == 1 else 0
    with pytest.raises(IndexError, match="split table with 101 rows"):
        replica.step(ids, clicked)
    assert_same_bits(replica.state(), before)
    replica.train(1)
    assert graphkiln.explain(replica.step).compilations == 1  # Each step asked for other counts of rows.


@in_sweep
@pytest.mark.parametrize(
    "options",
    [{"shard_optimizer": True, "accumulate": 2}, {"memory_budget": 1e6}, {"options": {"target": "triton"}}],
    ids=str,
)
@on_ranks
def test_a_split_table_with_other_options(options):
    replica = wide_and_deep(LAMB, **options).train(2)
    replica.train(2, lambda rank: WideAndDeep.batch(rank, fields=9))


@on_ranks
def test_a_split_table_in_pieces():
    with torch.compiler.set_stance("force_eager"):
        wide_and_deep(LAMB, strict=False, clip_grad_norm=0.01, shard_optimizer=True).train()


@on_ranks
def test_distributed_data_parallel_can_leave_the_table_alone():
    model, whole = WideAndDeep(graphkiln.SplitEmbedding), WideAndDeep()
    whole.load_state_dict(graphkiln.whole_state_dict(model))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["wide.weight", "table.weight"])
    batches = list(map(WideAndDeep.batch, range(dist.get_world_size())))
    (wrapped := DistributedDataParallel(model))(*batches[dist.get_rank()]).backward()
    (sum(whole(*each) for each in batches) / len(batches)).backward()
    SGD(wrapped.parameters()).step(), SGD(whole.parameters()).step()
    assert_close(graphkiln.whole_state_dict(model), whole.state_dict())


@on_ranks
def test_a_tables_checkpoints():
    table = graphkiln.SplitEmbedding(8, 2)
    whole = graphkiln.whole_state_dict(copy.deepcopy(table))
    assert list(whole) == ["weight"] and len(whole["weight"].unique(dim=0)) == 8
    own = [None] * dist.get_world_size()
    dist.all_gather_object(own, table.state_dict())
    (other := graphkiln.SplitEmbedding(8, 2)).load_state_dict(own[dist.get_rank()])
    assert_same_bits(other.weight, table.weight)
    with pytest.raises(RuntimeError, match="neither the whole table nor this rank's rows"):
        other.load_state_dict(own[dist.get_rank() - 1])
    with pytest.raises(ValueError, match="cannot be split"):
        graphkiln.SplitEmbedding(1, 2)
    with pytest.raises(TypeError, match="int64 or int32"):
        table(torch.zeros(2))
