"""Programs whose meaning PyTorch's tracing loses. Each runs by every route, and must give eager's result."""

import contextlib
import os
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graphkiln

SWEEP = bool(os.environ.get("GRAPHKILN_SWEEP"))
# A whole step that meets one of these faults goes on in pieces, so that route adds little.
routes = pytest.mark.parametrize("route", ["compile", "whole", *["pieces"] * SWEEP])
pytestmark = pytest.mark.filterwarnings("ignore:train_step cannot make one")


def kilned(function, strict=False, **settings):
    return torch.compile(function, backend="graphkiln", options={"strict": strict}, **settings)


class OtherSgd(torch.optim.SGD):
    """A step runs in pieces with an optimizer that reads the clock."""

    def step(self):
        return time.time() and super().step()


def trained(make, route, batches, strict=False):
    """`make` gives a module and its loss function. Returns the losses and the final state, and the fallbacks."""
    torch.manual_seed(0)
    np.random.seed(0)
    model, loss_fn = make()
    optimizer = (OtherSgd if route == "pieces" else torch.optim.SGD)(model.parameters(), lr=0.1, weight_decay=0.1)
    if route in ("whole", "pieces"):
        compiled = graphkiln.train_step(loss_fn, optimizer, strict=strict)
        losses = [compiled(batch) for batch in batches]
    else:
        compiled, losses = kilned(loss_fn, strict) if route == "compile" else loss_fn, []
        for batch in batches:
            optimizer.zero_grad()
            losses.append(compiled(batch))
            losses[-1].backward()
            optimizer.step()
    fallbacks = [] if route == "eager" else [str(fallback) for fallback in graphkiln.explain(compiled).fallbacks]
    return (losses, model.state_dict()), [text for text in fallbacks if "OtherSgd" not in text]


def assert_trains_as_eager(make, route, reason=None, batches=None):
    """With no `reason`, all of it must be compiled."""
    batches = batches or [torch.tensor([[0.5, -1.0], [2.0, 3.0]])] * 2
    actual, fallbacks = trained(make, route, batches)
    assert_close(actual, trained(make, "eager", batches)[0])
    assert any(reason in text for text in fallbacks) if reason else not fallbacks, fallbacks


def assert_strict_refuses(make, route, reason):
    with pytest.raises(graphkiln.Unsupported, match=reason):
        trained(make, route, [torch.ones(2, 2)], strict=True)


def linear_with(loss):
    def make():
        model = nn.Linear(2, 2)
        return model, lambda x: loss(model(x))

    return make


def test_dynamo_is_as_before_once_a_frame_is_compiled():
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    stock = translator.step
    assert kilned(lambda x, s: s * x.sum(), strict=True)(torch.ones(2), np.float64(0.3)).dtype is torch.float32
    assert translator.step is stock and not torch._dynamo.callback_handler.end_callbacks


def test_a_bound_method_has_its_function():
    def scaled(model, x):
        return x * 2 if getattr(model.extra_repr, "__func__", None) is nn.Module.extra_repr else x

    assert kilned(scaled, fullgraph=True)(nn.Tanh(), torch.ones(1)) == 2


# Autocast


@pytest.mark.parametrize("route", ["compile", "whole", "eager"])
@pytest.mark.filterwarnings("ignore:.*(anomaly|Anomaly)")
def test_the_callers_autocast_does_not_cover_the_backward_pass(route):
    w = nn.Parameter(torch.ones(1, 1))

    def loss_fn(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).sum()

    optimizer = torch.optim.SGD([w], lr=1)
    call = (
        kilned(loss_fn, True)
        if route == "compile"
        else graphkiln.train_step(loss_fn, optimizer, strict=route == "whole")
    )
    with torch.autocast("cpu", torch.float16), torch.autograd.set_detect_anomaly(route == "eager"):
        loss = call(torch.tensor([[1e5]]))
    if route == "compile":
        loss.backward()
        optimizer.step()
    assert w.item() == 1 - 1e5


# Custom functions under torch.func


