"""Sliding windows: convolutions that read through a table of addresses, and stencils that share their loads."""

import os
from dataclasses import replace

import numpy as np
import pytest
from differential import CPUS, check, check_frozen, tensor

from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir import DType, ops
from graphkiln.ir.library.spatial.convolution import Geometry, convolution
from graphkiln.ir.library.spatial.integer_convolution import integer_convolution
from graphkiln.ir.library.spatial.pooling import max_pool
from graphkiln.ir.symbolic import symbol

SEEDS = range(400 if os.environ.get("GRAPHKILN_SWEEP") else 8)
MODELLED = [replace(host_cpu(), modelled=names) for names in (("vdpbf16ps", "vpdpbusd"), ("bfmmla", "smmla"))]


def random_windows(rng, is_symbolic):
    """The input's spatial shape, the taps, a geometry with one group, the result's spatial shape, and sizes to try."""
    rank = int(rng.choice([1, 2, 2, 3]))
    taps, strides, dilations = (tuple(rng.choice(pool, rank).tolist()) for pool in ([1, 2, 3, 5], [1, 1, 2], [1, 1, 2]))
    padding = tuple(int(rng.integers(0, size)) for size in taps)
    counts = rng.integers(1, [0, 150, 12, 5][rank], rank).tolist()
    counts[-1] = symbol("n") + 1 if is_symbolic else counts[-1]
    reaches = (
        stride * (count - 1) + gap * (size - 1) + 1
        for stride, count, gap, size in zip(strides, counts, dilations, taps, strict=True)
    )
    shape = [reach - int(rng.integers(0, low + 1)) for reach, low in zip(reaches, padding, strict=True)]
    sizes = [{"n": n} for n in (0, 2, 3, 9, 70)] if is_symbolic else [{}]
    return shape, taps, Geometry(strides, padding, dilations, 1), tuple(counts), sizes


def channels_last_input(rng, shape, channels, dtype=DType.F32):
    stored = tensor(int(rng.integers(1, 3)), *shape, channels, dtype=dtype)
    return stored, ops.transpose(stored, [0, len(shape) + 1, *range(1, len(shape) + 1)])


def as_stored(y):
    return ops.transpose(y, [0, *range(2, y.rank), 1])


@pytest.mark.parametrize("seed", SEEDS)
def test_dense_convolutions(seed):
    rng, dtype = np.random.default_rng(seed), [DType.F32, DType.BF16, DType.U8][seed % 3]
    shape, taps, geometry, counts, sizes = random_windows(rng, is_symbolic=seed % 4 == 3)
    groups, channels, outputs = (int(rng.choice(pool)) for pool in ([1, 1, 2], [12, 34, 36, 64, 96], [9, 24, 70]))
    stored, x = channels_last_input(rng, shape, groups * channels, dtype)
    geometry, weight_shape = geometry._replace(groups=groups), (groups * outputs, channels, *taps)
    if dtype is DType.U8:
        weight, zero = tensor(*weight_shape, dtype=DType.I8), tensor(dtype=dtype)
        inputs, y = [stored, zero], integer_convolution(x, weight, zero, None, geometry, counts)
    else:
        weight = tensor(*weight_shape, dtype=dtype)
        inputs, y = [stored], convolution(ops.cast(x, DType.F32), ops.cast(weight, DType.F32), geometry, counts)
    cpu = [*CPUS, *MODELLED][seed % 5]
    if seed % 2:
        check_frozen(inputs, [weight], [as_stored(y)], sizes, cpu=cpu)
    else:
        check([*inputs, weight], [as_stored(y)], sizes=sizes, cpu=cpu)


@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise_convolutions_and_pools(seed):
    rng = np.random.default_rng(seed)
    shape, taps, geometry, counts, sizes = random_windows(rng, is_symbolic=seed % 2)
    channels = int(rng.choice([8, 23, 32, 41]))
    (stored, x), weight = channels_last_input(rng, shape, channels), tensor(channels, 1, *taps)
    filtered = as_stored(convolution(x, weight, geometry._replace(groups=channels), counts))
    peaks, _ = max_pool(x, tuple(geometry.windows(counts, taps)))
    shift = tensor(*filtered.shape)
    check([stored, weight, shift], [filtered + shift, as_stored(peaks)], sizes=sizes, cpu=CPUS[seed % 3])
