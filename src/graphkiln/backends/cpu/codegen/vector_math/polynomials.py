"""Polynomial approximations.

Each table in this package is a minimax fit, weighted by its effect on the error of the finished function.
"""

from collections.abc import Mapping, Sequence

from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.ir.dtypes import DType

Polynomial = Mapping[DType, Sequence[float]]  # Coefficients for each precision, the constant term first.


def evaluate(polynomial: Polynomial, x: Register) -> Register:
    *lower, highest = polynomial[x.dtype]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total
