"""Split tables and distributed steps that `tests/pickles/write_fixtures.py` stored on two ranks."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_shared
from torch.testing import assert_close

import graphkiln


def use_fixtures(version):
    folder, rank = Path(__file__).parents[2] / "pickles" / version, dist.get_rank()
    table, whole = torch.load(folder / f"table_{rank}.pt", weights_only=False)
    assert_close(graphkiln.whole_state_dict(table)["weight"], whole)
    model, rows = pickle.loads((folder / f"model_{rank}.pickle").read_bytes())
    assert_close(model(ids := torch.tensor([10, 7, rank])), rows[ids])

    opened = pickle.loads((folder / f"distributed_step_{rank}.pickle").read_bytes())
    data = pickle.dumps(opened)
    assert b"graphkiln." not in data
    for model, step, (batch,), expected in (opened, pickle.loads(data)):
        step(batch)
        assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("version", ["unversioned", "version_1"])
def test_tables_and_steps_go_on(version):
    run_shared(2, use_fixtures, version=version)
