"""`grad_norm`, `skip_nonfinite`, `grad_scaler` and `dynamic`."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import ADAMW, SGD, Twins, assert_same_bits, batch, classify, force_pieces, small_mlp, state_of

import graphkiln

ROUTES = {"rule": ADAMW, "traced": torch.optim.NAdam, "pieces": lambda parameters: force_pieces(ADAMW(parameters))}
pytestmark = pytest.mark.filterwarnings("ignore:train_step cannot make one")


@pytest.mark.parametrize("route", ["rule", "pieces"])
def test_an_infinite_limit_only_measures(route):
    twins = Twins(optimizer=ROUTES[route], strict=False, clip_grad_norm=math.inf)
    norms, expected = [twins.step.grad_norm], [None]
    for inputs in (batch(), batch()):
        gradients = torch.autograd.grad(classify(twins.eager_model, *inputs), list(twins.eager_model.parameters()))
        twins.check(*inputs)
        norms.append(twins.step.grad_norm)
        expected.append(nn.utils.get_total_norm(gradients))
    assert_close(norms, expected)


@pytest.mark.parametrize("route", ROUTES)
def test_an_update_with_a_nonfinite_gradient_is_dropped_with_its_sums(route):
    twins = Twins(optimizer=ROUTES[route], strict=route != "pieces", skip_nonfinite=True, accumulate=2)
    for poison in (math.nan, math.inf):
        before, (x, y) = twins.state(), batch()
        twins.step(x * poison, y)
        twins.step(x, y)
        assert twins.step.was_skipped
        assert_same_bits(twins.state(), before)
        twins.train(2)
        assert not twins.step.was_skipped


def test_finite_gradients_whose_norm_overflows_are_applied():
    model = nn.ParameterList([torch.zeros(4)])
    twins = Twins(model, SGD, lambda model, x: (model[0] * x).sum(), skip_nonfinite=True)
    twins.check(torch.full((4,), 1e30))


@pytest.mark.parametrize("route", ROUTES)
def test_a_gradient_scaler_scales_skips_and_grows_as_in_eager(route):
    def loss(model, x, y, factor):
        return classify(model, x, y) * factor

    models = [model := small_mlp(), copy.deepcopy(model)]
    optimizers = [ROUTES[route](x.parameters()) for x in models]
    scalers = [torch.amp.GradScaler(model[0].bias.device.type, init_scale=2.0**100, growth_interval=2) for _ in models]
    step = graphkiln.train_step(partial(loss, model), optimizers[0], clip_grad_norm=0.1, grad_scaler=scalers[0])
    for factor in (1e10, 1, 1, 1e10, 1):
        inputs = *batch(), torch.tensor(float(factor))
        assert_close(step(*inputs), expected := loss(models[1], *inputs))
        scalers[1].scale(expected).backward()
        scalers[1].unscale_(optimizers[1])
        norm = nn.utils.clip_grad_norm_(models[1].parameters(), 0.1)
        scalers[1].step(optimizers[1])
        scalers[1].update()
        optimizers[1].zero_grad()
        assert step.was_skipped == (factor > 1) == (not step.grad_norm.isfinite())
        assert step.was_skipped or torch.isclose(step.grad_norm, norm)
        assert scalers[0].state_dict() == scalers[1].state_dict()
        assert_close(*map(state_of, models, optimizers))
    assert bool(graphkiln.explain(step).fallbacks) == (route == "pieces")


def test_dynamic_compiles_once_and_survives_a_pickle():
    twins = Twins(dynamic=True, skip_nonfinite=True)
    for size in (5, 7, 3):
        twins.check(*batch(size))
    assert twins.report.compilations == 1
    copied = pickle.loads(pickle.dumps(twins.step))
    copied(torch.full((4, 6), math.nan), batch(4)[1])
    assert copied.was_skipped


@pytest.mark.parametrize("name", ["skip_nonfinite", "grad_scaler", "dynamic"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(TypeError, match=name):
        Twins(**{name: "yes"})
