"""The IR's data structures: op definitions, the nodes that apply them, and graphs of nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.symbolic import Shape, Size
from graphkiln.ir.types import Tensor, Type


class GraphError(ValueError):
    """A graph breaks one of the IR's rules."""


class Kind(Enum):
    """An op's category by its access pattern. Fusion decides by category, and keeps no list of ops."""

    SOURCE = auto()  # already in memory
    MAP = auto()  # each element comes from the operands' elements at its own index, or from the index
    VIEW = auto()  # each element is one element of an operand
    REDUCE = auto()
    CONTRACT = auto()
    SCATTER = auto()
    SCAN = auto()
    STATE = auto()  # orders effects, or names a part of a result; runs no code
    OPAQUE = auto()


COMPUTED_KINDS = Kind.MAP, Kind.VIEW, Kind.REDUCE, Kind.CONTRACT, Kind.SCAN, Kind.SCATTER  # functions of their operands


@dataclass(frozen=True, eq=False)
class Op:
    """The definition of an op: its category, type inference, reference implementation, cost and effects.

    `infer` and `reference` take the inputs, then the attributes by name. Calling an op makes a node.
    """

    name: str
    kind: Kind
    infer: Callable[..., Type]
    reference: Callable[..., Any] | None  # None where the interpreter itself supplies the meaning
    cost: float = 0  # vector instructions for each element
    effects: bool = False  # never merged, folded or dropped
    source_index: Callable[..., Shape] | None = None  # for plain views: (index, operand shape) -> operand's index

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, *inputs: Node, **attrs: Any) -> Node:
        try:
            result = self.infer(*[operand.type for operand in inputs], **attrs)
        except GraphError as error:
            where = f" at {source}" if (source := _source.get()) else ""
            raise GraphError(f"{self.name}{tuple(operand.type for operand in inputs)}{where}: {error}") from None
        return Node(self, inputs, attrs, result, _source.get())

    def __repr__(self) -> str:
        return self.name


Vertex = TypeVar("Vertex")
OPS: dict[str, Op] = {}
_source: ContextVar[str | None] = ContextVar("source", default=None)
_serials = itertools.count()


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def reachable(starts: Iterable[Vertex], successors: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """Breadth-first search: the starts and all that they lead to, once each, in the order in which they are found."""
    seen = set(found := list(dict.fromkeys(starts)))
    for vertex in found:
        for successor in successors(vertex):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found


@contextmanager
def located(source: str | None) -> Iterator[None]:
    """Gives the nodes made inside a source location, as "file:line"."""
    previous = _source.set(source)
    try:
        yield
    finally:
        _source.reset(previous)


def _operator(name: str, swapped: bool = False) -> Callable[[Node, Node | Scalar], Node]:
    def method(self: Node, other: Node | Scalar) -> Node:
        return elementwise(name, other, self) if swapped else elementwise(name, self, other)

    return method


class Node:
    """One immutable application of an op, and the SSA value that it defines.

    An attribute that is a `Graph` is called a region, as in MLIR.
    """

    __slots__ = ("attrs", "inputs", "op", "serial", "source", "type")

    def __init__(
        self, op: Op, inputs: tuple[Node, ...], attrs: Mapping[str, Any], result: Type, source: str | None
    ) -> None:
        self.op, self.inputs, self.attrs, self.type, self.source = op, inputs, attrs, result, source
        self.serial = next(_serials)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        """A copy on inputs of the same types."""
        return Node(self.op, tuple(inputs), self.attrs, self.type, self.source or _source.get())

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.type, Tensor), f"{self} is not a tensor"
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def numel(self) -> Size:
        return self.tensor.numel

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Node:
        return OPS["neg"](self)

    def __invert__(self) -> Node:
        return OPS["not"](self)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


def constant(value: Scalar, dtype: DType, shape: Sequence[Size] = ()) -> Node:
    """A tensor filled with one number."""
    return OPS["constant"](value=dtype.scalar(value), dtype=dtype, shape=tuple(shape))


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    return x if x.shape == tuple(shape) else OPS["reshape"](x, shape=tuple(shape))


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """Repeats `x` along its axes of size one, and along new leading axes."""
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if x.shape == tuple(shape) else OPS["broadcast"](x, shape=tuple(shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def elementwise(name: str, *operands: Node | Scalar) -> Node:
    """Applies a map op, broadcasting as NumPy does. Numbers take the last tensor's dtype; nothing is promoted."""
    tensors = [operand for operand in operands if isinstance(operand, Node)]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    nodes = (operand if isinstance(operand, Node) else constant(operand, tensors[-1].dtype) for operand in operands)
    return OPS[name](*(broadcast(operand, shape) if operand.rank else operand for operand in nodes))


class Graph:
    """The nodes that are reachable from the outputs and effects. Their order of creation is a topological order."""

    def __init__(self, parameters: Sequence[Node], outputs: Sequence[Node], effects: Sequence[Node] = ()) -> None:
        self.parameters, self.outputs, self.effects = tuple(parameters), tuple(outputs), tuple(effects)

    @cached_property
    def nodes(self) -> list[Node]:
        reached = reachable((*self.parameters, *self.outputs, *self.effects), attrgetter("inputs"))
        return sorted(reached, key=attrgetter("serial"))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The distinct nodes that take each node, in order. Being an output is not a use."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def rewritten(self, rule: Callable[[Node, list[Node]], Node | None]) -> Graph:
        """A copy in which `rule(node, new inputs)` replaces each node, or returns None to keep it."""
        new = {node: node for node in self.parameters}
        previous = _source.set(None)
        try:
            for node in self.nodes:
                if node not in new:
                    inputs = [new[operand] for operand in node.inputs]
                    _source.set(node.source)
                    new[node] = rule(node, inputs) or node.with_inputs(inputs)
        finally:
            _source.reset(previous)
        return self.with_results(new)

    def with_results(self, new: Mapping[Node, Node]) -> Graph:
        """The graph on the same parameters whose outputs and effects are the copies in `new`."""
        return Graph(self.parameters, [new[n] for n in self.outputs], [new[n] for n in self.effects])

    def inlined(self, arguments: Sequence[Node]) -> list[Node]:
        """The outputs, computed from `arguments`."""
        new = dict(zip(self.parameters, arguments, strict=True))
        for node in self.nodes:
            if node not in new:
                new[node] = node.with_inputs([new[operand] for operand in node.inputs])
        return [new[node] for node in self.outputs]
