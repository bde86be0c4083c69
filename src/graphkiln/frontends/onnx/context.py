"""The services that op lowerings use: constant values, shape unification, broadcasting and run-time checks."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.frontends.limits import length_of
from graphkiln.frontends.onnx.assumptions import Assumptions
from graphkiln.frontends.onnx.folding import LARGEST_FOLDED, Folder, Unknown, is_small
from graphkiln.frontends.onnx.source import Block
from graphkiln.ir import Builder, DType, Node, Tensor, ops
from graphkiln.ir.graph import require
from graphkiln.ir.interpreter import Array
from graphkiln.ir.library.sampling import STREAMS_PER_DRAW
from graphkiln.ir.symbolic import Expr, Shape, Size, at_most, hint_of, maximum, minimum, product, terms_of


@dataclass(frozen=True)
class FourBitTensor:
    """An initializer of int4 or uint4, which only the ops that dequantise can read."""

    packed: Node  # a vector of bytes, the low half first
    shape: Shape
    is_signed: bool


# A tensor, a sequence of tensors, or an optional that holds nothing.
Value = Node | tuple[Node, ...] | None
# An operand that older opsets give as an attribute.
Given = Node | int | float | Sequence[Any]
_FAR = 1 << 48  # past any size, yet safe to add to
_LONGEST_WRITTEN_OUT = 40
_SEEDED_STREAMS = 1 << 32
_SEED_FACTOR = 0x5851F42D4C957F2D


class NeedsValue(Exception):
    """The graph's structure depends on the elements of a tensor that are not known."""

    def __init__(self, node: Node, what: str) -> None:
        super().__init__(what)
        self.node = node


