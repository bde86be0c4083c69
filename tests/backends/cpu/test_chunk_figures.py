"""A report's figures for a kernel inside a chunk loop cover all of the loop's trips."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import kilned

from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.runtime.profiling import timing

pytestmark = pytest.mark.cpu_only


def figures(bound):
    return [(kernel.flops, kernel.bytes_moved) for kernel in bound.kernels]


def test_a_profile_changes_no_count_of_operations_or_bytes():
    compiled = kilned(F.scaled_dot_product_attention, dynamic=True)
    for length in (1500, 2500):
        x = torch.randn(1, 2, length, 8, generator=torch.Generator().manual_seed(0))
        compiled(x, x, x)
        bound = compiled_parts(compiled).executables[-1].bound
        before = figures(bound)
        # Two products for each head. The last chunk may be short, but counts as a whole one.
        assert 1 <= sum(flops for flops, _ in before) / (2 * 2 * 2 * length * length * 8) < 1.2
        with timing():
            compiled(x, x, x)
        assert all(kernel.seconds is not None for kernel in bound.kernels)
        assert figures(bound) == before
