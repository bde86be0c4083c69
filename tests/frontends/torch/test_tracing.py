import pytest
import torch
import torch.nn.functional as F
from against_eager import randn
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.frontends.torch.tracing.trace import Trace, Unsupported, examples_of, graph_key, run_graph, trace
from graphkiln.ir import DType, Tensor, ops


def symbolic(*tensors):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return [mode.from_tensor(each) for each in tensors]


def loss_and_gradient(weight, x):
    loss = (x @ weight).square().mean()
    return [loss, *torch.autograd.grad(loss, weight)]


def test_a_caller_extends_the_graph_with_an_update():
    weight, x, rate = torch.randn(3, 5).t().requires_grad_(), torch.randn(4, 5), torch.tensor(0.5)
    loss, gradient = loss_and_gradient(weight, x)
    expected = weight.detach() - rate * gradient
    traced = trace(loss_and_gradient, [weight, x], [None, None], writes=[0])
    rate_node = ops.parameter("rate", Tensor(DType.F32, ()))
    traced.assign(0, traced.value(0) - rate_node * traced.results[1])
    with pytest.raises(ValueError, match="not listed"):
        traced.assign(1, traced.value(1))
    executable = traced.finish([0], [rate_node], [traced.results[1]])
    torch.testing.assert_close(executable([weight, x], [rate.data_ptr()]), [loss, gradient])
    torch.testing.assert_close(weight, expected)


def test_the_json_form_is_canonical_and_runs():
    def traced(rows):
        inputs = [randn(5, 3), torch.randn(rows, 5)]
        return trace(loss_and_gradient, inputs, [None, *symbolic(inputs[1])[:1]])

    text = traced(20).to_json()
    assert text == traced(30).to_json()
    inputs = [randn(5, 3), torch.randn(7, 5)]
    torch.testing.assert_close(Trace.from_json(text).finish()(inputs), loss_and_gradient(*inputs))


def test_the_disk_cache_tells_apart_guards_and_global_state(monkeypatch):
    calls = []

    def function(x):
        calls.append(None)
        return [x @ x if x.shape[0] % 2 else x + 1]

    def run(size):
        monkeypatch.setattr(trace_cache, "_in_memory", {})
        x = torch.randint(0, 3, (size, size)).float()
        (result,) = trace(function, [x], symbolic(x), key="parity").finish()([x])
        torch.testing.assert_close(result, x @ x if size % 2 else x + 1)
        return len(calls)

    assert [run(size) for size in (5, 7, 6, 4, 5)] == [1, 1, 2, 2, 2]
    with torch.autocast("cpu"):
        assert run(5) == 3


@fx.wrap
def helper(x):
    return x


def test_only_graphs_of_built_ins_have_keys():
    functions = [
        lambda x: F.relu(x).sum(0),
        lambda y: F.relu(y).sum(0),
        lambda x: F.relu(x).sum(1),
        lambda x: helper(x),
    ]
    first, renamed, other, foreign = (graph_key(fx.symbolic_trace(each)) for each in functions)
    assert first and other and first == renamed != other
    assert foreign is None


def test_backward_ops_have_the_line_of_their_forward_op():
    def function(x):
        hidden = x.sin()
        return hidden.sum()

    sources = {}

    def backend(module, inputs):
        def whole(x):
            return torch.autograd.grad(run_graph(module, x), x)

        def run(x):
            graph = trace(whole, [x], examples_of(module)).imported.graph
            sources.update({node.op.name: node.source for node in graph.nodes})
            return module(x)

        return run

    torch.compile(function, backend=backend)(randn(4))
    assert sources["cos"] == f"{__file__}:{function.__code__.co_firstlineno + 1}"


class Subclass(torch.Tensor):
    pass


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "given", "reason"),
    [
        (torch.neg, torch.ones(3).as_subclass(Subclass), "subclass"),
        (torch.neg, torch.ones(3).to_sparse(), "sparse"),
        (torch.neg, torch.ones(3, device="meta"), "meta"),
        (lambda x: x + OUTSIDE, torch.ones(3), "neither an input"),
        (lambda x: x.as_strided((3,), (2,)) + 1, torch.ones(9)[:3], "outside"),
        (lambda x: x.expand(2, 3).add_(1), torch.ones(3), "expanded"),
        (lambda x: x.unsqueeze_(0), torch.ones(3), "in place"),
        (lambda x: x + 1 if x.sum() > 0 else x, torch.ones(3), "data-dependent"),
    ],
)
def test_what_cannot_be_imported_says_why(function, given, reason):
    with pytest.raises(Unsupported, match=reason):
        trace(lambda x: [function(x)], [given], [None])


def test_a_function_transform_is_refused():
    with pytest.raises(Unsupported, match="transform"):
        torch.vmap(lambda x: trace(lambda y: [y], [x], [None]))(torch.ones(2, 3))
