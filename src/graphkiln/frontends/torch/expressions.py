"""Translates PyTorch's SymPy expressions to IR sizes, guards and scalars."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from graphkiln.frontends.torch.fallbacks import Unsupported
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic
from graphkiln.ir.symbolic import Size, at_most, evaluate, maximum, minimum, product

# A truth value, or (relation, size, size), or (connective, guard, ...).
Guard = bool | tuple[Any, ...]

_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_CONNECTIVES: dict[str, Callable[[list[bool]], bool]] = {"And": all, "Or": any, "Not": lambda x: not x[0]}
_SIZE_FOLDS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add, "Mul": operator.mul, "Max": maximum, "Min": minimum,
}  # fmt: skip
_SIZE_DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
}  # fmt: skip
_SCALAR_FOLDS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or"}
_ROUNDINGS = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round"}
_FLOAT_FUNCTIONS = {
    "FloatTrueDiv": "div", "IntTrueDiv": "div", "FloatPow": "pow", "Pow": "pow", "TruncToFloat": "trunc",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
}  # fmt: skip


def holds(guard: Guard, sizes: Mapping[str, int]) -> bool:
    if isinstance(guard, bool):
        return guard
    name, *parts = guard
    if name in _CONNECTIVES:
        return _CONNECTIVES[name]([holds(part, sizes) for part in parts])
    return bool(_RELATIONS[name](*(evaluate(part, sizes) for part in parts)))


class Translator:
    def __init__(self, symbols: Mapping[Any, Size]) -> None:
        self.sizes: dict[object, Size] = dict(symbols)
        self.items: dict[Any, Node] = {}  # the symbols that stand for numbers read out of tensors

    def size(self, expression: object) -> Size:
        if expression not in self.sizes:
            self.sizes[expression] = self._size(expression)
        return self.sizes[expression]

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            raise Unsupported("a size depends on the values in a tensor")
        name = type(expression).__name__
        parts: list[Size] = [self.size(each) for each in expression.args]
        if name in _SIZE_FOLDS:
            return functools.reduce(_SIZE_FOLDS[name], parts)
        if name in _SIZE_DIVISIONS and at_most(0, parts[1]):
            return _SIZE_DIVISIONS[name](*parts)
        if name in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] > 0:
            return product([parts[0]] * parts[1])
        raise Unsupported(f"the size {expression} has no symbolic form")

    def guard(self, expression: Any) -> Guard:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Relational:
            return (expression.rel_op, *map(self.size, expression.args))
        if (name := type(expression).__name__) in _CONNECTIVES:
            return (name, *map(self.guard, expression.args))
        raise Unsupported(f"the condition {expression} has no symbolic form")

    def scalar(self, expression: Any) -> Node:
        """A Python number that is known only at run time, as a bool, int64 or float64 scalar."""
        if expression in self.items:
            return self.items[expression]
        if expression in (sympy.true, sympy.false):
            return ops.constant(bool(expression), DType.BOOL)
        if expression.is_Integer or expression.is_Symbol:
            return ops.size_value(self.size(expression))
        if expression.is_Number:
            return ops.constant(float(expression), DType.F64)
        name, parts = type(expression).__name__, [self.scalar(each) for each in expression.args]
        if name in _FLOAT_FUNCTIONS or name == "ToFloat" or any(each.dtype.is_float for each in parts):
            parts = [ops.cast(each, DType.F64) for each in parts]
        if expression.is_Relational:
            nodes_compare = {"==": Node.equals, "!=": Node.differs}
            result: Node = {**_RELATIONS, **nodes_compare}[expression.rel_op](*parts)
            return result
        if name in _SCALAR_FOLDS:
            return functools.reduce(functools.partial(ops.elementwise, _SCALAR_FOLDS[name]), parts)
        if name in _ROUNDINGS and parts[0].dtype.is_float:
            return ops.cast(ops.elementwise(_ROUNDINGS[name], *parts), DType.I64)
        if name in _FLOAT_FUNCTIONS:
            return ops.cast(
                ops.elementwise(_FLOAT_FUNCTIONS[name], *parts),
                DType.I64 if name == "Pow" and expression.is_integer else DType.F64,
            )
        if name in _SIZE_DIVISIONS and expression.args[1].is_nonzero:
            return (arithmetic.remainder if "Mod" in name else arithmetic.floor_divide)(*parts)
        if name in ("Abs", "Not", "ToFloat"):
            return parts[0] if name == "ToFloat" else ops.elementwise(name.lower(), *parts)
        raise Unsupported(f"the number {expression} cannot be computed at run time")
