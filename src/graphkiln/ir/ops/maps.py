"""Elementwise ops. Operands share a dtype, and have the result's shape or none."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.graph import Kind, Node, Op, elementwise, require
from graphkiln.ir.symbolic import Shape
from graphkiln.ir.types import Tensor

Accepts = Callable[[DType], bool]


def _shape_of(*operands: Tensor) -> Shape:
    shapes = {operand.shape for operand in operands if operand.shape}
    require(len(shapes) <= 1, "operands differ in shape")
    return shapes.pop() if shapes else ()


def _define(
    name: str,
    arity: int,
    accepts: Accepts,
    function: Callable[..., Any],
    cost: float,
    result: DType | None = None,
) -> Op:
    def infer(*operands: Tensor) -> Tensor:
        require(len(operands) == arity, f"takes {arity} operands")
        first = operands[0]
        require(all(operand.dtype is first.dtype for operand in operands), "operands differ in dtype")
        require(accepts(first.dtype), f"is not defined on {first.dtype.value}")
        shape = _shape_of(*operands)
        return first if not result and shape == first.shape else Tensor(result or first.dtype, shape)

    def reference(*operands: Any) -> Any:
        dtype = DType(operands[0].dtype.name)
        wide = function(*(operand.astype(dtype.widened.numpy) for operand in operands))
        return np.asarray(wide).astype(dtype.widened.numpy).astype((result or dtype).numpy)

    return Op(name, Kind.MAP, infer, reference, cost)


def _any(dtype: DType) -> bool:
    return True


def _number(dtype: DType) -> bool:
    return dtype is not DType.BOOL


def _float(dtype: DType) -> bool:
    return dtype.is_float


def _integer(dtype: DType) -> bool:
    return dtype.is_integer


def _bits(dtype: DType) -> bool:
    return not dtype.is_float


def _divide(x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        # NumPy takes a square root for an exponent of one half, which is not C's result at -0.0 and minus infinity.
        return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), y)
    inverse = np.where(abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))


ADD = _define("add", 2, _any, np.add, 1)
SUB = _define("sub", 2, _number, np.subtract, 1)
MUL = _define("mul", 2, _any, np.multiply, 1)
DIV = _define("div", 2, _number, _divide, 6)  # Integers round toward zero, and x / 0 is 0.
REM = _define("rem", 2, _number, np.fmod, 60)  # Takes the dividend's sign; for integers, x % 0 is 0.
POW = _define("pow", 2, _number, _power, 60)
MAX = _define("max", 2, _any, np.maximum, 1)
MIN = _define("min", 2, _any, np.minimum, 1)
ATAN2 = _define("atan2", 2, _float, np.arctan2, 40)
AND = _define("and", 2, _bits, np.bitwise_and, 1)
OR = _define("or", 2, _bits, np.bitwise_or, 1)
XOR = _define("xor", 2, _bits, np.bitwise_xor, 1)
SHL = _define("shl", 2, _integer, np.left_shift, 1)
SHR = _define("shr", 2, _integer, np.right_shift, 1)
EQ = _define("eq", 2, _any, np.equal, 1, DType.BOOL)
NE = _define("ne", 2, _any, np.not_equal, 1, DType.BOOL)
LT = _define("lt", 2, _any, np.less, 1, DType.BOOL)
LE = _define("le", 2, _any, np.less_equal, 1, DType.BOOL)
NOT = _define("not", 1, _bits, np.invert, 1)
NEG = _define("neg", 1, _number, np.negative, 1)
ABS = _define("abs", 1, _number, np.abs, 1)
FLOOR = _define("floor", 1, _float, np.floor, 1)
CEIL = _define("ceil", 1, _float, np.ceil, 1)
TRUNC = _define("trunc", 1, _float, np.trunc, 1)
ROUND = _define("round", 1, _float, np.rint, 1)
SQRT = _define("sqrt", 1, _float, np.sqrt, 8)
EXP = _define("exp", 1, _float, np.exp, 16)
EXPM1 = _define("expm1", 1, _float, np.expm1, 20)
LOG = _define("log", 1, _float, np.log, 24)
LOG1P = _define("log1p", 1, _float, np.log1p, 30)
TANH = _define("tanh", 1, _float, np.tanh, 24)
ERF = _define("erf", 1, _float, np.vectorize(math.erf, otypes=[float]), 24)
SIN = _define("sin", 1, _float, np.sin, 30)
COS = _define("cos", 1, _float, np.cos, 30)
TAN = _define("tan", 1, _float, np.tan, 40)


def _infer_select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    require(condition.dtype is DType.BOOL, "the condition is not bool")
    require(if_true.dtype is if_false.dtype, "the choices differ in dtype")
    return Tensor(if_true.dtype, _shape_of(condition, if_true, if_false))


def _cast_reference(x: Any, dtype: DType) -> Any:
    source = DType(x.dtype.name)
    if source.is_half or dtype.is_half:
        x = x.astype(np.float32)
    if source.is_float and dtype.is_integer and dtype is not DType.U64:
        x = x.astype(np.int64)
    return x.astype(dtype.numpy)


def _infer_bitcast(x: Tensor, dtype: DType) -> Tensor:
    require(x.dtype.bits == dtype.bits, "the widths differ")
    return Tensor(dtype, x.shape)


SELECT = Op("select", Kind.MAP, _infer_select, np.where, 1)
CAST = Op("cast", Kind.MAP, lambda x, dtype: Tensor(dtype, x.shape), _cast_reference, 1)
BITCAST = Op("bitcast", Kind.MAP, _infer_bitcast, lambda x, dtype: x.view(dtype.numpy))
COPY = Op("copy", Kind.MAP, lambda x: x, np.copy)  # Gives a value a buffer of its own.
RECOMPUTE = Op("recompute", Kind.STATE, lambda x, after: x, lambda x, after: x)


def recompute(x: Node, after: Node) -> Node:
    """`x` again. What is built on it comes later than `after`, and never merges with what is built on `x`."""
    return RECOMPUTE(x, after)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else CAST(x, dtype=dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else BITCAST(x, dtype=dtype)


def select(condition: Node, if_true: Node | Scalar, if_false: Node | Scalar) -> Node:
    """One of the choices must be a node, and gives the dtype."""
    require(isinstance(if_true, Node) or isinstance(if_false, Node), "select needs a typed choice")
    return elementwise("select", condition, if_true, if_false)


def is_widening_cast(node: Node) -> bool:
    return node.op is CAST and node.dtype.itemsize > node.inputs[0].dtype.itemsize
