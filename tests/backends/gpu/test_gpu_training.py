"""Whole training steps on the GPU's pipeline, against eager on the same device."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import TRITON
from torch import nn
from torch.testing import assert_close
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, small_mlp

import graphkiln


def small_bert(dropout=0.0):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return BertForSequenceClassification(BertConfig(vocab_size=50, max_position_embeddings=40, **sizes, **rates))


def bert_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def bert_batch(size=3, length=12):
    mask = torch.ones(size, length, dtype=torch.int64)
    mask[1:, length - 3 :] = 0
    return torch.randint(1, 50, (size, length)), mask, torch.randint(2, (size,))


def test_bert_follows_eager():
    twins = Twins(small_bert(), SGD, bert_loss, **TRITON)
    twins.train(3, bert_batch)
    assert not twins.report.fallbacks


def test_resnet_follows_eager():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8, num_labels=4)
    optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    twins = Twins(
        ResNetForImageClassification(config), optimizer, lambda m, x, y: classify(lambda x: m(x).logits, x, y), **TRITON
    )
    twins.train(3, lambda: (torch.randn(4, 3, 16, 16), torch.randint(4, (4,))))
    assert not twins.report.fallbacks


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAMW,
        partial(ADAMW, fused=True),
        partial(torch.optim.RMSprop, centered=True, momentum=0.5, eps=1e-2),
        torch.optim.Adagrad,
        graphkiln.Lamb,
    ],
)
def test_optimizers_read_live_settings_and_keep_their_state(optimizer):
    twins = Twins(optimizer=optimizer, **TRITON)
    for _ in range(4):
        twins.check(*batch())
        for each in twins.optimizers:
            each.param_groups[0]["lr"] *= 0.5


def test_clipping_accumulation_and_changing_batch_sizes():
    twins = Twins(clip_grad_norm=0.1, accumulate=2, **TRITON)
    for size in (5, 5, 9, 40, 9, 3):
        twins.check(*batch(size))


def test_all_updates_take_a_few_launches():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(10)))
    twins = Twins(model, ADAMW, **TRITON)
    twins.train(2)
    assert sum("sqrt" in kernel.ops for kernel in twins.report.kernels) <= 3


@pytest.mark.parametrize("position", [0, 2])
def test_a_bad_index_raises_and_changes_nothing(position):
    model = nn.Sequential(nn.Embedding(10, 6), nn.BatchNorm1d(6), small_mlp())
    twins, good = Twins(model, ADAMW, **TRITON), lambda: [torch.randint(10, (5,)), None, torch.randint(3, (5,))]
    for _ in range(3):
        twins.check(*good()[::2])
        before, bad = twins.state(), good()
        bad[position][3] = 10**12
        with pytest.raises(IndexError):
            twins.step(*bad[::2])
        assert_same_bits(twins.state(), before)


def test_bfloat16_autocast_stays_as_close_to_float32_as_eager_does():
    twins, exact = Twins(small_bert(), SGD, bert_loss, **TRITON), small_bert()
    exact.load_state_dict(twins.model.state_dict())
    inputs = bert_batch()
    bert_loss(exact, *inputs).backward()
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        twins.step(*inputs)
        twins.eager_step(*inputs)
    wanted = torch.cat([each.grad.flatten() for each in exact.parameters()])
    ours, theirs = (
        (
            torch.cat([state["momentum_buffer"].flatten() for state in map(each.state.get, model.parameters())])
            - wanted
        ).norm()
        for each, model in zip(twins.optimizers, twins.models, strict=True)
    )
    assert ours < 2 * theirs


def test_a_seed_repeats_a_step_with_dropout_under_deterministic_algorithms():
    inputs, model, losses = bert_batch(6), small_bert(0.3), []
    step = graphkiln.train_step(
        partial(bert_loss, model), torch.optim.SGD(model.parameters(), 0), strict=True, **TRITON
    )
    torch.use_deterministic_algorithms(True)
    try:
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            losses += [step(*inputs).item() for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert losses[:2] == losses[4:] and len(set(losses)) == 4


def test_torch_compile_trains_with_two_forwards_before_a_backward():
    from graphkiln.frontends.torch.backend import compile_graph

    twins = Twins(small_bert(), SGD, bert_loss)
    compiled = torch.compile(twins.model, backend=compile_graph, options={"strict": True, "target": "triton"})
    for _ in range(2):
        batches = bert_batch(), bert_batch()
        for model in (compiled, twins.eager_model):
            sum(bert_loss(model, *each) for each in batches).backward()
        assert_close(*([each.grad for each in model.parameters()] for model in twins.models))


def test_a_profile_times_every_launch():
    twins = Twins(**TRITON)
    with graphkiln.profile():
        twins.train(2)
    assert all(0 < kernel.seconds < 10 for kernel in twins.report.kernels)
    assert "of limit" in repr(twins.report)


@pytest.mark.cuda
def test_work_follows_the_callers_stream():
    twins, stream = Twins(), torch.cuda.Stream()
    twins.train(3)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            x, y = batch()
            torch.cuda._sleep(50_000_000)
            twins.check(x.mul_(3), y)


@pytest.mark.cuda
def test_inputs_and_scalars_may_come_from_the_host():
    def loss(model, x, y, scale):
        return F.cross_entropy(model(x.to("cuda")) * scale, y)

    twins = Twins(loss=loss)
    for scale in (0.5, 1.5, 2.5, 3.5):
        x, y = batch()
        twins.check(x.cpu(), y, scale)


@pytest.mark.cuda
def test_memory_stays_level_while_outputs_and_inputs_move():
    twins, kept, data = Twins(), [], torch.randn(1001, 6)
    for start in range(200):
        kept.append(twins.step(data[start : start + 5], torch.randint(3, (5,))))
        if start == 20:
            level = torch.cuda.memory_allocated()
    kept = [each.item() for each in kept]
    assert torch.cuda.memory_allocated() <= level and len(set(kept)) > 190