class Sign(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


SLOPE = 3.0


class SteepSign(Sign):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * SLOPE

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * SLOPE


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda h: f(h).sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x)[0],
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda h: (f(h) * h).sum()))(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_custom_backward_is_compiled_under_a_transform(name):
    if name == "vmap of grad" and torch.__version__ >= "2.15":
        pytest.skip("Dynamo fails on vmap of grad of a custom function, before it calls a backend")
    x, transform = torch.tensor([[0.5, -2.0], [1.0, 3.0]]), TRANSFORMS[name]
    assert_close(kilned(lambda x: transform(Sign.apply, x), strict=True)(x), transform(Sign.apply, x))


def test_a_custom_jvp_is_kept():
    def tangent(x):
        return func.jvp(SteepSign.apply, (x,), (x,))[1]

    assert_close(kilned(tangent)(torch.ones(2)), torch.full((2,), SLOPE))


@routes
@pytest.mark.parametrize("function, reason", [(Sign, None), (SteepSign, "SteepSign")])
def test_training_through_a_transformed_custom_function(route, function, reason):
    if function is Sign and route != "pieces" and torch.__version__ >= "2.15":
        pytest.skip("Dynamo fails on vmap of grad of a custom function, before it calls a backend")

    def loss(h):
        return (TRANSFORMS["vmap of grad"](function.apply, h) * func.vmap(lambda row: function.apply(row))(h)).sum()

    assert_trains_as_eager(linear_with(loss), route, reason)


def test_a_trace_that_fails_inside_a_transform_leaves_it():
    loss = linear_with(lambda h: func.hessian(lambda v: (v.sin() * v).sum())(h[0]).sum())
    assert_trains_as_eager(loss, "whole", "in pieces")


def test_a_second_derivative_passes_through_a_custom_function():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    loss = linear_with(lambda h: torch.autograd.grad(Exp.apply(h).sum(), h, create_graph=True)[0].mean() + h.sum())
    assert_trains_as_eager(loss, "whole")


# Python state in the backward pass

GAIN = 1.0


class Config:
    k = 1.0


def state_of_kind(kind):
    """A function that reads a number, and one that raises it."""
    config, table, items, k = Config(), {"k": 1.0}, [1.0], 1.0
    globals()["GAIN"] = 1.0

    def raise_global():
        global GAIN
        GAIN += 1

    def raise_cell():
        nonlocal k
        k += 1

    return {
        "attribute": (lambda: config.k, lambda: setattr(config, "k", config.k + 1)),
        "global": (lambda: GAIN, raise_global),
        "closure": (lambda: k, raise_cell),
        "dict": (lambda: table["k"], lambda: table.update(k=table["k"] + 1)),
        "list": (lambda: items[-1], lambda: items.append(items[-1] + 1)),
    }[kind]


def scaling_gradient(by, way):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * by()

    def hooked(h):
        h = h * 1
        h.register_hook(lambda gradient: gradient * by())
        return h

    return hooked if way == "hook" else lambda h: Scale.apply(h)


KINDS = "attribute", "global", "closure", "dict", "list"
kinds = pytest.mark.parametrize("kind", KINDS)
kinds_and_ways = pytest.mark.parametrize(
    "kind, way", [*((kind, "hook") for kind in KINDS), *((kind, "function") for kind in KINDS[: 5 if SWEEP else 1])]
)


@kinds_and_ways
def test_the_backward_pass_sees_state_that_the_loss_changes(kind, way):
    def make():
        read, change = state_of_kind(kind)
        scale = scaling_gradient(read, way)

        def loss(h):
            h = scale(h)
            change()
            return h.sum()

        return linear_with(loss)()

    assert_trains_as_eager(make, "whole", "after the forward call", [torch.ones(1, 2)])


@kinds_and_ways
def test_the_backward_pass_sees_state_that_the_caller_changes(kind, way):
    read, change = state_of_kind(kind)
    scale, x = scaling_gradient(read, way), torch.ones(2, requires_grad=True)
    loss = kilned(lambda x: scale(x).sum())(x)
    change()
    loss.backward()
    assert x.grad.tolist() == [2, 2]


@kinds
def test_a_graph_that_may_not_break_checks_the_state_in_the_backward_pass(kind):
    read, change = state_of_kind(kind)
    scale, x = scaling_gradient(read, "function"), torch.ones(2, requires_grad=True)
    compiled = kilned(lambda x: scale(x).sum(), fullgraph=True)
    compiled(x).backward()
    assert x.grad.tolist() == [1, 1]
    loss = compiled(x)
    change()
    with pytest.raises(graphkiln.Unsupported, match="has changed"):
        loss.backward()


def test_a_hook_sees_a_buffer_that_is_replaced():
    class Hooked(Counting):
        def forward(self, x):
            h = nn.Linear.forward(self, x)
            h.register_hook(lambda gradient: gradient * self.calls)
            self.calls = self.calls + 1
            return h.sum()

    assert_trains_as_eager(lambda: (Hooked(),) * 2, "whole", "pieces")


@routes
def test_recomputation_sees_state_that_the_loss_changes(route):
    def make():
        read, change = state_of_kind("attribute")

        def loss(h):
            h = checkpoint(lambda h: (h * read()).sin(), h, use_reentrant=False)
            change()
            return h.sum()

        return linear_with(loss)()

    assert_trains_as_eager(make, route, "after the forward call")


@kinds
def test_recomputation_sees_state_that_the_caller_changes(kind):
    def gradient(wrap):
        read, change = state_of_kind(kind)
        x = torch.ones(2, requires_grad=True)
        loss = wrap(lambda x: checkpoint(lambda h: (h * read()).sin(), x * 2, use_reentrant=False).sum())(x)
        change()
        loss.backward()
        return x.grad

    assert_close(gradient(kilned), gradient(lambda function: function))


def test_a_change_that_no_source_shows_is_an_error_for_a_compiled_checkpoint():
    model = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU())
    compiled = kilned(lambda x: checkpoint(model, x, use_reentrant=False).sum(), fullgraph=True)
    (compiled(torch.ones(2)) + compiled(torch.zeros(2))).backward()
    loss = compiled(torch.ones(2))
    vars(model[1]).update(negative_slope=0.5)
    with pytest.raises(graphkiln.Unsupported, match="has changed"):
        loss.backward()


