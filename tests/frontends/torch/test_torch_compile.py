import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, both_routes, kilned, randn
from torch import nn
from torch._higher_order_ops.hints_wrap import hints_wrapper

from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.frontends.torch.tracing.trace import Unsupported


@torch.library.custom_op("frontend_tests::add_into", mutates_args=["total"])
def add_into(total: torch.Tensor, x: torch.Tensor, times: int) -> torch.Tensor:
    total += x * times
    return total.flip(0)


add_into.register_fake(lambda total, x, times: torch.empty_like(total))


def network():
    return nn.Sequential(nn.Linear(6, 17), nn.GELU(), nn.LayerNorm(17), nn.Linear(17, 3))


def gradients(model):
    return [each.grad for each in model.parameters()]


def test_two_forwards_before_a_backward_and_a_retained_graph():
    ours = network()
    theirs, batches = copy.deepcopy(ours), torch.randn(2, 5, 6)
    for model in (kilned(ours), theirs):
        first, second = (model(batch).square().mean() for batch in batches)
        first.backward(retain_graph=True)
        (first + second).backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs))


def test_weights_and_buffers_are_live():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    model, x = Counting(), torch.randn(2, 3)
    compiled = kilned(model)
    for count in (1, 2, 3):
        model.weight.data.mul_(2)
        torch.testing.assert_close(compiled(x), F.linear(x, model.weight, model.bias) * count)
    assert model.calls == 3


def test_a_stock_bert_trains_as_in_eager():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    ours = transformers.BertForSequenceClassification(config).eval()
    theirs, ids = copy.deepcopy(ours), torch.randint(0, 50, (3, 9))
    batch = {"input_ids": ids, "attention_mask": (ids > 9).long(), "labels": torch.tensor([0, 1, 1])}
    losses = [model(**batch).loss for model in (kilned(ours, fullgraph=True), theirs)]
    sum(losses).backward()
    torch.testing.assert_close((losses[0], gradients(ours)), (losses[1], gradients(theirs)))


def test_autocast_and_inference_mode():
    def layer(x, weight):
        heads = F.linear(x, weight)
        return heads, F.scaled_dot_product_attention(x, x, heads, x[..., 0:1] * 0 + x[..., 0].unsqueeze(2))

    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (1, 2, 5, 8)).float(), torch.randint(-2, 3, (8, 8)).float()
    with torch.autocast("cpu"), torch.inference_mode():
        heads, attended = kilned(layer)(x, weight)
    expected = [each.bfloat16() for each in layer(x.double(), weight.double())]
    torch.testing.assert_close([heads, attended], expected)


def test_calls_may_overlap():
    model = network().requires_grad_(False)
    compiled, batches = kilned(model), list(torch.randn(32, 5, 6))
    compiled(batches[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(compiled, batches)), [model(each) for each in batches])


@both_routes
def test_unknown_ops_run_through_pytorch(route):
    def function(x):
        values, order = (x * 2).kthvalue(2)
        return values + 1, order, torch.special.i0e(x.bfloat16())

    fallbacks = {"aten.kthvalue.default", "aten.special_i0e.default"}
    assert_matches_eager(function, lambda n: (torch.randn(3, n),), route, sizes=[5, 9], fallbacks=fallbacks)


def test_a_host_op_can_write_to_a_view():
    def function(total, x):
        return add_into(total[1], x + 1, x.shape[0]) * 2

    def inputs(length):
        return torch.randn(2, length), torch.randn(length)

    assert_matches_eager(function, inputs, sizes=[3, 7], fallbacks={"frontend_tests.add_into.default"})


def test_a_fallback_is_listed_with_its_line_or_refused():
    def function(x):
        return x.kthvalue(2).values + 1

    line = f"{__file__}:{function.__code__.co_firstlineno + 1}"
    lenient = kilned(function, strict=False)
    lenient(torch.randn(4))
    assert compiled_parts(lenient).executables[0].fallbacks == (("aten.kthvalue.default", f"{line} in kthvalue"),)
    with pytest.raises(Unsupported, match=f"aten.kthvalue.default runs through PyTorch .{line}"):
        kilned(function)(torch.randn(4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.relu(x).view(torch.int16) + 1, "another width"),
        (lambda x: hints_wrapper(lambda y: y.sin(), (x,), {}, hints={"outer": True}), "hints_wrapper"),
    ],
)
def test_a_graph_that_cannot_be_imported_runs_eagerly(function, reason):
    compiled = kilned(function, strict=False, fullgraph=True)
    for x in torch.randn(3, 8):
        torch.testing.assert_close(compiled(x), function(x))
    parts = compiled_parts(compiled)
    assert not parts.executables
    assert reason in parts.eager_reasons[0]
    with pytest.raises(Unsupported, match=reason):
        kilned(function, fullgraph=True)(x)


def test_each_callable_has_its_own_parts():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    function, wrapped, in_place, unused = kilned(broken), kilned(network()), nn.Sequential(nn.ReLU()), kilned(broken)
    in_place.forward = kilned(lambda x: x + 1)
    function(torch.randn(3))
    wrapped(randn(2, 6)).sum().backward()
    in_place(torch.randn(3))
    assert [len(compiled_parts(each).executables) for each in (function, wrapped, in_place, unused)] == [2, 2, 1, 0]
    with pytest.raises(TypeError, match="has not compiled"):
        compiled_parts(broken)


@pytest.mark.parametrize("settings", [{"options": {"strickt": True}}, {"mode": "max-autotune"}])
def test_unknown_settings_are_refused(settings):
    with pytest.raises(Exception, match=r"graphkiln has no (option 'strickt'|mode 'max-autotune')"):
        torch.compile(lambda x: x + 1, backend="graphkiln", **settings)(torch.ones(2))


def test_a_host_op_whose_real_shapes_differ_from_its_fake_ones():
    def bags(ids, table):
        return F.embedding_bag(ids, table, mode="sum") + 1

    inputs = torch.randint(0, 9, (2, 3)), torch.randint(0, 9, (9, 4)).bfloat16()
    assert torch.equal(kilned(bags, strict=False)(*inputs), bags(*inputs))


def test_a_custom_autograd_function_keeps_its_backward():
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    assert_matches_eager(lambda x: Rounded.apply(x * 2), lambda: (randn(17),), "compiled", backward=True)


def test_the_garbage_collector_runs_again_after_a_trace_that_fails_or_succeeds():
    def branch(x):
        return x.sin() if x.sum() > 0 else x

    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(branch, backend="graphkiln", fullgraph=True)(torch.ones(3))
    assert gc.isenabled()
    torch.testing.assert_close(torch.compile(branch, backend="graphkiln")(torch.ones(3)), torch.ones(3).sin())
    assert gc.isenabled()
