"""Translates PyTorch's SymPy expressions to IR sizes, guards and scalars."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy

from graphkiln.frontends.size_constraints import CONNECTIVES, RELATIONS, Guard
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import arithmetic
from graphkiln.ir.scaled_sizes import Scaled, scaled
from graphkiln.ir.symbolic import Size, at_most, hint_of, maximum, minimum, product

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
_Ratio = tuple[Size, Fraction]  # their product
_FINEST_EXACT, _LARGEST_EXACT = 2**10, 2**32  # A size, a factor and a denominator this large fill no double.


def is_rounded(expression: Any) -> bool:
    """Whether it holds an integer that was made from a float."""
    return any(type(part).__name__ in _ROUNDINGS for part in sympy.preorder_traversal(expression))


class Translator:
    def __init__(self, symbols: Mapping[Any, Size], is_positive: Callable[[Any], bool] = lambda _: False) -> None:
        """`is_positive` knows the ranges that the graph checks for numbers that data decides."""
        self._is_positive = is_positive
        self.sizes: dict[object, Size] = dict(symbols)
        self.items: dict[Any, Node] = {}  # the symbols that stand for numbers read out of tensors
        self._given = set(symbols)  # before any data is read, so that guards can limit them
        self.limits: list[Guard] = []  # within which the sizes that come from floats or divisions are right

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
        if name in _ROUNDINGS and expression.free_symbols <= self._given:
            return self._rounded(_ROUNDINGS[name], expression.args[0])
        parts: list[Size] = [self.size(part) for part in expression.args]
        if name in _SIZE_FOLDS:
            return functools.reduce(_SIZE_FOLDS[name], parts)
        if name in _SIZE_DIVISIONS and (at_most(0, parts[1]) or self._can_require_positive(expression.args[1])):
            self._require(0, parts[1])
            return _SIZE_DIVISIONS[name](*parts)
        if name in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] > 0:
            return product([parts[0]] * parts[1])
        raise Unsupported(f"the size {expression} has no symbolic form")

    def _can_require_positive(self, divisor: Any) -> bool:
        """The number of blocks in a padded length has a form whose sign cannot be proved."""
        return divisor.free_symbols <= self._given and hint_of(self.size(divisor)) > 0

    def _rounded(self, rounding: str, number: Any) -> Size:
        if rounding == "round":  # Doubling is exact, and a tie goes to the even side.
            floor, ceiling, *_ = self._scaled(number, 2)
            return (floor + 1) // 2 - (1 + floor - ceiling) * ((floor + 2) % 4 // 3)
        floor, ceiling, *_ = self._scaled(number, 1)
        if rounding == "trunc":
            self._require(0, floor)
        return ceiling if rounding == "ceil" else floor

    def _scaled(self, number: Any, multiple: int) -> Scaled:
        """A float that is rounded once, and perhaps added to whole numbers, times a power of two."""
        terms = [(term, self._exact(term)) for term in sympy.Add.make_args(number)]
        wholes = [exact[0] * int(exact[1]) for _, exact in terms if exact and exact[1].denominator == 1]
        rest = [term for term, exact in terms if not exact or exact[1].denominator != 1]
        if ratio := self._exact(number) or (len(rest) == 1 and self._ratio(rest[0])):
            size, factor = ratio
            offset = 0 if self._exact(number) else sum(wholes) * multiple
            result = scaled(size, factor * multiple) if factor > 0 else None
            if result and (result.is_faithful or offset == 0):
                self._require(0, size)
                self._require(size + maximum(offset, -offset) * math.ceil(1 / factor), result.limit)
                return result._replace(floor=result.floor + offset, ceiling=result.ceiling + offset)
        raise Unsupported(f"the size {number} has no symbolic form")

    def _ratio(self, number: Any) -> _Ratio | None:
        """The true value of one product or quotient of exact numbers, before it is rounded."""
        if type(number).__name__ == "FloatTrueDiv" and number.args[1] == sympy.Float(1):
            return self._exact(number.args[0]) or self._ratio(number.args[0])
        name, parts = type(number).__name__, [self._exact(part) for part in number.args]
        if name not in ("Mul", "FloatTrueDiv", "IntTrueDiv") or len(parts) != 2 or not (parts[0] and parts[1]):
            return None
        (left, left_factor), (right, right_factor) = parts[0], parts[1]
        if name == "Mul":
            return left * right, left_factor * right_factor
        return (left, left_factor / (right * right_factor)) if isinstance(right, int) and right * right_factor else None

    def _exact(self, number: Any) -> _Ratio | None:
        """A number that is given, or whose arithmetic needs so few digits that nothing is rounded."""
        if number.is_Number:
            return (1, Fraction(float(number))) if number.is_finite else None
        if number.is_integer or type(number).__name__ == "ToFloat":
            return self.size(number if number.is_integer else number.args[0]), Fraction(1)
        if number.is_Add:
            terms = [exact for term in number.args if (exact := self._exact(term))]
            unit = Fraction(1, max((factor.denominator for _, factor in terms), default=1))
            total = sum(size * int(factor / unit) for size, factor in terms)
            ratio = (total, unit) if len(terms) == len(number.args) else None
        else:
            ratio = self._ratio(number)
        if not ratio or _FINEST_EXACT % ratio[1].denominator or abs(ratio[1]) > _FINEST_EXACT:
            return None
        self._require(maximum(ratio[0], -ratio[0]), _LARGEST_EXACT)
        return ratio

    def _require(self, low: Size, high: Size) -> None:
        if not at_most(low, high) and (guard := ("<=", low, high)) not in self.limits:
            self.limits.append(guard)

    def guard(self, expression: Any) -> Guard:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Relational:
            return (expression.rel_op, *map(self.size, expression.args))
        if (name := type(expression).__name__) in CONNECTIVES:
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
        if expression.is_Piecewise and expression.args[-1].cond == sympy.true:  # such as a bool that becomes an int
            (value, condition), *others = expression.args
            return ops.select(self.scalar(condition), self.scalar(value), self.scalar(sympy.Piecewise(*others)))
        name, parts = type(expression).__name__, [self.scalar(part) for part in expression.args]
        if name in _FLOAT_FUNCTIONS or name == "ToFloat" or any(part.dtype.is_float for part in parts):
            parts = [ops.cast(part, DType.F64) for part in parts]
        if expression.is_Relational:
            nodes_compare = {"==": Node.equals, "!=": Node.differs}
            result: Node = {**RELATIONS, **nodes_compare}[expression.rel_op](*parts)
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
        if name in _SIZE_DIVISIONS and (expression.args[1].is_nonzero or self._is_positive(expression.args[1])):
            return (arithmetic.remainder if "Mod" in name else arithmetic.floor_divide)(*parts)
        if name in ("Abs", "Not", "ToFloat"):
            return parts[0] if name == "ToFloat" else ops.elementwise(name.lower(), *parts)
        raise Unsupported(f"the number {expression} cannot be computed at run time")
