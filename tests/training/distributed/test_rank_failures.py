import os
import signal
import time
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import SWEEP, Ranks, in_sweep, on_ranks, run_shared
from replicas import ADAMW, SGD, Replica, WideAndDeep, assert_same_bits, call, mlp, mlp_batch
from torch import nn
from torch.testing import assert_close

import graphkiln
from graphkiln.runtime.collectives import rounds, transfers

TIMEOUT = 20
COUNTS = [2, 4] if SWEEP else [2]


def is_culprit():
    return dist.get_rank() == 1


def fails_everywhere(replica, inputs, error, match):
    before = replica.state()
    with pytest.raises(error if is_culprit() else graphkiln.RankError, match=None if is_culprit() else match):
        replica.step(*inputs)
    assert_same_bits(replica.state(), before)


@pytest.mark.parametrize("options", [{"strict": False, "accumulate": 2}, {"shard_optimizer": True}], ids=str)
@on_ranks
def test_a_mistake_on_one_rank_changes_nothing_on_any_and_training_goes_on(options):
    replica, (x, y) = Replica(optimizer=ADAMW, **options), mlp_batch(0)
    for _ in range(2):
        fails_everywhere(replica, (x, y + 9 * is_culprit()), IndexError, "Rank 1 failed.* IndexError")
        replica.train(1)
    fails_everywhere(replica, (x[:, is_culprit() :], y), RuntimeError, "Rank 1 failed.*cannot be multiplied")
    replica.train(2)


@on_ranks
def test_a_mistake_in_pieces_restores_the_buffers_of_all_ranks():
    replica, (x, y) = Replica(mlp().insert(1, nn.BatchNorm1d(33)), strict=False), mlp_batch(0)
    with torch.compiler.set_stance("force_eager"):
        fails_everywhere(replica, (x, y + 9 * is_culprit()), IndexError, "Rank 1 failed.* IndexError")


@on_ranks
def test_a_watchpoint_in_one_ranks_update_stops_all_before_any_commits():
    replica = Replica(shard_optimizer=True)
    replica.optimizer.param_groups[0]["lr"] = 1e30 if is_culprit() else 0.1
    with warnings.catch_warnings(action="error"), graphkiln.watch(above=1e20, names="*bias/update"):
        fails_everywhere(replica, mlp_batch(0), graphkiln.WatchError, "Rank 1 failed.*WatchError")


