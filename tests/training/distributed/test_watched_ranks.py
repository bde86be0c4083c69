import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from replicas import ADAMW, Replica, assert_same_bits, mlp_batch

import graphkiln


@on_ranks
def test_a_watchpoint_on_one_rank_stops_all_and_changes_nothing():
    replica, (x, y), rank = Replica(optimizer=ADAMW, shard_optimizer=True), mlp_batch(0), dist.get_rank()
    with tempfile.TemporaryDirectory() as folder, graphkiln.watch(), graphkiln.dump(folder, "0/linear"):
        replica.train(1)
        assert np.load(Path(folder, f"step_0_rank{rank}.npz"))["0/linear"].shape == (5, 33)
        before = replica.state()
        with pytest.raises(graphkiln.WatchError, match="0/linear gave NaN" if rank == 1 else "/exchange gave NaN"):
            replica.step(x * torch.nan if rank == 1 else x, y)
        assert_same_bits(replica.state(), before)
        replica.train(1)
    assert "reduce_scatter" in graphkiln.explain(replica.train(1).step)._repr_html_()
    with pytest.raises(ValueError, match="no process_group"):
        graphkiln.check(replica.step, x, y)