@routes
def test_a_hook_that_is_removed_does_not_run(route):
    def loss(h):
        h.register_hook(lambda gradient: gradient * 3).remove()
        return h.sum()

    batches = [torch.ones(1, 2)]
    assert_close(trained(linear_with(loss), route, batches)[0], trained(linear_with(loss), "eager", batches)[0])


@routes
def test_hooks_made_in_a_loop_share_its_variable(route):
    def loss(h):
        for k in (2.0, 3.0):
            h = h + 1
            h.register_hook(lambda gradient: gradient * k)  # noqa: B023
        return h.sum()

    batches = [torch.ones(1, 2)]
    assert_close(trained(linear_with(loss), route, batches)[0], trained(linear_with(loss), "eager", batches)[0])


@routes
def test_a_backward_that_reads_only_its_context_is_compiled(route):
    class Reverse(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, config):
            ctx.k, ctx.shape = config.k, x.shape
            return x * 1

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            return -ctx.k * gradient.reshape(ctx.shape).to(torch.float32), None

    def make():
        config = Config()

        def loss(h):
            h = Reverse.apply(h, config)
            config.k = 2.0
            return h.sum()

        return linear_with(loss)()

    assert_trains_as_eager(make, route)


def test_a_whole_step_is_compiled_if_the_state_changes_only_between_calls():
    read, change = state_of_kind("attribute")
    scale, w = scaling_gradient(read, "function"), nn.Parameter(torch.zeros(1))
    step = graphkiln.train_step(lambda: scale(w).sum(), torch.optim.SGD([w], lr=1), strict=True)
    step(), change(), step()
    assert w.item() == -3


# Unused results


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_result_gives_no_gradient(dynamic):
    a, b, c = (torch.ones(4, requires_grad=True) for _ in range(3))

    def results(x):
        left, right = (c * x).split([1, x.shape[0] - 1])
        return a * x + left, b * x, (a - 1).log() * x, right * 2

    compiled, x = kilned(results, strict=True, dynamic=dynamic), torch.arange(4.0)
    for used in ([0], [1, 3], [0, 1, 2, 3]):
        gradients = [
            torch.autograd.grad(sum(values[i].sum() for i in used), (a, b, c), allow_unused=True)
            for values in (compiled(x), results(x))
        ]
        assert_close(*gradients, equal_nan=True)


