"""Loss functions that do a part of the step's job, or none of it, and the warning for a step in pieces."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import SGD, Twins, assert_same_bits, batch, classify, force_pieces, small_mlp, state_of

import graphkiln


def differentiate(loss):
    loss.backward()


def two_losses(model, x, y):
    model.calls += 1
    first, second = model(x).square().mean(), classify(model, x.flip(0), y)
    first.backward()
    return second


def two_losses_out_of_sight(model, x, y):
    first, second = model(x).square().mean(), classify(model, x.flip(0), y)
    globals()["differentiate"](first)
    return second


def gradient_of_a_part(model, x, y):
    first, second = model(x).square().mean(), classify(model, x.flip(0), y)
    torch._dynamo.graph_break()
    (gradient,) = torch.autograd.grad(first, model[0].weight)
    return second * gradient.norm()


def cached(model, x, y):
    """Embeds chunks without a graph, and again with the same random numbers once their gradients are known."""
    states, embeddings = [], []
    for chunk in x.split(2):
        states.append(torch.get_rng_state())
        with torch.no_grad():
            embeddings.append(model(chunk))
    embeddings = [embedding.requires_grad_() for embedding in embeddings]
    loss = nn.functional.cross_entropy(torch.cat(embeddings), y)
    globals()["differentiate"](loss)

    def embed_again(scale):
        for chunk, state, embedding in zip(x.split(2), states, embeddings, strict=True):
            with torch.random.fork_rng(), torch.enable_grad():
                torch.set_rng_state(state)
                globals()["differentiate"]((model(chunk) * embedding.grad).sum() * scale)

    loss = loss.detach().requires_grad_()
    loss.register_hook(embed_again)
    return loss


@pytest.mark.parametrize("loss", [two_losses, two_losses_out_of_sight, gradient_of_a_part, cached])
def test_a_loss_that_differentiates_a_part(loss):
    model = nn.Sequential(*small_mlp(), nn.Dropout(0.3 * (loss is cached)))
    model.calls = 0
    twins = Twins(model, loss=loss, strict=False, accumulate=2, clip_grad_norm=0.05)
    with pytest.warns(UserWarning, match="train_step") as caught:
        for inputs in [batch() for _ in range(4)]:
            with torch.random.fork_rng():
                expected = twins.eager_step(*inputs)
            assert_close(twins.step(*inputs), expected)
            twins.assert_agree()
    assert model.calls == twins.eager_model.calls
    (message,) = [str(warning.message) for warning in caught if "train_step" in str(warning.message)]
    assert ("calls backward" in message) == (loss is not gradient_of_a_part)


@pytest.mark.parametrize("way", ["plain", "hooked", "eager", "strict", "bound"])
def test_a_scaled_loss_is_refused(way):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scale = scaler.scale if way == "bound" else lambda loss: scaler.scale(loss)
    twins = Twins(loss=lambda *arguments: scale(classify(*arguments)), strict=way == "strict")
    if way == "hooked":
        force_pieces(twins.optimizer)
    before = twins.state()
    for _ in range(2):
        with torch.autograd.set_detect_anomaly(way == "eager"), pytest.raises(RuntimeError, match=r"[sS]caler\.scale"):
            twins.step(*batch())
    assert_same_bits(twins.state(), before)
    assert scaler.scale(torch.ones(())) == 1024


def test_a_disabled_scaler_is_harmless():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    twins = Twins(loss=lambda *arguments: scaler.scale(classify(*arguments)), strict=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        twins.train(4)
    assert all("train_step" in str(warning.message) for warning in caught)
    assert twins.report.recompiles == []


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "pieces"])
@pytest.mark.parametrize("kind", ["closure", "partly"])
def test_a_copy_that_still_uses_the_original_model_is_refused(whole, kind):
    model = small_mlp()
    optimizer = SGD(model.parameters()) if whole else force_pieces(SGD(model.parameters()))
    body = model[0]
    losses = {
        "closure": lambda x, y: classify(model, x, y),
        "partly": partial(lambda head, x, y: classify(head, body(x), y), model[2]),
    }
    step = graphkiln.train_step(losses[kind], optimizer, strict=whole)
    step(*batch())
    copied_model, copied_optimizer, copied_step = copy.deepcopy((model, optimizer, step))
    before = state_of(model, optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="still uses the original model"):
            copied_step(*batch())
    assert_same_bits([state_of(model, optimizer), state_of(copied_model, copied_optimizer)], [before, before])


GLOBAL_MODEL = small_mlp()


def classify_with_global(x, y):
    return classify(GLOBAL_MODEL, x, y)


def test_a_pickle_trains_only_once_its_model_is_the_global(monkeypatch):
    step = graphkiln.train_step(classify_with_global, SGD(GLOBAL_MODEL.parameters()))
    model, step = pickle.loads(pickle.dumps((GLOBAL_MODEL, step)))
    with pytest.raises(RuntimeError, match="still uses the original model"):
        step(*batch())
    monkeypatch.setitem(globals(), "GLOBAL_MODEL", model)
    inputs = batch()
    assert step(*inputs) > step(*inputs)


@pytest.mark.parametrize("strict", [True, False])
def test_an_optimizer_of_another_model_is_refused(strict):
    step = graphkiln.train_step(partial(classify, small_mlp()), SGD(small_mlp().parameters()), strict=strict)
    with pytest.raises(RuntimeError, match="reaches none"):
        step(*batch())


def test_parameters_that_have_been_replaced_are_noticed():
    twins = Twins(strict=False)
    twins.train(2)
    twins.model.load_state_dict(small_mlp().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="reaches none"):
        twins.step(*batch())


def test_a_later_batch_may_miss_every_parameter():
    def loss(model, x, is_deep):
        return (model(x) if is_deep else model[0](x)).square().mean()

    twins = Twins(loss=loss, parameters=lambda model: model[2].parameters())
    for is_deep in (True, False, True):
        twins.check(batch()[0], is_deep)


def branching(model, x, y):
    return classify(model, x if x.sum() > 0 else -x, y)


def solving(model, x, y):
    return classify(model, x + 0 * torch.linalg.lstsq(x, x).solution.sum(), y)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"loss": branching}, r"a branch on a tensor's value.*test_loss_functions.py:\d+: return .*Use torch.where"),
        ({"loss": solving, "memory_budget": 4096}, r"the op linalg_lstsq.*not keep its memory_budget of 4096"),
        ({"optimizer": lambda x: force_pieces(SGD(x))}, r"SGD uses time.*twins.py:\d+.*Move that out"),
    ],
)
def test_a_step_in_pieces_warns_once(options, words):
    twins = Twins(strict=False, **options)
    with warnings.catch_warnings(action="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("error", "train_step")
        with pytest.raises(UserWarning, match=words):
            twins.step(*batch())
    twins.assert_agree()
    with pytest.warns(UserWarning, match=words) as caught:
        twins.train(4)
    assert sum("train_step" in str(warning.message) for warning in caught) == 1


def test_a_piece_that_only_passes_its_labels_on_does_not_depend_on_their_sizes():
    @torch.compiler.disable
    def matched(scores, labels):
        return sum(scores[row, label["classes"]].sum() for row, label in enumerate(labels))

    def loss(model, x, labels):
        return None if labels is None else matched(model(x), labels)

    twins = Twins(loss=loss, strict=False)
    for counts in [(2, 3), (1, 4), (3, 0), (5, 1)]:
        twins.check(batch(2)[0], [{"classes": torch.randint(3, (count,))} for count in counts])
    assert not twins.report.recompiles
