"""Counter-based random numbers, as pure functions of a seed and a stream number.

Some distributions use two streams: `stream` and the next.
"""

import math
from collections.abc import Callable

from graphkiln.ir import DType, Node, ops
from graphkiln.ir.symbolic import Shape

STREAMS_PER_DRAW = 2
_GAMMA_TRIES = 8  # Each is accepted at least 95% of the time, so fewer than one draw in 10^10 runs out.
_DIGITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}


def wide_bits(seed: Node, shape: Shape, stream: int) -> Node:
    high, low = (ops.cast(ops.random_bits(seed, shape, number), DType.U64) for number in (stream, stream + 1))
    return ops.elementwise("shl", high, 32) | low


def _fraction(bits: Node, dtype: DType) -> Node:
    """Keeps only the digits that `dtype` holds, so that rounding never gives 1."""
    digits = _DIGITS[dtype]
    whole = ops.elementwise("shr", bits, bits.dtype.bits - digits)
    return ops.cast(ops.bitcast(whole, DType(f"int{bits.dtype.bits}")), dtype.widened) * 2.0**-digits


def uniform(seed: Node, shape: Shape, stream: int, dtype: DType) -> Node:
    """In [0, 1), widened."""
    return _fraction((wide_bits if dtype is DType.F64 else ops.random_bits)(seed, shape, stream), dtype)


def open_uniform(seed: Node, shape: Shape, stream: int, dtype: DType) -> Node:
    """In (0, 1), widened, for a logarithm. Small values keep the digits that `uniform` drops."""
    dtype = dtype.widened
    bits = (wide_bits if dtype is DType.F64 else ops.random_bits)(seed, shape, stream)
    whole = ops.bitcast(ops.elementwise("shr", bits, 1), DType(f"int{dtype.bits}"))
    return ops.elementwise("min", (ops.cast(whole, dtype) + 0.5) * 2.0 ** (1 - dtype.bits), 1 - 2.0 ** -_DIGITS[dtype])


def exponential(seed: Node, shape: Shape, stream: int, dtype: DType) -> Node:
    """At a rate of one, widened. It is positive and finite, in float16 too."""
    return -ops.elementwise("log", open_uniform(seed, shape, stream, dtype))


def cauchy(seed: Node, shape: Shape, stream: int, dtype: DType) -> Node:
    """Widened. The angle stays short of a quarter turn, where rounding could change the tangent's sign."""
    fraction = ops.elementwise("max", uniform(seed, shape, stream, dtype.widened), 2.0 ** -_DIGITS[dtype.widened])
    return ops.elementwise("tan", (fraction - 0.5) * math.pi)


def normal(seed: Node, shape: Shape, first_stream: int, second_stream: int, dtype: DType) -> Node:
    """By the Box-Muller transform, widened."""
    length, turn = (uniform(seed, shape, number, dtype.widened) for number in (first_stream, second_stream))
    radius = ops.elementwise("sqrt", ops.elementwise("log", 1 - length) * -2)
    return radius * ops.elementwise("cos", turn * (2 * math.pi))


def gamma(seed: Node, concentration: Node, new_stream: Callable[[], int]) -> Node:
    """At a rate of one, by Marsaglia and Tsang's rejection method. A concentration below one is raised by one."""
    shape, dtype, is_small = concentration.shape, concentration.dtype, concentration < 1
    centre = ops.select(is_small, concentration + 1, concentration) - 1 / 3
    spread, draw = 1 / ops.elementwise("sqrt", 9 * centre), centre
    for _ in range(_GAMMA_TRIES):
        x = normal(seed, shape, new_stream(), new_stream(), dtype)
        step = spread * x
        # The logarithm of the cube less its excess over one, in a form that keeps its digits for a small step.
        shortfall = 3 * (ops.elementwise("log1p", step) - step) - step * step * (3 + step)
        is_accepted = -exponential(seed, shape, new_stream(), dtype) < 0.5 * x * x + centre * shortfall
        draw = ops.select(is_accepted, centre * (1 + step) * (1 + step) * (1 + step), draw)
    lowering = ops.elementwise("exp", -exponential(seed, shape, new_stream(), dtype) / concentration)
    return ops.select(is_small, draw * lowering, draw)


def integers(seed: Node, shape: Shape, stream: int, low: Node, high: Node) -> Node:
    """In [low, high), as int64."""
    steps = ops.elementwise("rem", wide_bits(seed, shape, stream), ops.bitcast(high - low, DType.U64))
    return low + ops.bitcast(steps, DType.I64)


def bernoulli(seed: Node, shape: Shape, stream: int, probability: float) -> Node:
    threshold = round(probability * 2**32)
    if threshold == 2**32:
        return ops.constant(True, DType.BOOL, shape)
    return ops.random_bits(seed, shape, stream) < threshold


def dropout(x: Node, seed: Node, stream: int, rate: float) -> Node:
    """Multiplies rather than selects, so that a dropped NaN stays NaN. It is its own gradient."""
    scale = ops.constant(1 / (1 - rate) if rate < 1 else 0, x.dtype)
    return x * ops.select(bernoulli(seed, x.shape, stream, 1 - rate), scale, 0)