class Context:
    """The state of one import, which every lowering takes as its first argument."""

    inputs: Sequence[Node] = ()  # of the model
    run_block: Callable[[Block, Sequence[Value]], list[Value]]  # imports a subgraph of the op being lowered

    def __init__(self, assumptions: Assumptions, weights: Mapping[Node, Array]) -> None:
        self.assumptions, self.weights, self.builder = assumptions, weights, Builder()
        self.seed = ops.parameter("seed", Tensor(DType.I64, ()))
        self.size_sources: list[Node] = []
        self._draws = itertools.count(step=STREAMS_PER_DRAW)
        self.is_seeded = False
        self.version = 0  # the opset that last changed the op being lowered
        self.outputs: tuple[str, ...] = ()
        self._proved, self._decided = Folder(weights), Folder(weights, assumptions)
        self._late: dict[Any, Any] = {}  # what has been read or computed in this region and those around it
        self.before_rounding: dict[Node, Node] = {}  # the float32 value behind a half-precision op's result
        self.spectra: set[Node] = set()  # the results of Fourier transforms
        self._members: dict[Size, frozenset[Size]] = {}  # the sizes that each broadcast size was made from

    @contextmanager
    def region(self, trip: Node | None = None) -> Iterator[None]:
        """Sizes that a branch or a loop's body reads from data are unknown outside it. Each trip has its own seed."""
        outer = self._late, self.seed
        self._late, self.seed = dict(self._late), self.seed * _SEED_FACTOR + trip if trip else self.seed
        try:
            yield
        finally:
            self._late, self.seed = outer

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Equal work shares its sizes from data."""
        if key not in self._late:
            self._late[key] = make()
        return self._late[key]

    def rounded(self, x: Node, dtype: DType) -> Node:
        """A cast that the model did not write."""
        if (result := ops.cast(x, dtype)) is not x:
            self.before_rounding[result] = x
        return result

    def new_stream(self, seed: float | None) -> int:
        """Ops with one seed draw the same numbers."""
        if seed is None:
            return next(self._draws)
        self.is_seeded = True
        return (_SEEDED_STREAMS + int(np.float32(seed).view(np.uint32))) * STREAMS_PER_DRAW

    def known(self, x: Node) -> Array | None:
        """The tensor, if it is small and the same at every call."""
        return self._proved.array(x)

    def number(self, x: Node) -> Any:
        """The one element of a constant, or None."""
        return None if x.numel != 1 or (array := self.known(x)) is None else array.item()

    def numbers(self, x: Given, what: str) -> list[Any]:
        """Elements that must be known now."""
        if not isinstance(x, Node):
            return list(x) if isinstance(x, Sequence) else [x]
        if (array := self._decided.array(x)) is None:
            raise NeedsValue(x, what)
        return list(array.astype(x.dtype.widened.numpy).ravel().tolist())

    def elements(self, x: Given, what: str) -> list[Size | Unknown]:
        if not isinstance(x, Node):
            return self.numbers(x, what)
        if isinstance(x.numel, Expr):
            raise NeedsValue(ops.size_value(x.numel), f"the length of {what}")
        require(is_small(x) and x.dtype.is_integer, f"{what} must be at most {LARGEST_FOLDED} integers")
        return (self._proved if self.assumptions.is_general else self._decided).elements(x)

    def sizes(self, x: Given, what: str, signed: bool = False) -> list[Size]:
        """Elements as symbolic sizes. The program reads those that data decides."""
        sizes = [self.size(element, signed) for element in self.elements(x, what)]
        return sizes if signed else [self.at_least(0, size, f"{what} cannot be negative") for size in sizes]

    def at_least(self, low: int, size: Size, problem: str) -> Size:
        """A size from data is planned for before its check has run, so it is kept from being negative."""
        self.require(size - low, problem)
        return size if self.assumptions.may_require(size) else maximum(size, 0)

    def size(self, element: Size | Unknown, signed: bool = False, reach: Size = _FAR) -> Size:
        """A signed size from data is clamped to `reach` on both sides, so that arithmetic on it cannot overflow."""
        if not isinstance(element, Unknown):
            return element

        def read() -> Size:
            value = element_of(element)
            if not signed:
                return self.read_size(value)
            limit = ops.size_value(reach)
            value = ops.elementwise("min", ops.elementwise("max", value, -limit), limit)
            above, below = (ops.elementwise("max", side, 0) for side in (value, -value))
            return self.read_size(above) - self.read_size(below, hint=0)

        unsigned = element, False, _FAR
        size: Size = self._late[unsigned] if unsigned in self._late else self.once((element, signed, reach), read)
        return size

    def read_size(self, value: Node, hint: int = 64) -> Size:
        self.size_sources.append(value)
        return self.builder.read_size(value, hint=hint)

    def abbreviated(self, size: Size) -> Size:
        """A long expression gets a symbol, or each later one would multiply its length."""
        if length_of(size) <= _LONGEST_WRITTEN_OUT:
            return size
        value = ops.elementwise("max", ops.size_value(size), 0)  # Reading a bare size would give it back.
        short: Size = self.once(size, lambda: self.read_size(value, hint_of(size)))
        return short

    def require(self, slack: Size, problem: str) -> None:
        """`slack` must not be negative."""
        if self.assumptions.may_require(slack):
            self.assumptions.require(slack, problem)
        elif not at_most(0, slack):
            self.check(ops.size_value(slack) >= 0, ValueError, f"at {self.assumptions.place}, {problem}")

    def require_equal(self, left: Size, right: Size, problem: str) -> None:
        if self.assumptions.may_require(left - right):
            self.assumptions.require_equal(left, right, problem)
        else:
            self.require(-maximum(left - right, right - left), problem)

    def check(self, condition: Node, error: type[Exception], message: str) -> None:
        if (known := self.known(condition)) is None or not known.all():
            self.builder.check(condition, error, message)

    def is_below(self, left: Size, right: Size) -> Size:
        """One if `left < right`, and otherwise zero."""
        if self.assumptions.may_guess(left - right):
            return int(self.assumptions.is_at_most(left + 1, right))
        return minimum(maximum(right - left, 0), 1)

    def is_one(self, size: Size) -> bool:
        if not self.assumptions.covers(size):
            raise NeedsValue(ops.size_value(size), "whether a size is one")
        return self.assumptions.is_equal(size, 1)

    def fit(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, whose sizes must equal these, with them in its type."""
        problem = f"a tensor of shape {list(x.shape)} stands where {list(shape)} is expected"
        require(x.rank == len(shape), problem)
        for old, new in zip(x.shape, shape, strict=True):
            self.require_equal(old, new, problem)
        return x if x.shape == tuple(shape) else ops.remap(x, shape, lambda *at: at)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        if len(set(shapes)) == 1:
            return shapes[0]
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(self._common(list(dict.fromkeys(column))) for column in columns)[::-1]

    def _common(self, sizes: list[Size]) -> Size:
        if len(sizes := [size for size in sizes if size != 1]) < 2:
            return sizes[0] if sizes else 1
        sizes.sort(key=lambda size: (hint_of(size) == 1, isinstance(size, Expr), length_of(size)))
        if isinstance(sizes[0], int) or self.assumptions.may_guess(*sizes):
            return sizes[0]
        if unstretched := [size for size in sizes if _is_never_one(size)]:
            return unstretched[0]
        members = frozenset().union(*(self._members.get(size, {size}) for size in sizes))
        largest: Size = 0
        least: Size = 1
        for member in sorted(members, key=repr):
            largest, least = maximum(largest, member), minimum(least, member)
        common = self.abbreviated(largest * least)
        self._members[common] = members
        return common

    def broadcast_to(self, x: Node, shape: Sequence[Size]) -> Node:
        if x.shape == tuple(shape):
            return x
        problem = f"a tensor of shape {list(x.shape)} cannot broadcast to {list(shape)}"
        require(x.rank <= len(shape), problem)
        kept: list[Size] = []
        stretched = set()
        for axis, (old, new) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
            if old in (1, new):
                kept.append(old)
            elif _is_never_one(old) or self.assumptions.may_guess(old, new):
                kept.append(1 if hint_of(old) == 1 != hint_of(new) else new)
                self.require_equal(old, kept[-1], problem)
            else:
                self.require(-product(maximum(old - choice, choice - old) for choice in (1, new)), problem)
                kept.append(new)
                stretched.add(axis)
        if tuple(kept) != x.shape:
            last = [size - 1 for size in x.shape]
            x = ops.remap(x, kept, lambda *at: [minimum(i, last[n]) if n in stretched else i for n, i in enumerate(at)])
        return ops.broadcast(x, shape)

    def broadcast(self, *operands: Node) -> list[Node]:
        """Operands for an elementwise op. A scalar stays one."""
        shape = self.broadcast_shapes(*(operand.shape for operand in operands))
        return [self.broadcast_to(operand, shape) if operand.rank else operand for operand in operands]


def _is_never_one(size: Size) -> bool:
    return at_most(2, size) or math.gcd(*(factor for _, factor in terms_of(size))) != 1


def element_of(element: Unknown) -> Node:
    flat = ops.reshape(element.node, [element.node.numel])
    return ops.cast(ops.reshape(ops.narrow(flat, 0, element.position, 1), ()), DType.I64)
