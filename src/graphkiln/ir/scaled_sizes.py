"""Sizes such as `int(n * 0.7)` as integer expressions that equal Python's arithmetic on doubles.

A factor is taken as a nearby fraction p/q. Where n*p/q is not whole, it is at least 1/q from a whole number, which the
errors cannot bridge while n is below a limit. Where it is whole, the double may fall just beside it: 90 * 0.7 < 63.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from graphkiln.ir.symbolic import Size, maximum, minimum

_ROUNDOFF = Fraction(1, 2**53)
_BITS = 24  # of the largest denominator, and of the largest result that depends on its binade


class Scaled(NamedTuple):
    """The whole numbers on either side of a double. They are right for sizes from zero to `limit`."""

    floor: Size
    ceiling: Size
    limit: int
    is_faithful: bool  # whether the double is whole wherever the fraction's value is


def scaled(size: Size, factor: Fraction) -> Scaled:
    """`size * factor`, rounded to a double. The factor is positive."""
    p, q = (nearby := factor.limit_denominator(2**_BITS)).as_integer_ratio()
    if not p:
        return Scaled(0, minimum(size, 1), math.floor(1 / factor / 2), False)
    error = factor / nearby - 1
    limit = math.floor(1 / (p * (abs(error) + 4 * _ROUNDOFF)))
    floor, ceiling = size * p // q, (size * p + q - 1) // q
    if abs(error) <= _ROUNDOFF / 2:
        return Scaled(floor, ceiling, limit, True)
    if abs(error) > _ROUNDOFF:
        misses = minimum(size, 1)
    else:
        misses, limit = _misses(size, nearby, error), min(limit, math.floor(2**_BITS / nearby))
    if error < 0:
        return Scaled(maximum(0, (size * p - misses) // q), ceiling, limit, False)
    return Scaled(floor, (size * p + misses + q - 1) // q, limit, False)


def _misses(size: Size, fraction: Fraction, error: Fraction) -> Size:
    """One where a whole `size * fraction` is off by more than half the spacing of doubles, and otherwise zero.

    That is so towards the top of each binade. Below a power of two, the spacing is that of the binade under it.
    """
    depths = []
    for power in (2**exponent for exponent in range(_BITS + 1)):
        first = math.floor(power * _ROUNDOFF / abs(error) / 2 / fraction) + 1
        last = math.floor(power / fraction) if error < 0 else math.ceil(power / fraction) - 1
        if last - last % fraction.denominator >= first:
            depths.append(minimum(size - first, last - size) + 1)
    return maximum(0, minimum(1, functools.reduce(maximum, depths))) if depths else 0
