"""Elementwise ops. Half-precision ones compute in float32, and the importer rounds their result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat.dynamo import FUSED_MULTIPLY_ADD
from graphkiln.compat.operators import CLAMP_IGNORES_WIDE_BOUNDS
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, dtype_of
from graphkiln.frontends.torch.lowerings.registry import (
    Context,
    Live,
    Number,
    Operand,
    as_node,
    fit,
    is_static,
    lowers,
    overflows,
)
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import activations, arithmetic, special, trigonometry
from graphkiln.ir.symbolic import Expr


def _primitive(name: str) -> Callable[..., Node]:
    return functools.partial(ops.elementwise, name)


def _rounding(name: str) -> Callable[[Node], Node]:
    return lambda x: ops.elementwise(name, x) if x.dtype.is_float else x


def _skipping_nan(name: str) -> Callable[[Node, Node], Node]:
    def combine(x: Node, y: Node) -> Node:
        either = ops.select(arithmetic.is_nan(y), x, ops.elementwise(name, x, y))
        return ops.select(arithmetic.is_nan(x), y, either)

    return combine


def _with_prims(*names: str) -> str:
    """PyTorch's decompositions call `prims` ops, most of which mean what their ATen namesakes do."""
    return " ".join(f"{name} prims.{name}" if hasattr(torch.ops.prims, name) else name for name in names)


