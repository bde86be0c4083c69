"""Where PyTorch's fake kernels and decompositions differ from its eager kernels, eager is the meaning."""

import pytest
import torch
from against_eager import assert_matches_eager, assert_raises_as_eager, kilned, randn
from torch.nn import functional

with_and_without_autograd = pytest.mark.parametrize("requires_grad", [False, True])


def shifted(x):
    x[1:] = x[:-1]
    return x


@with_and_without_autograd
@pytest.mark.parametrize(
    "write",
    [lambda x: x[1:].add_(x[:-1]), shifted, lambda x: x.mul_(x.t()), lambda x: x.index_add_(0, torch.arange(3), x)],
)
def test_a_write_over_its_own_operand_raises(write, requires_grad):
    def function(x):
        return write(x * 2)

    assert_raises_as_eager(
        kilned(function, strict=False), function, lambda: [randn(3, 3).requires_grad_(requires_grad)]
    )


def test_writes_within_one_tensor_that_do_not_clash_compile():
    def function(x):
        y = x * 2
        y[:2] += y[2:4]
        y[:, 0] = y[:, 1]
        return y.add_(y)

    assert_matches_eager(function, lambda n: [randn(n, 3)], "compiled", sizes=[5, 8], backward=True)


@with_and_without_autograd
@pytest.mark.parametrize("pick", [lambda x: x[x > 0][0], lambda x: x[x[:, 0] > 0][-2], lambda x: x.relu().nonzero()[1]])
def test_an_index_past_a_selection_is_an_index_error(pick, requires_grad):
    compiled, x = kilned(pick, fullgraph=True), torch.ones(3, 2, requires_grad=requires_grad)
    torch.testing.assert_close(compiled(x), pick(x))
    assert_raises_as_eager(compiled, pick, lambda: [-torch.ones(3, 2).requires_grad_(requires_grad)])


def bag(ids, offsets):
    return functional.embedding_bag(ids, torch.ones(4, 2), offsets)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda labels: functional.one_hot(labels, 3), [[1, 3]]),
        (lambda labels: functional.one_hot(labels, 3), [[1, -1]]),
        (lambda x, at: functional.max_unpool1d(x, at, 2), [[[1.0, 2], [3, 4]], [[0, 5], [0, 1]]]),
        (lambda x, y: functional.binary_cross_entropy(x, y), [[0.5], [1.5]]),
        (lambda x, mask: x.masked_scatter(mask, x[:1]), [[1, 2], [True, True]]),
        (lambda x, counts: x.repeat_interleave(counts, output_size=2), [[1, 2], [2, 1]]),
        (lambda x, at: x.index_add(0, at, x[0]), [[[1, 2], [3, 4]], [0, 1]]),
        pytest.param(
            lambda x: torch.aminmax(x, out=(x.sum().double(), x.sum().double())),
            [[1.0]],
            marks=pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo raises before it calls a backend"),
        ),
        (bag, [[0, 4], [0, 1]]),
        (bag, [[0, 1], [1, 1]]),
        (bag, [[0, 1], [0, 3]]),
    ],
)
def test_bad_arguments_raise(function, arguments):
    compiled = kilned(function, strict=False, fullgraph=True)
    assert_raises_as_eager(compiled, function, lambda: [torch.tensor(each) for each in arguments])


@with_and_without_autograd
def test_a_mask_may_select_more_than_its_operand_holds(requires_grad):
    def inputs():
        return [randn(3).requires_grad_(requires_grad), torch.rand(4, 3) < 0.9]

    assert_matches_eager(lambda x, mask: x.masked_select(mask) * 2, inputs, "compiled", backward=requires_grad)


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 1.05), ("nearest", 2.09), ("bilinear", 1.05)])
def test_a_scale_that_eager_may_ignore_is_left_to_it(mode, scale):
    def function(x):
        return functional.interpolate(x, scale_factor=scale, mode=mode)

    assert_matches_eager(
        function, lambda: [randn(1, 2, 10, 10)], "compiled", backward=True, fallbacks=["graphkiln.upsample.default"]
    )


def test_upsampling_keeps_infinities_at_any_size():
    def function(x):
        return functional.interpolate(x, scale_factor=2, mode="linear"), functional.interpolate(x, x.shape[2] + 3)

    def inputs(n):
        return [torch.randn(1, 2, n).index_fill(2, torch.tensor(2), torch.inf).requires_grad_()]

    parts = assert_matches_eager(function, inputs, "compiled", sizes=[5, 8, 11], backward=True)
    assert len(parts.executables) == 1 + 2  # a backward pass from each result


def test_strides_and_shapes_are_eagers():
    def function(x, at):
        image = x.permute(2, 0, 1)[None]
        losses = functional.multilabel_margin_loss(x[0, 0], at[0, 0, 0].sign(), reduction="none")
        return functional.max_unpool2d(image, at, 2), x.round().unique(dim=2), x.unique_consecutive(dim=1), losses

    def inputs():
        return [torch.randn(3, 3, 3), torch.randperm(36)[:27].reshape(1, 3, 3, 3)]

    fallbacks = ["aten.unique_dim.default", "aten.unique_consecutive.default"]
    assert_matches_eager(function, inputs, "compiled", fallbacks=fallbacks)


def test_gradients_at_nan_are_eagers():
    def function(x, y):
        return (
            functional.hardswish(x),
            functional.hardtanh(x),
            functional.selu(x),
            functional.elu(x * 1, 0.5, inplace=True),
            functional.hardshrink(x),
            functional.smooth_l1_loss(x, y),
        )

    def inputs():
        return [torch.tensor([torch.nan, -3, 3, 1, -1, 0.5, 0.1, 9]).repeat(16).requires_grad_(), randn(128)]

    assert_matches_eager(function, inputs, backward=True)


def test_weight_norm_compiles_with_its_gradients():
    def function(v, g):
        return torch._weight_norm(v, g, 0), torch._weight_norm(v.permute(1, 2, 0).contiguous(), g.reshape(1, 1, 4), 2)

    assert_matches_eager(function, lambda: [randn(4, 3, 5), randn(4, 1, 1)], backward=True)
