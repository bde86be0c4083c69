import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import SWEEP, in_sweep, on_ranks
from replicas import ADAMW, LAMB, SGD, Replica, assert_equal_on_all_ranks, call, classify, mlp, mlp_batch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import graphkiln


def concatenated(batches):
    return [torch.cat(each) for each in zip(*batches, strict=True)]


def images(rank):
    return torch.randn(3, 3, 8, 8), torch.randint(3, (3,))


def convolutional(norm):
    layers = nn.Conv2d(3, 8, 3, bias=False), norm, nn.ReLU(), nn.Conv2d(8, 16, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


def train_bert(lengths, width=16, layers=1, **options):
    from transformers import BertConfig, BertForSequenceClassification

    def batch(length, rank):
        ids = torch.randint(1, 20_000, (2, length(rank)))
        ids[:, 0] = 101  # One row gets a gradient from every rank.
        return ids, torch.ones_like(ids), torch.randint(2, (2,))

    def padded(batches):
        longest = max(ids.shape[1] for ids, _, _ in batches)
        return concatenated([(*(F.pad(x, (0, longest - x.shape[1])) for x in each[:2]), each[2]) for each in batches])

    def loss(model, ids, mask, labels):
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 2}
    config = BertConfig(num_hidden_layers=layers, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    replica = Replica(BertForSequenceClassification(config), ADAMW, loss, join=padded, **options)
    for length in lengths:
        replica.train(1, partial(batch, length))
    return replica


@on_ranks
def test_bert_with_a_length_for_each_rank_equals_one_process():
    replica = train_bert([lambda rank: 6 + 30 * rank] * 2)
    # Only the rows that were used travel, and not the table.
    assert replica.step.traffic.nbytes < replica.model.bert.embeddings.word_embeddings.weight.nbytes / 10


@in_sweep
@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True, "clip_grad_norm": 0.01}])
@on_ranks
def test_bert_mini_whose_ranks_recompile_at_different_steps(options):
    lengths = [lambda rank: 8, lambda rank: 8 + 3 * (rank == 1), lambda rank: 8 + 40 * rank, lambda rank: 30 - rank]
    train_bert(lengths, width=256, layers=4, **options)


@on_ranks
def test_a_convolutional_net_equals_one_process():
    Replica(convolutional(nn.GroupNorm(2, 8)), batch=images, join=concatenated).train()


@pytest.mark.parametrize("stance", ["default", "force_eager"])
@on_ranks
def test_starting_weights_and_batch_norm_are_those_of_distributed_data_parallel(stance):
    torch.manual_seed(dist.get_rank())
    model = convolutional(nn.BatchNorm2d(8))
    model[0].weight.requires_grad_(False)
    model[1].running_mean.normal_()
    theirs = DistributedDataParallel(copy.deepcopy(model))
    optimizer = SGD(theirs.parameters())
    trained = [each for each in model.parameters() if each.requires_grad]
    step = graphkiln.train_step(partial(classify, model), SGD(trained), process_group=dist.group.WORLD)
    assert_close(model.state_dict(), theirs.module.state_dict())
    for _ in range(3):
        batch = images(0)
        (expected := classify(theirs, *batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.compiler.set_stance(stance):
            assert_close(step(*batch), expected)
    with torch.no_grad():  # This call gives the wrapped model rank 0's statistics.
        assert_close(model.eval()(batch[0]), theirs.eval()(batch[0]))
    assert_close(model.state_dict(), theirs.module.state_dict())
    assert bool(graphkiln.explain(step).fallbacks) == (stance == "force_eager")


@on_ranks
def test_accumulation_exchanges_once_for_each_update():
    replica, counts = Replica(accumulate=2, clip_grad_norm=0.05), []
    for _ in range(4):
        counts.append(replica.train(1).step.traffic.collectives)
    assert counts == [0, 2, 0, 2]  # one bucket of gradients, and their norm


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (LAMB, {"clip_grad_norm": 0.05}),
        pytest.param(ADAMW, {"accumulate": 2}, marks=in_sweep),
        pytest.param(partial(SGD, dampening=0.5), {}, marks=in_sweep),
        pytest.param(partial(torch.optim.Adagrad, initial_accumulator_value=0.1), {}, marks=in_sweep),
        pytest.param(partial(torch.optim.RMSprop, eps=0.1, momentum=0.5, centered=True), {}, marks=in_sweep),
    ],
)
@on_ranks
def test_sharded_state_gives_the_same_weights(optimizer, options):
    replica = Replica(optimizer=optimizer, shard_optimizer=True, **options).train(4)
    sizes = {each.numel() for each in replica.optimizer.state[replica.model[2].weight].values()}
    assert max(sizes) <= 33 * 35 // dist.get_world_size() + 33


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 200) for _ in range(3))

    def forward(self, x, y, choice):
        return F.cross_entropy(self.experts[int(choice)](x), y)


