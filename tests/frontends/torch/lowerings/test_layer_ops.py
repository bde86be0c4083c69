import functools
import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, both_routes, randn

double = functools.partial(randn, dtype=torch.float64)


@both_routes
def test_layer_and_group_norm(route):
    def norms(x, weight, bias, plane):
        return (
            [F.layer_norm(x, (6,), weight, bias), F.layer_norm(x, (6, 6), plane), F.layer_norm(x.mT, (6,))],
            [F.group_norm(x, 2, weight, bias), F.group_norm(x, 3), F.rms_norm(x, (6,), weight)],
        )

    assert_matches_eager(norms, lambda: (double(3, 6, 6), double(6), double(6), double(6, 6)), route, backward=True)


@both_routes
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_running_statistics(route, training):
    def norms(x, weight, bias, mean, variance):
        tracked = F.batch_norm(x, mean, variance, weight, bias, training, momentum=0.3)
        return tracked, F.batch_norm(x[:, :, 0, 0], None, None, training=True)

    def inputs():
        return double(4, 3, 2, 5), double(3), double(3), torch.randn(3).double(), torch.rand(3).double() + 1

    assert_matches_eager(norms, inputs, route, backward=True)


@both_routes
def test_losses(route):
    def losses(x, labels, weight, image, image_labels):
        return (
            [F.cross_entropy(x, labels, ignore_index=2, reduction=each) for each in ("mean", "sum", "none")],
            [F.cross_entropy(x, labels, weight), F.cross_entropy(x, labels, label_smoothing=0.1)],
            [F.nll_loss(x[0], labels[0]), F.cross_entropy(image, image_labels, weight, ignore_index=1)],
            [F.mse_loss(x, x.flip(0)), F.binary_cross_entropy_with_logits(x[0], weight)],
        )

    def inputs():
        labels = torch.randint(0, 5, (9,)), torch.randint(0, 5, (2, 3, 4))
        return double(9, 5), labels[0], torch.rand(5).double(), double(2, 5, 3, 4), labels[1]

    assert_matches_eager(losses, inputs, route, backward=True)


def test_a_batch_with_every_label_ignored():
    assert_matches_eager(F.cross_entropy, lambda: (randn(3, 4), torch.full((3,), -100)), backward=True)


def attention_inputs(length=5):
    allowed = torch.rand(2, 1, length, 7) > 0.3
    allowed[0, 0, 1] = False
    bias = torch.randn(length, 7).double()
    bias[2] = -math.inf
    return double(2, length, 4, 8), double(2, 4, 7, 8), double(2, 4, 7, 8), allowed, bias


@both_routes
def test_attention(route):
    def attend(query, key, value, allowed, bias):
        attention = functools.partial(F.scaled_dot_product_attention, query.transpose(1, 2))
        return (
            [attention(key, value), attention(key, value, allowed), attention(key, value, bias, scale=0.2)],
            [attention(key, value, is_causal=True), attention(key[:, :2], value[:, :2], enable_gqa=True)],
            attention(key, value[..., :3], allowed),
        )

    assert_matches_eager(attend, attention_inputs, route, backward=True)


def test_attention_with_symbolic_lengths():
    def attend(query, key, value, allowed, _):
        return F.scaled_dot_product_attention(query.transpose(1, 2), key, value, allowed)

    parts = assert_matches_eager(attend, attention_inputs, "compiled", sizes=[5, 9, 17], backward=True)
    assert len(parts.executables) == 2


def test_a_mask_that_needs_a_gradient_gets_one():
    def inputs():
        return double(1, 2, 3, 4), double(1, 2, 3, 4), double(1, 2, 3, 4), double(3, 3)

    assert_matches_eager(lambda *each: F.scaled_dot_product_attention(*each), inputs, "compiled", backward=True)


def test_handwritten_attention_keeps_its_axis_and_scale():
    def attend(query, key, value):
        return (query @ key.mT * 0.7).softmax(-2) @ value

    assert_matches_eager(attend, lambda: [double(2, 2, 5, 4) for _ in range(3)], "compiled", backward=True)


def test_zero_padding_shows_in_a_maximum():
    def pooled(x):
        return F.pad(x, (1, 1)).unfold(1, 3, 1).amax(2)

    assert_matches_eager(pooled, lambda: (-torch.rand(2, 9) - 1,), exact=True)


@both_routes
def test_group_norm_of_tensors_with_gaps(route):
    def normalized(x):
        views = x[..., ::2], x.transpose(2, 3), x.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)[..., ::2], x[0].mT
        return sum(F.group_norm(view, 3).sin().sum() for view in views), [F.group_norm(x.detach(), 3) for x in views]

    assert_matches_eager(normalized, lambda: [randn(2, 6, 6, 6, dtype=torch.float64)], route, backward=True)