# Operands are converted to the result's dtype.
_SAME_DTYPE: dict[str, Callable[..., Node]] = {
    **{
        name: _primitive(name)
        for name in ("neg", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan", "atan2")
    },
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor", "not")},
    **{f"logical_{name}": _primitive(name) for name in ("and", "or", "xor", "not")},
    "abs": lambda x: x if x.dtype is DType.BOOL else ops.elementwise("abs", x),
    "maximum": _primitive("max"),
    "minimum": _primitive("min"),
    "fmax": _skipping_nan("max"),
    "fmin": _skipping_nan("min"),
    "bitwise_left_shift": _primitive("shl"),
    "bitwise_right_shift": _primitive("shr"),
    "__lshift__": _primitive("shl"),
    "__rshift__": _primitive("shr"),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": arithmetic.rsqrt,
    "sign": arithmetic.sign,
    "sgn": arithmetic.sign,
    "copysign": arithmetic.copy_sign,
    "exp2": lambda x: ops.elementwise("pow", 2, x),
    "log2": lambda x: ops.elementwise("log", x) * (1 / math.log(2)),
    "log10": lambda x: ops.elementwise("log", x) * (1 / math.log(10)),
    "atan": lambda x: ops.elementwise("atan2", x, 1),
    **{name: getattr(trigonometry, name) for name in ("asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")},
    "hypot": trigonometry.hypot,
    "angle": lambda x: ops.select(x < 0, math.pi, ops.select(arithmetic.is_nan(x), x, 0)),
    "lgamma": special.log_gamma,
    "digamma": special.digamma,
    "erfc": special.erfc,
    "erfinv": special.inverse_erf,
    "special_erfcx": special.scaled_erfc,
    "special_ndtri": special.inverse_normal_cdf,
    "special_log_ndtr": special.log_normal_cdf,
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "sigmoid_backward": activations.sigmoid_backward,
    "tanh_backward": activations.tanh_backward,
    "silu": activations.silu,
    "silu_backward.default": activations.silu_backward,
}
# Operands are converted to their common dtype.
_PREDICATES: dict[str, Callable[..., Node]] = {
    "eq": Node.equals,
    "ne": Node.differs,
    "lt": Node.__lt__,
    "le": Node.__le__,
    "gt": Node.__gt__,
    "ge": Node.__ge__,
    "isnan": arithmetic.is_nan,
    "isinf": lambda x: ops.elementwise("abs", x).equals(math.inf) if x.dtype.is_float else x.differs(x),
    "signbit": arithmetic.sign_bit,
}


def _common_dtype(*operands: Operand) -> DType:
    def stand_in(value: Operand) -> Any:
        if isinstance(value, Node):
            return torch.empty([0] if value.rank else [], dtype=TORCH_DTYPES[value.dtype], device="meta")
        return value.node.dtype.scalar(0) if isinstance(value, Live) else 0 if isinstance(value, Expr) else value

    return dtype_of(torch.result_type(stand_in(operands[0]), stand_in(operands[-1])))


def _same_dtype(function: Callable[..., Node], context: Context, *operands: Operand) -> Node:
    return function(*map(context.operand, operands))


def _predicate(function: Callable[..., Node], context: Context, *operands: Operand) -> Node:
    dtype = _common_dtype(*operands)
    return function(*(context.operand(operand, dtype) for operand in operands))


for _name, _function in _SAME_DTYPE.items():
    lowers(_with_prims(_name))(functools.partial(_same_dtype, _function))
for _name, _function in _PREDICATES.items():
    lowers(_with_prims(_name))(functools.partial(_predicate, _function))
lowers(_with_prims("round.default"))(functools.partial(_same_dtype, _rounding("round")))


@lowers("round.decimals")
def _round(context: Context, x: Node, decimals: int) -> Any:
    if not x.dtype.is_float or not is_static(decimals) or abs(decimals) > 30:
        return NotImplemented
    x, scale = context.operand(x), 10.0 ** abs(decimals)
    return ops.elementwise("round", x * scale) / scale if decimals >= 0 else ops.elementwise("round", x / scale) * scale


@lowers("polygamma")
def _polygamma(context: Context, order: int, x: Node) -> Any:
    return (special.digamma, special.trigamma)[order](context.operand(x)) if order in (0, 1) else NotImplemented


@lowers(FUSED_MULTIPLY_ADD)
def _multiply_add(context: Context, x: Operand, y: Operand, z: Operand) -> Node:
    return context.operand(x) * context.operand(y) + context.operand(z)


def _scaled(context: Context, x: Operand, alpha: Number) -> Node:
    return context.operand(x) if alpha == 1 else context.operand(x) * context.operand(alpha)


@lowers(_with_prims("add"))
def _add(context: Context, x: Operand, y: Operand, alpha: Number = 1) -> Node:
    return context.operand(x) + _scaled(context, y, alpha)


@lowers(_with_prims("sub"))
def _subtract(context: Context, x: Operand, y: Operand, alpha: Number = 1) -> Node:
    return context.operand(x) - _scaled(context, y, alpha)


@lowers("rsub")
def _subtract_from(context: Context, x: Operand, y: Operand, alpha: Number = 1) -> Node:
    return _subtract(context, y, x, alpha)


def _factor(context: Context, x: Operand) -> Node:
    """Eager multiplies and divides by a single number without rounding it to half precision."""
    return context.operand(x, None if isinstance(x, Node) and x.numel != 1 else context.dtype.widened)


@lowers(_with_prims("mul"))
def _multiply(context: Context, x: Operand, y: Operand) -> Node:
    return context.operand(x) * _factor(context, y)


def _checked_divisor(context: Context, divisor: Node) -> Node:
    if not divisor.dtype.is_float:
        context.effects.check(fit(divisor.differs(0), context.shape), RuntimeError, "ZeroDivisionError")
    return divisor


@lowers(_with_prims("div"))
def _divide(context: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    dividend, divisor = context.operand(x), _checked_divisor(context, _factor(context, y))
    if rounding_mode == "floor":
        return arithmetic.floor_divide(dividend, divisor)
    if rounding_mode == "trunc" and context.dtype.is_half and isinstance(y, Node) and y.numel != 1:
        return _rounding("trunc")(context.operand(dividend / divisor))  # Eager rounds this quotient first.
    return _rounding("trunc")(dividend / divisor) if rounding_mode else dividend / divisor


@lowers("floor_divide")
def _floor_divide(context: Context, x: Operand, y: Operand) -> Node:
    return _divide(context, x, y, "floor")


@lowers(_with_prims("remainder"))
def _remainder(context: Context, x: Operand, y: Operand) -> Node:
    return arithmetic.remainder(context.operand(x), _checked_divisor(context, context.operand(y)))


@lowers(_with_prims("fmod"))
def _truncated_remainder(context: Context, x: Operand, y: Operand) -> Node:
    return ops.elementwise("rem", context.operand(x), _checked_divisor(context, context.operand(y)))


@lowers(_with_prims("pow"))
def _power(context: Context, x: Operand, exponent: Operand) -> Any:
    if context.dtype is DType.BOOL:
        return NotImplemented
    if not isinstance(exponent, Node) and context.dtype.is_integer:
        nonnegative = as_node(exponent, DType.I64) >= 0
        context.effects.check(nonnegative, RuntimeError, "Integers to negative integer powers are not allowed.")
    if isinstance(exponent, int | float):
        return arithmetic.power(context.operand(x), context.dtype.scalar(exponent))
    return ops.elementwise("pow", context.operand(x), context.operand(exponent))


@lowers("clamp clamp_min hardtanh")
def _clamp(context: Context, x: Node, low: Operand | None, high: Operand | None = None) -> Any:
    if overflows(low, context.dtype) or overflows(high, context.dtype):
        return NotImplemented
    result = context.operand(x)
    for name, bound in (("max", low), ("min", high)):
        if bound is not None:
            result = ops.elementwise(name, result, context.operand(_bound(context, name, bound)))
    return result


def _bound(context: Context, name: str, bound: Operand) -> Node:
    """Since PyTorch 2.15, an integer bound that the dtype cannot hold is ignored if it would change nothing."""
    dtype = context.dtype
    if not CLAMP_IGNORES_WIDE_BOUNDS or dtype.is_float or isinstance(bound, Node) or is_static(bound):
        return context.stored(bound, dtype)
    value = as_node(bound, DType.I64)
    value = ops.elementwise(name, value, dtype.lowest if name == "max" else dtype.highest)
    is_held = (value >= dtype.lowest) & (value <= dtype.highest)
    context.effects.check(is_held, RuntimeError, f"a bound of clamp is outside the range of {dtype.value}")
    return ops.cast(value, dtype)


@lowers("clamp_max")
def _clamp_above(context: Context, x: Node, high: Operand) -> Any:
    return _clamp(context, x, None, high)


@lowers("where.self prims.where")
def _where(context: Context, condition: Node, if_true: Operand, if_false: Operand) -> Node:
    choices = (fit(as_node(choice, context.dtype), context.shape) for choice in (if_true, if_false))
    return ops.select(context.operand(condition, DType.BOOL), *choices)


@lowers("masked_fill")
def _masked_fill(context: Context, x: Node, mask: Node, value: Operand) -> Any:
    if overflows(value, context.dtype):
        return NotImplemented
    return _where(context, mask, context.stored(value, context.dtype), x)


@lowers("threshold_backward")
def _threshold_backward(context: Context, grad: Node, x: Node, threshold: Number) -> Node:
    return ops.select(context.operand(x) <= context.coefficient(threshold), 0, context.operand(grad))


@lowers("hardshrink_backward softshrink_backward")
def _shrink_backward(context: Context, grad: Node, x: Node, limit: Number) -> Node:
    return ops.select(ops.elementwise("abs", context.operand(x)) > context.operand(limit), context.operand(grad), 0)


@lowers("hardtanh_backward")
def _hardtanh_backward(context: Context, grad: Node, x: Node, low: Number, high: Number) -> Node:
    x = context.operand(x)
    return ops.select((x > context.coefficient(low)) & (x < context.coefficient(high)), context.operand(grad), 0)


@lowers("hardswish_backward")
def _hardswish_backward(context: Context, grad: Node, x: Node) -> Node:
    """PyTorch's decomposition would hide a NaN."""
    grad, x = context.operand(grad), context.operand(x)
    return ops.select(x <= -3, 0, ops.select(x >= 3, grad, grad * (x / 3 + 0.5)))


@lowers("elu_backward.default")
def _elu_backward(context: Context, grad: Node, *options: Any) -> Node:
    """PyTorch's decomposition would hide a NaN."""
    alpha, scale, input_scale = map(context.coefficient, options[:3])
    grad, is_result, x = context.operand(grad), options[3], context.operand(options[4])
    slope = x + alpha * scale if is_result else alpha * scale * ops.elementwise("exp", x * input_scale)
    return grad * ops.select(x > 0, scale, slope * input_scale)


@lowers("gelu")
def _gelu(context: Context, x: Node, approximate: str = "none") -> Node:
    return activations.gelu(context.operand(x), approximate == "tanh")


@lowers("gelu_backward")
def _gelu_backward(context: Context, grad: Node, x: Node, approximate: str = "none") -> Node:
    return activations.gelu_backward(context.operand(grad), context.operand(x), approximate == "tanh")


@lowers("log_sigmoid_forward")
def _log_sigmoid(context: Context, x: Node) -> tuple[Node, Node]:
    x = context.operand(x)
    kept = ops.elementwise("exp", -ops.elementwise("abs", x))
    if (wanted := context.results[1]) and 0 in wanted.shape:  # A GPU keeps nothing for the gradient.
        kept = ops.constant(0, x.dtype, wanted.shape)
    return activations.log_sigmoid(x), kept
