"""The CPU code of each elementwise primitive. None of it traps or gives poison, whatever a lane holds."""

import operator
from collections.abc import Callable, Sequence

from graphkiln.backends.cpu.codegen.casts import cast
from graphkiln.backends.cpu.codegen.emitter import Register, Variable, same_lanes
from graphkiln.backends.cpu.codegen.vector_math import exponentials, logarithms, powers, sigmoids, trigonometry
from graphkiln.backends.cpu.codegen.vector_math.remainder import fmod
from graphkiln.ir.dtypes import DType

_Lowerings = dict[str, Callable[..., Register]]


def apply(op: str, operands: Sequence[Register]) -> Register:
    """Operands share one dtype, except for the condition of `select`. Scalars may mix with vectors."""
    dtype = operands[-1].dtype
    lowering = _lowerings_for(dtype).get(op)
    if lowering is None:
        raise NotImplementedError(f"the CPU target has no elementwise {op!r} on {dtype.value}")
    return lowering(*same_lanes(*operands))


def _lowerings_for(dtype: DType) -> _Lowerings:
    if dtype.is_float:
        return _ON_ANY if dtype.is_half else _ON_FLOATS
    return _ON_INTEGERS if dtype.is_integer else _ON_BOOLEANS


def _float_extreme(
    intrinsic: str, bounded: Callable[[Register, Register], Register]
) -> Callable[[Register, Register], Register]:
    """A maximum or minimum in which NaN wins."""

    def lowering(left: Register, right: Register) -> Register:
        if not left.function.cpu.is_x86:
            return left.intrinsic(intrinsic, right)
        # On x86 the intrinsic spends several instructions on ordering the two zeros, which PyTorch does not.
        value, bound = (right, left) if left.is_constant else (left, right)
        return bound.is_nan().select(bound, bounded(value, bound))

    return lowering


def _safe_divisor(dividend: Register, divisor: Register) -> Register:
    """Puts 1 where the machine's division would trap."""
    traps = divisor.equals(0)
    if divisor.dtype.is_signed_integer:
        traps |= divisor.equals(-1) & dividend.equals(dividend.dtype.lowest)
    return traps.select(divisor.like(1), divisor)


def _quotient(dividend: Register, divisor: Register) -> Register:
    """Rounds toward zero, and divides by 1 where there is no answer."""
    dtype, safe = dividend.dtype, _safe_divisor(dividend, divisor)
    if dividend.lanes > 1 and dtype is DType.I64:
        # On x86, LLVM 22 drops a signed division by 2 of a vector that it knows to hold small even products.
        sign = (dividend ^ safe) >> 63
        return (abs(dividend).binary("udiv", abs(safe)) ^ sign) - sign
    if dividend.lanes == 1 or dtype.bits == 64 or divisor.is_constant:
        return dividend / safe
    # Vector units divide only floats. One that holds both operands never rounds up to the next integer.
    exact = DType.F64 if dtype.bits == 32 else DType.F32
    ratio = cast(dividend, exact) / cast(safe, exact)
    return ratio.convert("fptosi" if dtype.is_signed_integer else "fptoui", dtype)


def _integer_divide(dividend: Register, divisor: Register) -> Register:
    return divisor.differs(0).select(_quotient(dividend, divisor), 0)


def _integer_remainder(dividend: Register, divisor: Register) -> Register:
    return divisor.differs(0).select(dividend - _quotient(dividend, divisor) * divisor, 0)


def _integer_power(base: Register, exponent: Register) -> Register:
    """Repeated squaring. Under a negative exponent only 1 and -1 stay nonzero, and only its parity counts."""
    negative = exponent < 0
    vanishes = negative & abs(base).differs(1)
    result = Variable(cast(~vanishes, base.dtype))
    square = Variable(base)
    remaining = Variable(negative.select(exponent & 1, exponent))
    with base.function.repeat() as done:
        bits, factor = remaining.get(), square.get()
        base.function.leave_if(~bits.differs(0).any(), done)
        result.set(result.get() * (bits & 1).differs(0).select(factor, 1))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return result.get()


def _is_valid_shift(count: Register) -> Register:
    return count.binary("icmp ult", count.dtype.bits, DType.BOOL)


def _shift_left(value: Register, count: Register) -> Register:
    return _is_valid_shift(count).select(value << count, 0)


def _shift_right(value: Register, count: Register) -> Register:
    if value.dtype.is_signed_integer:
        return value >> count.intrinsic("umin", value.dtype.bits - 1)
    return _is_valid_shift(count).select(value >> count, 0)


_ON_ANY: _Lowerings = {"select": Register.select}

_ON_NUMBERS: _Lowerings = {
    **_ON_ANY,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "eq": Register.equals,
    "ne": Register.differs,
    "lt": operator.lt,
    "le": operator.le,
}

_ON_INTEGERS: _Lowerings = {
    **_ON_NUMBERS,
    "div": _integer_divide,
    "rem": _integer_remainder,
    "pow": _integer_power,
    "max": Register.at_least,
    "min": Register.at_most,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
}

_ON_BOOLEANS: _Lowerings = {
    **_ON_INTEGERS,
    "add": operator.or_,
    "max": operator.or_,
    "mul": operator.and_,
    "min": operator.and_,
    "div": operator.and_,
    "rem": lambda dividend, _: dividend.like(False),
    "pow": lambda base, exponent: base | ~exponent,
}

_ON_FLOATS: _Lowerings = {
    **_ON_NUMBERS,
    "div": operator.truediv,
    "rem": fmod,
    "pow": powers.power,
    "max": _float_extreme("maximum", Register.at_least),
    "min": _float_extreme("minimum", Register.at_most),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),  # An old CPU calls the C library, and not all have `roundeven`.
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "tanh": sigmoids.tanh,
    "erf": sigmoids.erf,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "atan2": trigonometry.atan2,
}
