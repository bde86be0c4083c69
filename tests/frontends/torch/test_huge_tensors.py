"""Tensors with more than 2^31 elements. Those that fill memory run under `make sweep`."""

import os

import pytest
import torch
from against_eager import Traced

ROWS, COLUMNS = 32_771, 65_537
COUNT = ROWS * COLUMNS
MARKS = [5, 2**31 - 1, 2**31, COUNT - 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_reads_reach_past_two_to_the_31(dynamic):
    def read(x, positions):
        matrix = x.view(ROWS, -1)
        return x[positions], x[-9:] + 1, x[3 :: 2**27].flip(0), matrix[-2:, -40:].t().sum(1), matrix[::4096, -1] * 2

    x = torch.empty(COUNT, dtype=torch.uint8)  # Only the pages that are written take memory.
    x[-3 * COLUMNS :].random_()
    x[MARKS] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    inputs = x, torch.tensor([*MARKS, -2])
    torch.testing.assert_close(Traced(read, dynamic)(*inputs), list(read(*inputs)))


def test_positions_that_no_memory_holds_do_not_wrap():
    def ends(x):
        return x.expand(ROWS, -1).reshape(-1)[-70:], torch.arange(COUNT)[-20:] // 3 % 1000, x.repeat(ROWS)[2**31 :: 999]

    x = torch.arange(COLUMNS)
    expected = [x[-70:], torch.arange(COUNT - 20, COUNT) // 3 % 1000, torch.arange(2**31, COUNT, 999) % COLUMNS]
    torch.testing.assert_close(Traced(lambda x: [each.clone() for each in ends(x)])(x), expected)


def in_place(x):
    x[1::2] += 3
    return x[-5:].clone()


WHOLE = {
    "map": lambda x: x * 3 + 1,
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(12_345),
    "transpose": lambda x: x.view(ROWS, -1).t().contiguous(),
    "concatenate": lambda x: torch.cat([x[:7], x]),
    "maximum": lambda x: (x.argmax(), x.max(), (x == 255).any()),
    "sums": lambda x: (x.view(ROWS, -1).sum(0, dtype=torch.uint8), x.view(ROWS, -1).amax(1), x.count_nonzero()),
    "running total": lambda x: x.cumsum(0, dtype=torch.uint8),
    "in place": in_place,
}


@pytest.mark.skipif("GRAPHKILN_SWEEP" not in os.environ, reason="needs 10 GB and minutes")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_every_element(name, dynamic):
    def made():
        x = (torch.arange(COLUMNS + 4) % 251).to(torch.uint8).repeat(ROWS)[:COUNT]
        x[-3] = 255
        return x

    ours, theirs = made(), made()
    actual, expected = Traced(WHOLE[name], dynamic)(ours), WHOLE[name](theirs)
    pairs = zip([*actual, ours], [*(expected if isinstance(expected, tuple) else [expected]), theirs], strict=True)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)