@pytest.mark.parametrize("options", [{}, pytest.param({"accumulate": 2, "shard_optimizer": True}, marks=in_sweep)])
@on_ranks
def test_a_parameter_is_trained_if_any_rank_uses_it(options):
    replica = Replica(Experts(), ADAMW, call, **options)
    replica.train(2, lambda rank: (*mlp_batch(rank), str(rank % 2)))
    replica.train(2, lambda rank: (*mlp_batch(rank), "0"))
    assert replica.model.experts[2].weight not in replica.optimizer.state


class Tables(nn.Module):
    """Each is just large enough for its gradient to travel as rows."""

    ROWS = 4099

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, 64, padding_idx=0) for _ in range(2))

    def forward(self, ids, used):
        return sum(self.tables[int(each)](ids).sin().sum(1).mean() for each in used)


@pytest.mark.parametrize(
    ("dtype", "shards"), [(torch.float32, True), pytest.param(torch.float64, False, marks=in_sweep)], ids=str
)
@on_ranks
def test_a_tables_gradient_travels_as_rows_while_they_are_few(dtype, shards):
    replica, sent = Replica(Tables().to(dtype), SGD, call, shard_optimizer=shards), []

    def batch(count, rank):
        ids = torch.randint(Tables.ROWS, (count + 70 * rank,))
        ids[:4] = torch.tensor([0, 1, 1, Tables.ROWS - 1])
        return ids, "01" if rank else "0"

    for count in (9, Tables.ROWS) if SWEEP else (9,):
        sent.append(replica.train(2, partial(batch, count)).step.traffic.nbytes / replica.model.tables[0].weight.nbytes)
    gathered = 2 if shards else 0
    assert sent[0] < gathered + 0.6 and all(each >= gathered + 2 for each in sent[1:])


class Tied(nn.Module):
    """A loop, a weight that is used twice, and one that is not row-major."""

    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(70, 16), nn.LSTM(16, 16, batch_first=True)
        self.turned = nn.Parameter(torch.randn(70, 70).T / 8)

    def forward(self, ids):
        return (self.cell(self.table(ids))[0][:, -1] @ self.table.weight.T) @ self.turned


@in_sweep
@pytest.mark.parametrize("shards", [False, True])
@on_ranks
def test_a_recurrent_model_with_tied_and_transposed_weights(shards):
    def batch(rank):
        return torch.randint(70, (3, 4 + 3 * rank)), torch.randint(70, (3,))

    Replica(Tied(), ADAMW, batch=batch, shard_optimizer=shards).train()


