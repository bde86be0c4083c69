"""Resource limits for models from untrusted files. Each is checked before the work that it bounds."""

import math
from collections.abc import Sequence
from functools import lru_cache

from graphkiln.ir.graph import require
from graphkiln.ir.symbolic import Binary, Shape, Size, terms_of

MOST_NODES = 500_000  # with every function inlined
DEEPEST_NESTING = 32  # of functions, branches and loops
MOST_AXES = 16
MOST_ELEMENTS = 1 << 40
LONGEST_SIZE = 2000  # the symbols and numbers that it takes to write a symbolic size out
LONGEST_REACH = 1 << 13  # the taps, stride or dilation of a window
_LARGEST_NUMBER = 1 << 63


@lru_cache(maxsize=4096)
def length_of(size: Size) -> int:
    """A number past 64 bits counts as too long."""
    return sum(
        (1 if abs(factor) <= _LARGEST_NUMBER else LONGEST_SIZE + 1)
        + sum(1 + length_of(atom.left) + length_of(atom.right) if isinstance(atom, Binary) else 1 for atom in monomial)
        for monomial, factor in terms_of(size)
    )


def require_tame(shape: Shape, most_axes: int = MOST_AXES) -> None:
    """Raises `GraphError` for a shape that is negative, or too large to allocate or to reason about."""
    require(len(shape) <= most_axes, f"a tensor has {len(shape)} axes, and the limit is {most_axes}")
    numbers = [size for size in shape if isinstance(size, int)]
    require(min(numbers, default=0) >= 0, "a tensor has a negative size")
    require(math.prod(filter(None, numbers)) <= MOST_ELEMENTS, "a tensor has more elements than the limit of 2**40")
    if len(numbers) < len(shape):
        terms = math.prod(len(terms_of(size)) for size in shape)
        require(max(terms, *map(length_of, shape)) <= LONGEST_SIZE, "a symbolic size is longer than the limit")


def require_tame_windows(
    taps: Sequence[Size], strides: Sequence[int], dilations: Sequence[int], is_transposed: bool
) -> None:
    require(1 <= len(taps) <= 3, "windows have one to three axes")
    numbers = [size for size in (*taps, *strides, *dilations) if isinstance(size, int)]
    require(0 < min(numbers) <= max(numbers) <= LONGEST_REACH, f"taps and steps lie between 1 and {LONGEST_REACH:,}")
    # A transposed convolution is compiled as one convolution for each combination of offsets within the strides.
    phases = math.prod(strides) if is_transposed else 1
    require(phases <= LONGEST_REACH, f"the strides multiply to more than the limit of {LONGEST_REACH:,}")
