"""Piecewise polynomials, whose coefficients AVX-512 looks up in registers. Their chains are a third as long."""

from collections.abc import Callable
from functools import cache

import numpy as np

from graphkiln.backends.cpu.codegen import avx512
from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.backends.cpu.codegen.vector_math.float_bits import round_product

_NODES = 24  # An even count leaves out the centre, where the slope would be 0 / 0.


@cache
def _tables(function: Callable[[float], float], step: float, degree: int) -> list[list[float]]:
    """For each power, lowest first, its coefficient about each multiple of `step`. The constant terms are exact."""
    offsets = np.polynomial.chebyshev.chebpts1(_NODES) * step / 2
    pieces = []
    for centre in np.arange(avx512.TABLE_LENGTH) * step:
        slopes = [(function(centre + offset) - function(centre)) / offset for offset in offsets]
        pieces.append([function(centre), *np.polynomial.polynomial.polyfit(offsets, slopes, degree - 1)])
    tables: list[list[float]] = np.transpose(pieces).tolist()
    return tables


def saturating(function: Callable[[float], float], x: Register, step: float, degree: int) -> Register:
    """An odd function that is constant from the last multiple of `step` on."""
    size = abs(x).at_most(step * (avx512.TABLE_LENGTH - 1))
    number, index = round_product(size, 1 / step)
    offset = number.fma(-step, size)
    *lower, total = (avx512.looked_up(table, index) for table in _tables(function, step, degree))
    for coefficient in reversed(lower):
        total = total.fma(offset, coefficient)
    return total.intrinsic("copysign", x)
