"""Fast Fourier transforms (FFT), by Cooley-Tukey with large radices, so that each stage is a matrix multiplication.

A large prime factor takes Bluestein's algorithm. A symbolic length is one stage, whose cost is its square.
No transform is scaled.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.indexing import along, take
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Shape, Size, minimum, product

_LARGEST_RADIX = 64
_VECTOR = 16  # lanes
LONGEST_STAGE = 256  # Up to here, one stage is cheaper than Bluestein's algorithm.


class Complex(NamedTuple):
    """A complex tensor as two real ones. A real tensor has no imaginary part."""

    real: Node
    imaginary: Node | None = None

    def mapped(self, function: Callable[[Node], Node]) -> "Complex":
        return Complex(function(self.real), self.imaginary and function(self.imaginary))

    def reshaped(self, *shape: Size) -> "Complex":
        return self.mapped(lambda part: ops.reshape(part, shape))

    def conjugate(self) -> "Complex":
        return Complex(self.real, self.imaginary and -self.imaginary)

    def times(self, other: "Complex", multiply: Callable[[Node, Node], Node] = Node.__mul__) -> "Complex":
        """`other` has both parts."""
        (a, b), (c, d) = self, other
        assert d
        if not b:
            return Complex(multiply(a, c), multiply(a, d))
        return Complex(multiply(a, c) + multiply(b, -d), multiply(a, d) + multiply(b, c))


def _roots(powers: Node, order: Size, inverse: bool, dtype: DType) -> Complex:
    """Powers of the root of unity, from a table in which a quarter turn gives an exact zero."""
    steps, whole = ops.iota([order]), ops.size_value(order)
    angles = ops.cast(steps, DType.F64) * ((2 if inverse else -2) * math.pi) / size_as(order, DType.F64)
    cosines = ops.select((4 * steps).equals(whole) | (4 * steps).equals(3 * whole), 0, ops.elementwise("cos", angles))
    sines = ops.select((2 * steps).equals(whole), 0, ops.elementwise("sin", angles))
    places = ops.elementwise("rem", powers, whole)
    return Complex(cosines, sines).mapped(lambda table: take(ops.cast(table, dtype), places, 0))


def _matrix(shape: Shape, order: Size, inverse: bool, dtype: DType) -> Complex:
    return _roots(ops.iota(shape, 0) * ops.iota(shape, 1), order, inverse, dtype)


def _applied(x: Node, matrix: Node) -> Node:
    if x.shape[2] == 1:
        return along(ops.contract("ot,tf->of", ops.reshape(x, x.shape[:2]), matrix), 0, 3)
    if isinstance(inner := x.shape[2], int) and inner > _VECTOR and inner % _VECTOR:
        # As columns, the outer axis would make vectors straddle rows. A batch keeps each matrix whole.
        return ops.contract(
            "oti,oft->ofi", x, ops.remap(matrix, (x.shape[0], *matrix.shape[::-1]), lambda o, f, t: (t, f))
        )
    return ops.contract("oti,tf->ofi", x, matrix)


def _radix(length: Size) -> int | None:
    """The first of as few, and as equal, factors as there can be. None if there is no small one to split off."""
    if not isinstance(length, int) or length <= _LARGEST_RADIX:
        return None
    ideal = length ** (1 / math.ceil(math.log(length, _LARGEST_RADIX) - 1e-9))
    factors = [factor for factor in range(2, _LARGEST_RADIX + 1) if length % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / ideal)), default=None)


def _is_one_stage(length: Size) -> bool:
    return not isinstance(length, int) or (length <= LONGEST_STAGE and not _radix(length))


def _bluestein(x: Complex, length: int, inverse: bool) -> Complex:
    """The transform is a convolution with a chirp, which transforms of a power of two compute."""
    padded, dtype = 1 << (2 * length - 2).bit_length(), x.real.dtype
    times = ops.iota((1, padded, 1), 1)
    distances = ops.elementwise("min", times, padded - times)
    chirp = _roots(distances * distances, 2 * length, inverse, dtype)
    head = chirp.mapped(lambda part: ops.narrow(part, 1, 0, length))
    kernel = _stages(chirp.conjugate().mapped(lambda part: part / padded), padded, False)
    return _stages(_stages(x.times(head), padded, False).times(kernel), padded, True, length).times(head)


def _stages(x: Complex, length: Size, inverse: bool, count: Size | None = None) -> Complex:
    """The first `count` frequencies along the middle one of three axes, which zeros extend to `length`."""
    (outer, given, inner), dtype, count = x.real.shape, x.real.dtype, length if count is None else count
    if _is_one_stage(length):
        return x.times(_matrix((given, count), length, inverse, dtype), _applied)
    assert isinstance(length, int)
    x = x.mapped(lambda part: ops.pad(part, [0] * 3, [0, length - given, 0]))
    if radix := _radix(length):
        rest = length // radix
        x = _stages(x.reshaped(outer, radix, rest * inner), radix, inverse).reshaped(outer, radix, rest, inner)
        x = x.times(_matrix((radix, rest), length, inverse, dtype).reshaped(1, radix, rest, 1))
        x = _stages(x.reshaped(outer * radix, rest, inner), rest, inverse).reshaped(outer, radix, rest, inner)
        x = x.mapped(lambda part: ops.transpose(part, [0, 2, 1, 3])).reshaped(outer, length, inner)
    else:
        x = _bluestein(x, length, inverse)
    return x.mapped(lambda part: ops.narrow(part, 1, 0, count))


def _around(x: Complex, axis: int) -> Complex:
    shape = x.real.shape
    return x.reshaped(product(shape[:axis]), shape[axis], product(shape[axis + 1 :]))


def transform(
    x: Complex, axis: int, inverse: bool = False, onesided: bool = False, length: Size | None = None
) -> Complex:
    """`onesided` leaves out the negative frequencies. Zeros extend the axis to a `length`."""
    shape = x.real.shape
    length = shape[axis] if length is None else length
    count = length // 2 + 1 if onesided else length
    return _stages(_around(x, axis), length, inverse, count).reshaped(*with_axis(shape, axis, count))


def inverse_to_real(x: Complex, axis: int, length: Size) -> Node:
    """From the frequencies that are not negative. Any that are missing count as zero."""
    shape, given = x.real.shape, minimum(x.real.shape[axis], length // 2 + 1)
    real, imaginary = _around(x, axis).mapped(lambda part: ops.narrow(part, 1, 0, given))
    assert imaginary
    frequencies = ops.iota((1, given, 1), 1)
    is_own_mirror = frequencies.equals(0) | (2 * frequencies).equals(ops.size_value(length))
    x = Complex(ops.select(is_own_mirror, real, 2 * real), ops.select(is_own_mirror, 0, 2 * imaginary))
    return ops.reshape(_stages(x, length, True).real, with_axis(shape, axis, length))
