"""NCCL's watchdog kills a process whose collective times out, unless the group is aborted first."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from graphkiln.runtime.collectives import transfers

STALLED_RANK = """
import datetime, sys, time, torch, torch.distributed as dist, graphkiln
from graphkiln.runtime.collectives import transfers

limit = datetime.timedelta(seconds=6)
dist.init_process_group("nccl", init_method=f"file://{sys.argv[1]}", rank=0, world_size=1, timeout=limit)
model = torch.nn.Linear(4, 4).cuda()
step = graphkiln.train_step(
    lambda x: model(x).square().mean(), torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD
)
x, wait_for = torch.ones(2, 4, device="cuda"), transfers.wait_for
assert step(x) > step(x)
before = model.weight.clone()

def stall(group, device):
    torch.cuda._sleep(7 * 10**9)
    dist.all_reduce(torch.empty(1, device=device), group=group)
    wait_for(group, device)

transfers.wait_for = stall
try:
    step(x)
except graphkiln.PeerLostError as error:
    time.sleep(4)
    print("survived", error.partial, torch.equal(model.weight, before))
"""


@pytest.mark.cuda
def test_a_timeout_raises_and_the_process_lives(tmp_path):
    ended = subprocess.run([sys.executable, "-c", STALLED_RANK, tmp_path / "store"], capture_output=True, text=True)
    assert "survived False True" in ended.stdout, ended.stderr[-3000:]


@pytest.mark.parametrize(("timeout", "aborted_at"), [(600, 591), (8, 5)])
def test_the_group_is_aborted_before_its_timeout(timeout, aborted_at, monkeypatch):
    clock, aborts = itertools.count(), []
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: False))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(transfers, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda seconds: None))
    monkeypatch.setattr(transfers.process_groups, "timeout_seconds", lambda *_: timeout)
    with pytest.raises(RuntimeError, match=f"not ended after {aborted_at} s"):
        transfers.wait_for(SimpleNamespace(abort=lambda: aborts.append(1)), torch.device("cuda"))
    assert aborts == [1]
