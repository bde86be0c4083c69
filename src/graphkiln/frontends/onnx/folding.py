"""Partial evaluation of small tensors during import, which turns shape arithmetic into symbolic sizes.

It runs on the IR's primitives, so no ONNX op needs a rule of its own.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.frontends.limits import LONGEST_SIZE, length_of
from graphkiln.frontends.onnx.assumptions import Assumptions
from graphkiln.ir import DType, Kind, Node, Tensor
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.graph import COMPUTED_KINDS
from graphkiln.ir.interpreter import Array, run_node
from graphkiln.ir.ops.maps import CAST, SELECT
from graphkiln.ir.ops.reductions import REDUCE
from graphkiln.ir.ops.sources import LITERAL, RANDOM, SIZE
from graphkiln.ir.ops.views import GATHER, is_axis_symbol
from graphkiln.ir.symbolic import Expr, Size, at_most, maximum, minimum, terms_of

LARGEST_FOLDED = 1024
_EXACT = {DType.I32: 1 << 31, DType.F32: 1 << 24, DType.F64: 1 << 53}
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "max": maximum, "min": minimum,
    "abs": lambda x: maximum(x, -x), "floor": lambda x: x, "ceil": lambda x: x, "round": lambda x: x,
}  # fmt: skip


@dataclass(frozen=True)
class Unknown:
    """An element that only running the graph gives."""

    node: Node
    position: int


def is_small(node: Node) -> bool:
    is_fixed = isinstance(node.type, Tensor) and all(isinstance(size, int) for size in node.shape)
    return is_fixed and at_most(node.numel, LARGEST_FOLDED)


def _is_foldable(node: Node) -> bool:
    if not is_small(node) or node.op is RANDOM or not (node.op.kind in COMPUTED_KINDS or node.op is LITERAL):
        return False
    is_static = all(map(is_axis_symbol, symbols_in(tuple(node.attrs.values()))))
    return all(map(is_small, node.inputs)) and (is_static or node.op is SIZE)


class Folder:
    """Evaluates nodes and caches their values. With `assumptions`, it guards comparisons that it cannot prove."""

    def __init__(self, weights: Mapping[Node, Array], assumptions: Assumptions | None = None) -> None:
        self._weights, self._assumptions = weights, assumptions
        self._values: dict[Node, Array | None] = {}

    def array(self, node: Node) -> Array | None:
        """The tensor, if it is small and constant."""
        value = self._evaluated(node)
        return None if value is None or value.dtype == object else value

    def elements(self, node: Node) -> list[Any]:
        """Each element of a small tensor as a number, a symbolic size or `Unknown`."""
        self._evaluated(node)
        return list(self._objects(node).ravel())

    def _evaluated(self, wanted: Node) -> Array | None:
        pending = [wanted]
        while pending:
            node = pending.pop()
            if node in self._values:
                continue
            if not _is_foldable(node):
                self._values[node] = self._weights.get(node) if is_small(node) else None
            elif missing := [operand for operand in node.inputs if operand not in self._values]:
                pending += [node, *missing]
            else:
                with np.errstate(all="ignore"):
                    self._values[node] = self._folded(node)
        return self._values[wanted]

    def _objects(self, node: Node) -> Array:
        if (value := self._values[node]) is not None:
            return value.astype(object)
        shape: Any = node.shape
        return np.array([Unknown(node, position) for position in range(math.prod(shape))], object).reshape(shape)

    def _folded(self, node: Node) -> Array | None:
        operands = [self._values[operand] for operand in node.inputs]
        if node.op is not SIZE and all(operand is not None and operand.dtype != object for operand in operands):
            return np.asarray(run_node(node, operands, {}))
        if node.op.kind is not Kind.VIEW and operands and all(operand is None for operand in operands):
            return None
        if (elements := self._symbolic(node, operands)) is None:
            return None
        kept = [Unknown(node, at) if element is None else element for at, element in enumerate(elements)]
        is_numeric = not any(isinstance(element, Expr | Unknown) for element in kept)
        shape: Any = node.shape
        return np.array(kept, node.dtype.numpy if is_numeric else object).reshape(shape)

    def _symbolic(self, node: Node, operands: list[Array | None]) -> list[Any] | None:
        if node.op is SIZE:
            return [node.attrs["size"]]
        objects = list(map(self._objects, node.inputs))
        if node.op is GATHER:
            if any(operand is None or operand.dtype == object for operand in operands[1:]):
                return None
            objects[1:] = operands[1:]  # type: ignore[assignment]
        if node.op.kind is Kind.VIEW:
            assert node.op.reference
            return list(np.asarray(node.op.reference(*objects, **node.attrs), object).ravel())
        if node.op.kind is Kind.MAP:
            return [self._mapped(node, *elements) for elements in np.broadcast(*objects)]
        if node.op is REDUCE and node.numel == 1 and node.dtype is DType.I64:
            total, *others = objects[0].ravel()
            for other in others:
                total = self._on_sizes(node.attrs["combiner"], total, other)
            return [total]
        return None

    def _mapped(self, node: Node, *operands: Any) -> Any:
        if node.op is SELECT:
            return None if isinstance(operands[0], Unknown) else operands[1 if operands[0] else 2]
        if not any(isinstance(operand, Expr | Unknown) for operand in operands):
            arrays = [np.array(x, operand.dtype.numpy) for x, operand in zip(operands, node.inputs, strict=True)]
            return run_node(node, arrays, {}).item()
        if node.op is CAST:
            return self._cast(operands[0], node.dtype)
        if node.inputs[0].dtype.is_float:
            if node.op.name in ("div", "rem") or any(isinstance(x, float) and not x.is_integer() for x in operands):
                return None
            operands = tuple(int(operand) if isinstance(operand, float) else operand for operand in operands)
        result = self._on_sizes(node.op.name, *operands)
        return self._cast(result, node.dtype) if isinstance(result, Expr) else result

    def _cast(self, size: Any, dtype: DType) -> Any:
        if not isinstance(size, Expr):
            return None
        if dtype is DType.BOOL:
            return self._on_sizes("ne", size, 0)
        is_exact = dtype in _EXACT and self._at_most(maximum(size, -size), _EXACT[dtype] - 1)
        return size if dtype is DType.I64 or is_exact else None

    def _on_sizes(self, name: str, *sizes: Any) -> Any:
        if not all(isinstance(size, int | Expr) for size in sizes):
            return None
        if sum(map(length_of, sizes)) > LONGEST_SIZE or math.prod(len(terms_of(x)) for x in sizes) > LONGEST_SIZE:
            return None
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*sizes)
        if name in ("div", "rem") and self._at_most(0, sizes[0]) and self._at_most(1, sizes[1]):
            return sizes[0] // sizes[1] if name == "div" else sizes[0] % sizes[1]
        if name in ("lt", "le"):
            return self._at_most(sizes[0] + (name == "lt"), sizes[1])
        if name in ("eq", "ne") and (is_equal := self._equal(*sizes)) is not None:
            return is_equal == (name == "eq")
        return None

    def _at_most(self, left: Size, right: Size) -> bool | None:
        if self._assumptions and self._assumptions.covers(left - right):
            return self._assumptions.is_at_most(left, right)
        return True if at_most(left, right) else False if at_most(right + 1, left) else None

    def _equal(self, left: Size, right: Size) -> bool | None:
        if self._assumptions and self._assumptions.covers(left - right):
            return self._assumptions.is_equal(left, right)
        return True if left == right else False if at_most(left + 1, right) or at_most(right + 1, left) else None
