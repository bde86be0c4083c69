"""Whole models against eager, and the shapes of what goes in and comes out."""

import collections
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification
from twins import SGD, Twins, assert_same_bits, batch, classify, force_pieces, small_mlp

import graphkiln

VOCABULARY = 50
# The gradient of attention's key bias is only rounding noise, which the default eps would turn into a step.
BERT_ADAMW = partial(torch.optim.AdamW, lr=1e-3, eps=1e-5)


def tiny_bert(kind, layers):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": VOCABULARY}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(BertConfig(num_hidden_layers=layers, max_position_embeddings=32, **sizes, **no_dropout))


def sentences(size=4, length=10):
    mask = torch.ones(size, length, dtype=torch.long)
    mask[1:, length * 3 // 4 :] = 0
    return torch.randint(VOCABULARY, (size, length)), mask, torch.randint(2, (size,))


def bert_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def test_mlp_follows_eager():
    layers = nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()
    twins = Twins(nn.Sequential(*layers, nn.Linear(128, 10)), partial(torch.optim.AdamW, lr=1e-4))
    twins.train(20, lambda: (torch.randn(64, 64), torch.randint(10, (64,))))
    assert (twins.report.compilations, twins.report.fallbacks) == (1, [])


def test_bert_follows_eager():
    twins = Twins(tiny_bert(BertForSequenceClassification, 2), BERT_ADAMW, bert_loss)
    twins.train(20, sentences)
    assert (twins.report.compilations, twins.report.fallbacks) == (1, [])


def test_a_bad_token_or_label_changes_nothing():
    twins = Twins(tiny_bert(BertForSequenceClassification, 1), BERT_ADAMW, bert_loss)
    for position, value in [(0, VOCABULARY), (0, -1), (2, 2), (2, -1)]:
        before, inputs = twins.state(), sentences()
        inputs[position].view(-1)[-1] = value
        with pytest.raises(IndexError):
            twins.step(*inputs)
        assert_same_bits(twins.state(), before)
        twins.check(*sentences())


def test_bert_takes_other_sizes_and_lengths():
    twins = Twins(tiny_bert(BertForSequenceClassification, 1), BERT_ADAMW, bert_loss)
    for size, length in [(4, 10), (3, 12), (5, 7), (2, 17), (6, 16), (4, 10)]:
        twins.check(*sentences(size, length))
    assert twins.report.compilations == 2


def test_bert_pretraining_with_tied_weights_lamb_and_clipping():
    def loss(model, ids, mask, follows):
        words = torch.where(ids % 3 == 0, ids, -100)
        return model(input_ids=ids, attention_mask=mask, labels=words, next_sentence_label=follows).loss

    model = tiny_bert(BertForPreTraining, 1)
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight
    # LAMB scales any direction up to the weight's norm, so a gradient of pure noise has no right answer.
    model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
    twins = Twins(model, graphkiln.Lamb, loss, clip_grad_norm=0.5)
    twins.train(6, sentences)
    assert (twins.report.compilations, twins.report.fallbacks) == (1, [])


def test_a_module_with_keywords_returns_its_model_output():
    model, (ids, mask, labels) = tiny_bert(BertForSequenceClassification, 1), sentences()
    expected = model(input_ids=ids, attention_mask=mask, labels=labels)
    step = graphkiln.train_step(model, SGD(model.parameters()), strict=True)
    output = step(input_ids=ids, attention_mask=mask, labels=labels)
    assert type(output) is type(expected)
    assert_close(dict(output), dict(expected))
    assert not output.logits.requires_grad


def test_batch_sizes_soon_stop_recompiling():
    twins = Twins()
    for size in [5, 7, 2, 15, 16, 17, 33, 5]:
        twins.check(*batch(size))
    assert twins.report.compilations == 2
    twins.check(*batch(1))


def test_a_python_number_does_not_go_stale():
    twins = Twins(loss=lambda model, x, y, scale: classify(model, x, y) * scale)
    for scale in [0.5, 1.5, 0.25, 2.0, 0.75]:
        twins.check(*batch(), scale)
    assert twins.report.compilations <= 2


def test_strided_inputs():
    twins = Twins()
    for x in [torch.randn(6, 5).t(), torch.randn(7, 12)[2:, ::2], torch.randn(6).expand(5, 6)]:
        twins.check(x, torch.randint(3, (5,)))


Result = collections.namedtuple("Result", "logits loss")


@pytest.mark.parametrize("strict", [True, False], ids=["whole", "pieces"])
@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, logits: (loss.reshape(1), {"logits": logits, "name": "x"}),
        lambda loss, logits: {"mean": logits.mean(), "loss": loss},
        lambda loss, logits: {"total": loss, "logits": logits.t()},
        lambda loss, logits: Result(logits, loss),
    ],
    ids=["tuple", "named", "first", "field"],
)
def test_results_keep_their_structure_and_are_the_callers(pack, strict):
    def packed(model, x, y):
        logits = model(x)
        return pack(nn.functional.cross_entropy(logits, y), logits)

    twins = Twins()
    if not strict:
        force_pieces(twins.optimizer)
    step = graphkiln.train_step(partial(packed, twins.model), twins.optimizer, strict=strict)
    actual, expected = [], []
    for inputs in [batch() for _ in range(3)]:
        actual.append(step(*inputs))
        expected.append(packed(twins.eager_model, *inputs))
        twins.eager_step(*inputs)
    (leaves, structure), (expected_leaves, expected_structure) = map(
        torch.utils._pytree.tree_flatten, (actual, expected)
    )
    assert structure == expected_structure
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            assert_close(leaf, expected_leaf, check_stride=True)
            assert not leaf.requires_grad


def test_a_gradient_penalty():
    def loss(model, x, y):
        hidden = model[0](x)
        (slope,) = torch.autograd.grad(model[1:](hidden).sum(), hidden, create_graph=True)
        return classify(model, x, y) + slope.square().sum()

    Twins(loss=loss).train()


def test_the_report_prints_its_figures():
    model = small_mlp()
    step = graphkiln.train_step(partial(classify, model), SGD(model.parameters()))
    assert graphkiln.explain(step).compilations == 0
    step(*batch())
    report = graphkiln.explain(step)
    assert report.kernels
    assert 0 < report.lower_bound_bytes <= report.arena_bytes
    assert str(report).split()[:2] == ["kernels", str(len(report.kernels))]
    with pytest.raises(TypeError, match="train_step"):
        graphkiln.explain(model)


def test_the_report_on_a_compiled_module_covers_forward_and_backward():
    compiled = torch.compile(small_mlp(), backend="graphkiln")
    classify(compiled, *batch()).backward()
    report = graphkiln.explain(compiled)
    assert (report.compilations, report.fallbacks) == (2, [])
    assert all(each.name and each.ops for each in report.kernels)