@routes
def test_no_gradient_crosses_a_graph_break_for_an_unused_result(route):
    def make():
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

        def loss_fn(x):
            unused = model[1](x)
            torch._dynamo.graph_break()
            first, second = model[0](x) * 2, unused * 3
            torch._dynamo.graph_break()
            return first.sum() + second.detach().sum()

        return model, loss_fn

    assert_trains_as_eager(make, route, None if route == "compile" else "pieces" * (route == "whole"))


def test_a_custom_backward_gets_zeros_for_its_unused_result():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * 2, b * 2

        @staticmethod
        def backward(ctx, first, second):
            return first, second + 1

    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    kilned(lambda a, b: Pair.apply(a, b), strict=True)(a, b)[0].backward()
    assert (a.grad.item(), b.grad.item()) == (1, 1)


# Recomputation


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x) * self.calls.clone()


def checkpointed(layer, reentrant):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), layer())
        return model, lambda x: (checkpoint(model[1], model[0](x), use_reentrant=reentrant) * x).sum()

    return make


@routes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(2), Counting])
def test_recomputation_writes_again(route, reentrant, layer):
    assert_trains_as_eager(checkpointed(layer, reentrant), route, None if route == "whole" else "recomputation")


def test_recomputation_stops_at_the_last_value_that_is_needed():
    class CountingLast(Counting):
        def forward(self, x):
            y = x.tanh()
            self.calls.add_(1)
            return y + 1

    assert_trains_as_eager(checkpointed(CountingLast, False), "whole")


def test_recomputation_that_writes_draws_the_same_numbers():
    assert_trains_as_eager(
        checkpointed(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), False), "whole", "random"
    )


@routes
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_of_plain_data_trains_nothing(route):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return model, lambda x: model[1](checkpoint(model[0], x, use_reentrant=True)).sum()

    assert_trains_as_eager(make, route, "reentrant")


@routes
def test_a_checkpoint_that_writes_only_its_own_values_is_compiled(route):
    def layer():
        return nn.Sequential(nn.BatchNorm1d(2).eval(), nn.ReLU(inplace=True))

    assert_trains_as_eager(checkpointed(layer, False), route)


@pytest.mark.parametrize("restores", [True, False])
def test_a_checkpoint_may_set_an_attribute_that_it_restores(restores):
    def make():
        model, config = nn.Linear(2, 2), Config()
        config.scales = None

        def region(h):
            previous, config.scales = config.scales, {"k": 2.0 if config.scales is None else 3.0}
            h = (h * config.scales["k"]).sin()
            if restores:
                config.scales = previous
            return h

        return model, lambda x: checkpoint(region, model(x), use_reentrant=True).sum()

    assert_trains_as_eager(make, "whole", None if restores else "changes `scales`", [torch.ones(1, 2)])


# NumPy


@pytest.mark.parametrize(
    "dtype, scalar",
    [(torch.float32, np.float64), (torch.bfloat16, np.float32), (torch.int64, np.float64), (torch.int8, np.int64)],
)
def test_a_numpy_scalar_is_a_number_to_pytorch(dtype, scalar):
    def function(x, s):
        return s * x[0], x / s, x[0] + s * 2, x[1] > s, torch.tensor(s), x * isinstance(s, float)

    compiled, x = kilned(function, strict=True), torch.tensor([3, 2.3]).to(dtype)
    for s in (scalar(2.3), scalar(5)):
        assert_close(compiled(x, s), function(x, s))


def test_a_numpy_scalar_result_is_not_an_array():
    assert type(kilned(lambda s: np.sqrt(s) * 2, strict=True)(np.float64(4))) is np.float64


@routes
def test_plain_numpy_arithmetic_is_compiled(route):
    weights = np.array([1, 2], np.float32)
    loss = linear_with(lambda h: (h * torch.from_numpy(weights * 2)).sum() / np.sqrt(h.shape[1]))
    assert_trains_as_eager(loss, route)


@routes
def test_numpy_draws_its_own_numbers(route):
    loss = linear_with(lambda h: (h * torch.from_numpy(np.random.randn(2))).sum() * np.random.beta(1, 1))
    assert_trains_as_eager(loss, route, "NumPy's randn")