@pytest.mark.parametrize("is_late", [False, True])
@on_ranks
def test_ctrl_c_on_one_rank_stops_all_before_the_vote_and_none_after_it(is_late):
    replica, vote = Replica(optimizer=ADAMW, shard_optimizer=True).train(2), rounds.Round.vote
    batches = list(map(mlp_batch, range(dist.get_world_size())))

    def interrupted(method, *arguments):
        result = method(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    with pytest.MonkeyPatch.context() as patch:
        if is_culprit():
            name, method = ("vote", vote) if is_late else ("start", rounds.Round.start)
            patch.setattr(rounds.Round, name, lambda *arguments: interrupted(method, *arguments))
        if not is_late:
            fails_everywhere(replica, batches[0], KeyboardInterrupt, "Rank 1 failed.*KeyboardInterrupt")
        elif is_culprit():
            with pytest.raises(KeyboardInterrupt):
                replica.step(*batches[1])
        else:
            replica.step(*batches[dist.get_rank()])
    if is_late:
        replica.whole_step(batches)
    replica.train(1)


@on_ranks
def test_ranks_with_different_models_or_settings_are_told_the_difference():
    def make(model, optimizer=SGD, **options):
        return graphkiln.train_step(model, optimizer(model.parameters()), process_group=dist.group.WORLD, **options)

    odd = is_culprit()
    with pytest.raises(graphkiln.RankError, match=r"rank 0 weight is .*\[3, 4\], but on rank 1 weight is .*\[3, 5\]"):
        make(nn.Linear(4 + odd, 3))
    with pytest.raises(graphkiln.RankError, match=r"rank 0 bias is .* but on rank 1"):
        make(nn.Linear(4, 3, bias=not odd))
    with pytest.raises(graphkiln.RankError, match=r"is SGD .* is AdamW"):
        make(nn.Linear(4, 3), ADAMW if odd else SGD)
    with pytest.raises(graphkiln.RankError, match=r"accumulate is 1, .* accumulate is 2"):
        make(nn.Linear(4, 3), accumulate=1 + odd)
    with pytest.raises(ValueError, match="shard_optimizer needs one of"):
        make(nn.Linear(4, 3), torch.optim.Adafactor, shard_optimizer=True)
    with pytest.raises(ValueError, match="no shape yet"):
        make(nn.LazyLinear(3))
    # A difference that comes later would make Gloo end the process.
    step = make(model := nn.Linear(1, 1))
    model.to(torch.float64 if odd else torch.float32)
    with torch.compiler.set_stance("force_eager"), pytest.raises(graphkiln.RankError, match=r"out of step.*float64"):
        step(torch.ones(1, dtype=model.weight.dtype))


def test_bad_arguments():
    make = partial(graphkiln.train_step, model := mlp(), SGD(model.parameters()))
    with pytest.raises(ValueError, match="shard_optimizer needs a process_group"):
        make(shard_optimizer=True)
    with pytest.raises(RuntimeError, match="init_process_group"):
        make(process_group="world")


def lose_a_rank(moment):
    replica = Replica(optimizer=ADAMW, shard_optimizer=True).train(1)
    before, run = replica.state(), transfers.Transfer.run

    def fatal(transfer):
        if is_culprit() and transfer.kind == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        run(transfer)

    transfers.Transfer.run = fatal
    if is_culprit() and moment == "silence":
        time.sleep(10 * TIMEOUT)
    start = time.monotonic()
    with pytest.raises(graphkiln.PeerLostError, match="partial" if moment == "all_gather" else "nothing") as caught:
        replica.step(*mlp_batch(0))
    assert caught.value.partial == (moment == "all_gather") and time.monotonic() - start < 1.5 * TIMEOUT
    if not caught.value.partial:
        assert_same_bits(replica.model.state_dict(), before["model"])


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("moment", ["reduce_scatter", "all_gather", pytest.param("silence", marks=in_sweep)])
def test_a_lost_rank_gives_the_others_an_error(count, moment):
    with Ranks(count, TIMEOUT) as ranks:
        ranks.run(lose_a_rank, dying=[1], moment=moment)


def train_from(folder, first, last):
    """Trains through some steps, and gives the whole state. Each step's batch is the same for any number of ranks."""
    torch.manual_seed(first)  # A resumed model starts with other weights.
    model = WideAndDeep(graphkiln.SplitEmbedding)
    optimizer = ADAMW(model.parameters())
    step = graphkiln.train_step(partial(call, model), optimizer, process_group=dist.group.WORLD, shard_optimizer=True)
    if first:
        for owner, saved in zip((model, optimizer), torch.load(folder / f"{first}.pt"), strict=True):
            owner.load_state_dict(saved)
    for number in range(first, last):
        torch.manual_seed(number)
        batch = torch.randint(WideAndDeep.ROWS, (12, 5)), torch.rand(12).round()
        step(*(each.chunk(dist.get_world_size())[dist.get_rank()] for each in batch))
        saved = [graphkiln.whole_state_dict(each) for each in (model, optimizer)]
        if not (dist.get_rank() or first):
            torch.save(saved, folder / f"{number + 1}.pt")
    dist.barrier()
    final = torch.load(folder / f"{last}.pt")
    compare = assert_same_bits if dist.get_world_size() == 2 else assert_close
    compare([saved[0], saved[1]["state"]], [final[0], final[1]["state"]])


@pytest.mark.parametrize("count", COUNTS)
def test_new_processes_resume_from_a_checkpoint_with_the_same_results(count, tmp_path):
    run_shared(2, train_from, folder=tmp_path, first=0, last=4)
    with Ranks(count) as ranks:
        ranks.run(train_from, folder=tmp_path, first=2, last=4)


@on_ranks
def test_a_ranks_own_state_loads_only_there():
    replica = Replica(optimizer=ADAMW, shard_optimizer=True).train(1)
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, replica.optimizer.state_dict())
    replica.optimizer.load_state_dict(states[0])
    with pytest.raises(
        ValueError if dist.get_rank() else graphkiln.RankError, match="loaded the sharded state of rank 0"
    ):
        replica.step(*mlp_batch(0))
    replica.optimizer.load_state_dict(states[dist.get_rank()])
    replica.train(1)