@in_sweep
@on_ranks
def test_groups_train_apart_and_weights_of_mixed_dtypes_stay_equal_within_each():
    group, _ = dist.new_subgroups(dist.get_world_size() // 2)
    torch.manual_seed(dist.get_rank())
    model = nn.ModuleList(nn.Linear(6, 200, dtype=each) for each in (torch.bfloat16, torch.float32, torch.float16))
    theirs = DistributedDataParallel(copy.deepcopy(model), process_group=group)

    def loss(model, x, y):
        return F.cross_entropy(sum(each(x.to(each.weight.dtype)).float() for each in model), y)

    step = graphkiln.train_step(partial(loss, model), SGD(model.parameters()), process_group=group, strict=True)
    step(*(batch := mlp_batch(0)))
    loss(theirs.module, *batch).backward()
    for each in theirs.parameters():
        dist.all_reduce(each.grad.div_(group.size()), group=group)
    SGD(theirs.parameters()).step()
    assert_close(model.state_dict(), theirs.module.state_dict(), rtol=0.01, atol=1e-3)
    assert step.traffic.collectives == 3


@on_ranks
def test_a_graph_break_on_one_rank_takes_all_through_pieces():
    def loss(model, x, y, breaks):
        if breaks:
            torch._dynamo.graph_break()
        return classify(model, x, y)

    replica = Replica(optimizer=ADAMW, loss=loss, strict=False, shard_optimizer=True, clip_grad_norm=0.05)
    for broken in (None, 1, None):
        replica.train(1, lambda rank, broken=broken: (*mlp_batch(rank), rank == broken))
    (fallback,) = graphkiln.explain(replica.step).fallbacks
    assert "graph break" in fallback.why and ("on rank 1" in fallback.why) == (dist.get_rank() != 1)
    assert replica.optimizer.state[replica.model[2].weight]["exp_avg"].ndim == 1


@on_ranks
def test_an_unknown_optimizer_with_sparse_gradients_and_accumulation():
    model = nn.ModuleList(nn.Embedding(40, 3, sparse=True) for _ in range(2))
    optimizer = type("Unknown", (torch.optim.SparseAdam,), {})

    def batch(rank):
        return torch.randint(40, (3, 2)), rank

    def loss(tables, ids, rank):
        return sum(each(ids).sin().mean() for each in tables[: 1 + rank])

    with torch.compiler.set_stance("force_eager"):
        Replica(model, lambda x: optimizer(list(x), eps=1e-3), loss, batch, strict=False, accumulate=2).train(4)


@on_ranks
def test_tritons_pipeline():
    replica = Replica(optimizer=ADAMW, shard_optimizer=True, clip_grad_norm=0.05, options={"target": "triton"})
    replica.train(2)
    before, (x, y) = replica.state(), mlp_batch(0)
    with pytest.raises(IndexError if dist.get_rank() else graphkiln.RankError):
        replica.step(x, y + 9 * dist.get_rank())
    assert_close(replica.state(), before, rtol=0, atol=0)


@on_ranks
def test_a_model_among_the_arguments_and_a_new_group_start_from_rank_zero():
    torch.manual_seed(dist.get_rank())
    model = mlp()
    optimizer = SGD(model[0].parameters())
    model[2:].requires_grad_(False)
    step = graphkiln.train_step(classify, optimizer, process_group=dist.group.WORLD)
    with torch.compiler.set_stance("force_eager"):
        step(model, *mlp_batch(0))
        model[4] = nn.Linear(35, 3)
        optimizer.add_param_group({"params": model[4].parameters()})
        step(model, *mlp_batch(0))
        model, step = pickle.loads(pickle.dumps((model, step)))
        step(model, *mlp_batch(0))
    assert_equal_on_all_ranks(model.state_dict())


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 600)

    def forward(self, x):
        return self.third(self.second(self.first(x).tanh()).tanh())


@on_ranks
def test_distributed_data_parallel_under_torch_compile():
    # Buckets this small make Dynamo cut the graph, so that gradients can leave early.
    model = Wide()
    ours, theirs = (DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    compiled = torch.compile(ours, backend="graphkiln", options={"strict": True})
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        batch = mlp_batch(0)
        for each in (compiled, theirs):
            each.zero_grad()
            classify(each, *batch).backward()
        assert_close([each.grad for each in ours.parameters()], [each.grad for each in theirs.parameters()])
    report = graphkiln.explain(compiled)
    assert report.compilations > 2 and not report.fallbacks, report