@pytest.mark.parametrize(
    "function",
    [np.median, np.sqrt, np.argsort, lambda a: a // 0, lambda a: a.sum(), lambda a: a * np.float64(2), np.std],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_numpy_functions_give_numpys_results(function):
    array = np.array([4, 1, 1, 200], np.uint8)
    actual, expected = kilned(lambda a: function(a))(array), function(array)
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    np.testing.assert_array_equal(actual, expected)


# Exception handlers


def retried(h):
    try:
        factor = torch.linalg.cholesky(h)
    except RuntimeError:
        factor = torch.linalg.cholesky(h + 9 * torch.eye(2))
    return factor.sum()


def only_probed(h):
    try:
        torch.linalg.cholesky(h)
    except (KeyError, torch.linalg.LinAlgError):
        return h.sum()
    return h.sum() * 2


def suppressed(h):
    loss = h.sum()
    with contextlib.suppress(IndexError):
        loss = loss + h[(h[0] * 0).long() + 5].sum()
    return loss


def listed(h):
    try:
        return h[[0, 5]].sum()
    except IndexError:
        return h.sum()


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except Exception:
        pass


def forgiven(h):
    loss = h.sum()
    with forgiving():
        loss = loss + F.cross_entropy(h, (h[0] * 0).long() + 5)
    return loss


@routes
@pytest.mark.parametrize("loss", [retried, only_probed, suppressed, listed, forgiven])
def test_a_handler_catches_a_failure_at_run_time(route, loss):
    assert_trains_as_eager(linear_with(lambda h: loss(h - 4 * torch.eye(2))), route, "handler")


@pytest.mark.parametrize("route", ["compile", "whole"])
def test_strict_allows_a_handler_while_nothing_fails(route):
    def loss(h):
        try:
            return F.cross_entropy(h, torch.tensor([0, 1]))
        except (RuntimeError, IndexError):
            return h.sum()

    batches = [torch.ones(2, 2)]
    assert_close(trained(linear_with(loss), route, batches, True)[0], trained(linear_with(loss), "eager", batches)[0])


def test_a_handler_catches_an_error_of_shapes():
    def product(x):
        y = x + 1
        try:
            return y @ torch.ones(5, 5)
        except RuntimeError:
            return y * 2

    assert kilned(product)(torch.ones(2)).tolist() == [4, 4]
    with pytest.raises(IndexError, match="Dimension out of range"):
        kilned(lambda x: x.sum(3))(torch.ones(2))


def test_handlers_that_no_op_can_reach_change_nothing():
    def loss(h):
        try:
            h = h.tanh()
        except RuntimeError:
            h = h * 2
        try:
            with torch.enable_grad():
                return F.cross_entropy(h, torch.tensor([0, 1]))
        except TypeError:
            return h.sum()
        finally:
            h = None

    assert_trains_as_eager(linear_with(loss), "compile")


@pytest.mark.parametrize("route", ["compile", "whole"])
def test_strict_refuses_what_runs_eagerly(route):
    assert_strict_refuses(linear_with(lambda h: suppressed(h)), route, "handler")
    assert_strict_refuses(linear_with(lambda h: only_probed(h * 0)), route, "cholesky")
    assert_strict_refuses(linear_with(lambda h: (h * torch.from_numpy(np.random.rand(2))).sum()), route, "NumPy's rand")


def test_a_branch_that_only_raises_keeps_a_step_whole():
    weight = nn.Parameter(torch.zeros(2))

    def loss_fn(x):
        if x is not None and x.max() >= 5:
            raise ValueError(f"too large: {x.max()}")
        if not x.isfinite().all().item():
            raise KeyError("not finite")
        return (weight * x).sum()

    step = graphkiln.train_step(loss_fn, torch.optim.SGD([weight], lr=1), strict=True)
    step(torch.ones(2))
    with pytest.raises(ValueError, match="too large: 7"):
        step(torch.full((2,), 7.0))
    with pytest.raises(KeyError):
        step(torch.full((2,), -torch.inf))
    step(torch.ones(2))
    assert weight.tolist() == [-2, -2]
