"""Gradients that wait for an update can be used, dropped, saved and restored."""

import copy
import io
import pickle
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, force_pieces, small_mlp, state_of

import graphkiln

both_ways = pytest.mark.parametrize("whole", [True, False], ids=["whole", "pieces"])


def twins_for(whole, **options):
    twins = Twins(strict=whole, **options)
    if not whole:
        force_pieces(twins.optimizer)
    return twins


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_ways
@pytest.mark.parametrize("limit", [None, 0.05])
def test_flush_updates_from_the_calls_so_far(whole, limit):
    twins = twins_for(whole, accumulate=3, clip_grad_norm=limit)
    for calls in (0, 2, 0, 4):
        twins.train(calls)
        twins.step.flush()
        twins.eager_flush()
        twins.assert_agree()
    twins.train(3)


def test_flush_counts_as_the_optimizers_step_for_a_scheduler():
    twins = Twins(accumulate=3)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in twins.optimizers]
    for _ in range(2):
        twins.train(2)
        twins.step.flush()
        twins.eager_flush()
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    twins.train(3)


def test_a_flush_that_fails_keeps_the_gradients():
    twins = Twins(accumulate=3, clip_grad_norm=0.05)
    twins.train(2)
    with twins.optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        twins.step.flush()
    twins.train(1)


@both_ways
@pytest.mark.parametrize("how", ["zero_grad", "rollback"])
def test_a_bad_batch_can_be_dropped(whole, how):
    twins = twins_for(whole, accumulate=2)
    twins.train(2)
    model_state, optimizer_state = copy.deepcopy((twins.model.state_dict(), twins.optimizer.state_dict()))
    assert twins.step(torch.full((5, 6), torch.nan), batch()[1]).isnan()
    if how == "zero_grad":
        twins.step.zero_grad()
    else:
        twins.model.load_state_dict(model_state)
        twins.optimizer.load_state_dict(optimizer_state)
    twins.train(4)


@pytest.mark.parametrize("use", ["flush", "state_dict", "pickle"])
def test_a_rollback_shows_without_a_call(use):
    twins = Twins(accumulate=2)
    twins.step(*batch())
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    step = pickle.loads(pickle.dumps(twins.step)) if use == "pickle" else twins.step
    if use == "flush":
        step.flush()
    assert step.state_dict()["calls"] == 0
    twins.assert_agree()


@both_ways
@pytest.mark.parametrize("step_first", [True, False])
@pytest.mark.parametrize("is_fresh", [True, False])
def test_training_resumes_between_updates_with_the_same_bits(whole, step_first, is_fresh):
    first, second = (twins_for(whole, optimizer=ADAMW, accumulate=3, clip_grad_norm=0.05) for _ in range(2))
    first.train(5)
    second.train(0 if is_fresh else 4)
    step_state = first.step.state_dict()
    saved = through_a_file([first.model.state_dict(), first.optimizer.state_dict()])
    batches = [batch() for _ in range(4)]
    for inputs in batches:
        first.step(*inputs)
    loads = list(zip((second.model, second.optimizer, second.step), [*saved, through_a_file(step_state)], strict=True))
    for owner, state in reversed(loads) if step_first else loads:
        owner.load_state_dict(state)
    for inputs in batches:
        second.step(*inputs)
    assert_same_bits(second.state(), first.state())
    assert_same_bits(loads[-1][1], step_state)


def test_a_step_that_never_ran_flushes_what_it_loaded():
    twins, other = Twins(accumulate=3), Twins(accumulate=3)
    other.step.load_state_dict(twins.step.state_dict())
    twins.train(2)
    other.model.load_state_dict(twins.model.state_dict())
    other.step.load_state_dict(twins.step.state_dict())
    other.step.flush()
    twins.eager_flush()
    assert_close(other.state(), state_of(twins.eager_model, twins.eager_optimizer))


def test_sparse_sums_are_saved_too():
    def make():
        table = nn.Embedding(7, 2, sparse=True)
        return Twins(table, torch.optim.SparseAdam, lambda model, ids: model(ids).sum(), accumulate=2, strict=False)

    twins, other = make(), make()
    twins.check(torch.tensor([1, 2]))
    other.model.load_state_dict(twins.model.state_dict())
    other.step.load_state_dict(through_a_file(twins.step.state_dict()))
    twins.check(torch.tensor([2, 5]))
    other.step(torch.tensor([2, 5]))
    assert_same_bits(other.state(), twins.state())


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state.update(accumulate=3), "accumulate=3"),
        (lambda state: state.update(parameters=2), "2 parameters"),
        (lambda state: state.update(calls=2), "2 calls"),
        (lambda state: state.update(calls=0), "0 calls"),
        (lambda state: state.update(part="rank 1 of 2"), "rank 1 of 2"),
        (lambda state: state.pop("gradients"), "gradients"),
        (lambda state: state["gradients"].update({3: torch.zeros(1)}), r"shape \[1\]"),
        (lambda state: state["gradients"].update({4: torch.zeros(3)}), "parameter 4"),
    ],
)
def test_a_mismatched_state_changes_nothing(change, message):
    twins = Twins(accumulate=2)
    twins.train(1)
    state = twins.step.state_dict()
    state["gradients"][0].zero_()
    change(state)
    with pytest.raises(ValueError, match=message):
        twins.step.load_state_dict(state)
    twins.train(1)


def test_a_pickle_names_no_folder():
    model = small_mlp()
    pickled = pickle.dumps(graphkiln.train_step(partial(classify, model), SGD(model.parameters())))
    assert Path(__file__).name.encode() in pickled
    assert str(Path(__file__).parent).encode() not in pickled


def test_a_pickle_of_the_first_release_goes_on_between_updates():
    start, model, optimizer, step = pickle.loads(Path(__file__).with_name("step_between_updates.pickle").read_bytes())
    twins = Twins(copy.deepcopy(model), loss=nn.Module.__call__, accumulate=2, clip_grad_norm=0.5)
    twins.eager_model.load_state_dict(start)
    for value in range(4):
        twins.eager_step(inputs := torch.full((1, 2), float(value)))
    assert step.state_dict()["calls"] == 1
    step(inputs)
    assert_close(state_of(model, optimizer), state_of(twins.eager_model, twins.eager_optimizer))
