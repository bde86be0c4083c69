"""Gives IR values to PyTorch's unbacked symbols, the numbers that depend on data, such as the size of `nonzero`.

Each starts as a scalar in the graph. It becomes a size only where a shape needs it, because the program must then
pause to allocate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from graphkiln.compat.symbolic_shapes import original_expression
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.tracing.expressions import Translator
from graphkiln.frontends.torch.tracing.recorded_ops import Snapshot
from graphkiln.ir import Builder, DType, Node, ops
from graphkiln.ir.symbolic import Shape, Size, symbol

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
UNKNOWN_OFFSET = symbol("@offset")
_LOWEST = -(1 << 62)


def _is_at_least_one(expression: Any) -> bool:
    return type(expression).__name__ == "Max" and len(expression.args) == 2 and expression.args[0] == 1


class UnbackedSymbols:
    """The values of the unbacked symbols during one import, and the run-time checks of what PyTorch assumed of them."""

    def __init__(self, shape_env: ShapeEnv, translator: Translator, builder: Builder) -> None:
        self._shape_env, self._translator, self._builder = shape_env, translator, builder
        self._waiting: list[Any] = []  # assumptions about numbers that have no value yet
        self._outer: set[Any] | None = None
        self._indexed: set[tuple[Any, int]] = set()  # (a size, the least that it must be)

    def expect_index(self, size: Any, index: Any) -> None:
        """PyTorch turns such an index into an assumption about the size, which is checked before the op is reached."""
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and isinstance(index, int):
            self._indexed.add((size.node.expr, max(index + 1, -index)))

    def _is_index_check(self, condition: Any) -> bool:
        def holds(size: Any, value: int) -> Any:
            return condition.subs(size, value)

        return any(holds(u, n) is sympy.true and holds(u, n - 1) is sympy.false for u, n in self._indexed)

    def is_known(self, expression: Any) -> bool:
        return all(name in self._translator.items for name in free_unbacked_symbols(expression))

    def waits_for_data(self, tensor: Snapshot) -> bool:
        return any(type(size) is not int and not self.is_known(original_expression(size)) for size in tensor.shape)

    def size(self, number: Any) -> Size:
        return number if type(number) is int else self._size(number.node.expr)

    def stride(self, number: Any) -> Size:
        """PyTorch steps over an empty axis as if it held one element, which only an empty tensor could show."""
        if type(number) is int or not free_unbacked_symbols(number):
            return self.size(number)
        return self._size(number.node.expr.replace(_is_at_least_one, lambda clamp: clamp.args[1]))

    def offset(self, number: Any) -> Size:
        """Few views need their offset, so it never stops the run."""
        try:
            return number if type(number) is int else self._translator.size(number.node.expr)
        except Unsupported:
            return UNKNOWN_OFFSET

    def _size(self, expression: Any) -> Size:
        """Makes a size of each scalar that the expression needs."""
        translator = self._translator
        for name in sorted(free_unbacked_symbols(expression), key=str):
            if name in translator.items and name not in translator.sizes and name.is_integer:
                bounds = self._shape_env.var_to_range[name]
                low = max(int(bounds.lower), _LOWEST) if bounds.lower.is_Integer else _LOWEST
                hint = min(int(bounds.upper), 1 << 16) if bounds.upper.is_Integer else 64
                translator.sizes[name] = self._builder.read_size(translator.items[name], low, hint, RuntimeError)
        return translator.size(expression)

    def define(self, number: Any, value: Node) -> None:
        """Gives a Python number that an op returns its value."""
        expression = original_expression(number)
        symbols = free_unbacked_symbols(expression)
        if isinstance(number, torch.SymBool) and len(symbols) == 1:
            expression, value = next(iter(symbols)), ops.cast(value, DType.I64)  # PyTorch writes it as `u == 1`.
        if expression in symbols and expression not in self._translator.items:
            self._define(expression, value)

    def define_shape(self, tensor: Snapshot, shape: Shape) -> None:
        for number, size in zip(tensor.shape, shape, strict=True):
            if type(number) is not int and (name := original_expression(number)).is_Symbol and not self.is_known(name):
                self._translator.sizes[name] = size
                self._define(name, ops.size_value(size))

    def _define(self, name: Any, value: Node) -> None:
        self._translator.items[name] = value
        # Once two numbers are assumed equal, PyTorch writes one for the other in earlier shapes too.
        if (replacement := self._shape_env.replace(name)) != name:
            if not self.is_known(replacement):
                raise Unsupported("a size is assumed equal to one that data decides later")
            self._require(value.equals(ops.cast(self._translator.scalar(replacement), value.dtype)), name, replacement)
        waiting, self._waiting = self._waiting, []
        for condition in waiting:
            self.assume(condition)

    def assume(self, condition: Any) -> None:
        if not self.is_known(condition):
            self._waiting.append(condition)
        elif self._outer is not None and self._outer.issuperset(free_unbacked_symbols(condition)):
            # PyTorch would rely on it after the body too, where nothing has checked it.
            raise Unsupported(f"a branch or loop assumes {condition} of a number from outside it")
        elif self._is_index_check(condition):
            self._builder.require(self._translator.scalar(condition), IndexError, "index out of range for a dimension")
        else:
            self._require(self._translator.scalar(condition), condition)

    def _require(self, holds: Node, *terms: Any) -> None:
        text = " == ".join(map(str, terms))
        self._builder.require(holds, RuntimeError, f"a number that data decides breaks the assumption {text}")

    @contextmanager
    def inside_body(self) -> Iterator[None]:
        translator = self._translator
        outer = translator.sizes, translator.items, self._waiting, self._outer
        translator.sizes, translator.items = dict(translator.sizes), dict(translator.items)
        self._waiting, self._outer = [], set(translator.items)
        yield
        translator.sizes, translator.items, self._waiting, self._outer = outer
