import functools
import random

import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, both_routes, randn, with_gradients

from graphkiln.diagnostics.torch_reports import report_on

double = functools.partial(randn, dtype=torch.float64)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_and_their_gradients(seed):
    rng = random.Random(seed)
    rank, groups, transposed = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2, 5]), seed % 3 == 0
    inputs, outputs = (groups * rng.choice([1, 3, 8, 64 // groups]) for _ in range(2))
    taps, strides, dilations = ([rng.randint(1, most) for _ in range(rank)] for most in (3, 3 if rank < 3 else 2, 2))
    options = {"stride": strides, "dilation": dilations, "padding": [rng.randrange(3) for _ in taps], "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(stride) for stride in strides]
    convolve = functools.partial(getattr(F, f"conv{'_transpose' * transposed}{rank}d"), **options)
    weight = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    space = [rng.randint(5, 9) for _ in taps]
    assert_matches_eager(
        convolve, lambda: (double(2, inputs, *space), double(*weight, *taps), double(outputs)), backward=True
    )


@pytest.mark.parametrize("seed", range(20))
def test_long_kernels_on_short_axes_and_few_outputs(seed):
    rng = random.Random(seed)
    rank, groups, transposed = rng.choice([1, 2, 2]), rng.choice([1, 1, 2]), seed % 2
    inputs, outputs = (groups * rng.choice([1, 3, 9]) for _ in range(2))
    taps, strides, dilations = (
        [rng.choice(each) for _ in range(rank)] for each in ([2, 7, 12], [1, 1, 2, 3, 6], [1, 1, 2])
    )
    padding = [rng.choice([0, (size - 1) // 2, 0 if transposed else size - 1]) for size in taps]
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    weight = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    least = [
        1 if transposed else max(gap * (n - 1) + 1 - 2 * low, 1)
        for n, gap, low in zip(taps, dilations, padding, strict=True)
    ]
    assert_matches_eager(
        functools.partial(convolve, stride=strides, dilation=dilations, padding=padding, groups=groups),
        lambda more=seed % 3: (
            double(2, inputs, *(n + more for n in least)),
            torch.nn.Parameter(double(*weight, *taps)),
        ),
        sizes=[2, 9] if seed % 4 > 1 else None,
        backward=True,
    )


@pytest.mark.cpu_only
def test_a_kernel_as_wide_as_its_input_wastes_no_arithmetic_in_the_gradient():
    parts = assert_matches_eager(F.conv2d, lambda: (double(2, 1, 9, 50), double(16, 1, 3, 50)), backward=True)
    direct = 2 * (2 * 7) * 16 * (3 * 50)
    assert sum(each.flops for each in report_on([], parts.executables, [], [], []).kernels) < 4 * direct


@both_routes
def test_convolution_with_symbolic_batch_and_image(route):
    def block(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1).relu(), 3, 2, 1)

    def inputs(size):
        return double(size // 3, 4, size, size + 2), torch.nn.Parameter(double(16, 4, 3, 3))

    assert_matches_eager(block, inputs, route, sizes=[15, 18, 21], backward=True)


def test_channels_last_keeps_eagers_strides():
    def inputs():
        return [each.to(memory_format=torch.channels_last) for each in (double(2, 8, 6, 6), double(8, 8, 3, 3))]

    assert_matches_eager(functools.partial(F.conv2d, padding=1), inputs, backward=True)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling(ceil_mode):
    def pools(x):
        rounding = {"ceil_mode": ceil_mode}
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True, **rounding),
            F.max_pool2d(x[0], (2, 3), (3, 1), dilation=2, **rounding),
            F.max_pool3d(x, 2, **rounding),
            [F.avg_pool2d(x, 3, 2, 1, count_include_pad=each, **rounding) for each in (True, False)],
            F.avg_pool2d(x, 2, divisor_override=3, **rounding),
            F.avg_pool1d(x[0], 2, 3, **rounding),
            [F.adaptive_avg_pool2d(x, each) for each in ((4, 3), (11, 5), 1)],
        )

    assert_matches_eager(pools, lambda: [double(2, 3, 8, 10)], backward=True)


def test_pooling_windows_that_are_larger_than_the_image():
    def pools(x):
        averages = [F.avg_pool2d(x, 640, None, low, True, counts) for low in (0, 3) for counts in (True, False)]
        return averages, F.max_pool2d(x, 9, 9, 4, ceil_mode=True, return_indices=True), F.avg_pool2d(x, 9, 1, 4)

    assert_matches_eager(pools, lambda: [double(2, 3, 2, 3)], backward=True)


def test_max_pooling_picks_among_ties_infinities_and_nans_as_eager():
    def inputs():
        values = torch.tensor([0.0, 1.0, 1.0, -torch.inf, -torch.inf, -torch.inf, torch.nan])
        return [values[torch.randint(0, 7, (3, 4, 7, 7))]]

    def pools(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(F.pad(x - 2, (1, 1, 1, 1)), 2)

    assert_matches_eager(pools, inputs)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "padding"), [(14, 1), (17, 0), (13, 2)])
def test_winograd_is_as_accurate_as_eager(size, padding):
    torch.manual_seed(0)
    convolve = with_gradients(functools.partial(F.conv2d, padding=padding))
    inputs = randn(5, 48, size, size + 1), randn(56, 48, 3, 3)
    compiled = Traced(convolve)
    exact = convolve(*(each.double() for each in inputs))
    for ours, eager, truth in zip(compiled(*inputs), convolve(*inputs), exact, strict=True):
        assert (ours - truth).norm() < 2 * (eager - truth).norm()
    assert sum("repair" in kernel.ops for kernel in compiled.parts.executables[0].bound.kernels) == 3


def test_winograd_keeps_infinities_and_nans_where_the_direct_sum_has_them():
    def inputs():
        x = torch.randn(5, 48, 14, 14, dtype=torch.float64)
        x[0, 3, 5, 5], x[1, 7, 0, 13], x[2, 9, 8, 3] = torch.inf, -torch.inf, torch.nan
        return x.requires_grad_(), double(48, 48, 3, 3)

    assert_matches_eager(functools.partial(F.conv2d, padding=1), inputs, backward=True)


@pytest.mark.cpu_only
def test_taps_that_see_only_padding_are_skipped():
    convolve = functools.partial(F.conv2d, padding=(1, 4), dilation=(1, 4))
    parts = assert_matches_eager(convolve, lambda: (double(9, 8, 1, 3), double(8, 8, 3, 3)), backward=True)
    assert sum(kernel.flops for kernel in parts.executables[0].bound.kernels) == 3 * 2 * 9 * 3 * 8 * 8


@pytest.mark.parametrize(
    ("space", "taps", "options"),
    [
        ((4, 4), 3, {"padding": 1}),
        ((5, 4), 3, {"padding": 1, "stride": 2}),
        ((9,), 5, {"padding": 4, "dilation": 2, "groups": 2}),
        ((3, 2, 3), 3, {"padding": 1}),
    ],
)
def test_small_images_in_a_large_batch(space, taps, options):
    convolve, channels = functools.partial(getattr(F, f"conv{len(space)}d"), **options), 32 * options.get("groups", 1)
    assert_matches_eager(
        convolve, lambda: (double(7, channels, *space), double(channels, 32, *[taps] * len(space))), backward=True
    )
