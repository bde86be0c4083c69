"""Layers that read at computed positions, with their gradients."""

import pytest
import torch
from against_eager import assert_matches_eager, randn
from torch.nn import functional


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("nearest", {"scale_factor": 2}),
        ("nearest-exact", {"size": (7, 3)}),
        ("bilinear", {"scale_factor": (1.7, 0.6)}),
        ("bicubic", {"size": (9, 4), "align_corners": True}),
    ],
)
def test_upsampling(mode, options):
    def function(x):
        return functional.interpolate(x, mode=mode, **options)

    assert_matches_eager(function, lambda: [randn(2, 3, 5, 6)], backward=True)


@pytest.mark.parametrize("amounts", [(0, 3), (4, 1, 2, 0), (1, 1, 2, 2, 1, 0), (-1, 2)])
def test_reflection_padding_and_its_gradient(amounts):
    def inputs(size):
        return (torch.randn(2, *(2, 3, size)[-len(amounts) // 2 :], requires_grad=True),)

    left = ["aten.reflection_pad1d_backward.default"] * (min(amounts) < 0)
    assert_matches_eager(
        lambda x: torch.nn.functional.pad(x, amounts, "reflect"), inputs, sizes=[19, 5], backward=True, fallbacks=left
    )


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros"), ("nearest", "border")])
def test_grid_sampling(mode, padding):
    def function(x, grid):
        return functional.grid_sample(x, grid, mode, padding, align_corners=False)

    double = {"dtype": torch.float64}
    assert_matches_eager(function, lambda: [randn(2, 3, 4, 5, **double), randn(2, 3, 6, 2, **double)], backward=True)


def test_edge_padding_and_adaptive_maxima():
    def function(x):
        pooled = [functional.adaptive_max_pool2d(x, size, return_indices=True) for size in ((3, 2), (4, 3))]
        return functional.pad(x, (2, -1, 1, 3), "replicate"), pooled

    assert_matches_eager(function, lambda: [randn(2, 3, 6, 8)], backward=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_may_be_empty_or_padded(mode):
    def function(table, ids, offsets, scales):
        scales = scales if mode == "sum" else None
        return functional.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=scales, padding_idx=1)

    def inputs():
        return [randn(5, 9), torch.tensor([1, *torch.randint(5, (10,))]), torch.tensor([0, 1, 4, 4, 9, 11]), randn(11)]

    assert_matches_eager(function, inputs, backward=True)
