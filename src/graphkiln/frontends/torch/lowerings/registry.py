"""The table of lowerings, and what they share.

A lowering takes a `Context`, then the op's arguments: tensors as nodes, symbolic ints as sizes, and numbers known
only at run time as `Live`. Positional defaults are filled in, and keywords such as `dtype` and `device` left out.
It returns a node for each result, which the importer casts and broadcasts to that result's type, or None for zeros.
It may return `NotImplemented`, before any other action, to leave the op to PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from graphkiln.compat.operators import OpOverload, has_kernel, has_kernel_for_key, schema_of
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES
from graphkiln.frontends.torch.aten.schemas import Overload, overload_named, written_names
from graphkiln.ir import Builder, DType, Node, Tensor, ops
from graphkiln.ir.dtypes import Scalar
from graphkiln.ir.library.arithmetic import size_as
from graphkiln.ir.library.sampling import STREAMS_PER_DRAW
from graphkiln.ir.symbolic import Expr, Shape

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[Overload, Callable[..., Any]] = {}
FOREIGN_LOWERINGS: dict[str, Callable[..., Any]] = {}  # by name, since their packages may not be imported yet
FIRST_GRAPH_STREAM = 1 << 20  # Streams from here on are given out by `prepare`.


@dataclass(frozen=True)
class Live:
    """A Python number whose value is known only at run time."""

    node: Node


@dataclass(frozen=True)
class Body:
    """The body of a branch or loop, as a function that builds its IR."""

    run: Callable[..., list[Node]]
    gaps: list[bool]  # which of its results are None, and so left out by `run`
    draws: bool  # random numbers


Number = Scalar | Expr | Live
Operand = Node | Number


def overloads_named(names: str) -> list[Overload]:
    """Names lie in `aten` unless they say otherwise. One with no overload means all that have no `out=`."""
    found = []
    for name in names.split():
        target = overload_named(name if name.startswith(("prims.", "graphkiln.")) else f"aten.{name}")
        if isinstance(target, OpOverload):
            found.append(target)
            continue
        for overload in (getattr(target, variant) for variant in target.overloads()):
            is_out = any(argument.is_out for argument in schema_of(overload).arguments) and written_names(overload)
            if not is_out and has_kernel(overload.name()) and not is_composite(overload):
                found.append(overload)
    return found


def is_composite(op: Overload) -> bool:
    """Whether PyTorch itself runs the op on the CPU by calling other ops."""
    return has_kernel_for_key(op.name(), "CompositeImplicitAutograd") and not has_kernel_for_key(op.name(), "CPU")


def register_in(table: dict[Overload, Any], overloads: Sequence[Overload]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        table.update(dict.fromkeys(overloads, function))
        return function

    return register


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    return register_in(LOWERINGS, overloads_named(names))


def lowers_foreign(name: str) -> Callable[[Lowering], Lowering]:
    return register_in(FOREIGN_LOWERINGS, [name])


def is_lowered(op: Overload) -> bool:
    if op not in LOWERINGS and op.namespace != "aten" and str(op) in FOREIGN_LOWERINGS:
        LOWERINGS[op] = FOREIGN_LOWERINGS[str(op)]
    return op in LOWERINGS


def fit(x: Node, shape: Shape) -> Node:
    """Broadcasts. Sizes that PyTorch has found equal under a guard may differ in form, so they are renamed."""
    if x.shape == shape:
        return x
    tail = shape[len(shape) - x.rank :]
    renamed = [1 if old == 1 else new for old, new in zip(x.shape, tail, strict=True)]
    return ops.broadcast(ops.reshape(x, renamed), shape)


def as_node(value: Operand, dtype: DType) -> Node:
    if isinstance(value, Node | Live):
        return ops.cast(value.node if isinstance(value, Live) else value, dtype)
    return size_as(value, dtype) if isinstance(value, Expr) else ops.constant(value, dtype)


def node_of(value: Operand) -> Node:
    """A Python number keeps its own type."""
    if isinstance(value, Node | Live):
        return value.node if isinstance(value, Live) else value
    return as_node(
        value, DType.BOOL if isinstance(value, bool) else DType.F64 if isinstance(value, float) else DType.I64
    )


def wide(x: Node) -> Node:
    return ops.cast(x, x.dtype.widened)


def is_static(*values: Any) -> bool:
    return not any(isinstance(value, Expr | Live) for value in values)


def overflows(value: Any, dtype: DType) -> bool:
    """Whether eager may refuse to convert a constant. Such an op is left to PyTorch, which decides."""
    if not isinstance(value, int | float) or dtype is DType.BOOL:
        return False
    if dtype.is_float:
        return math.isfinite(value) and abs(value) > torch.finfo(TORCH_DTYPES[dtype]).max
    return not dtype.lowest <= value <= dtype.highest


def axes_of(x: Node, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """No dims means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(dim % x.rank for dim in listed)) if x.rank else ()


def at_least_1d(x: Node) -> Node:
    return x if x.rank else ops.reshape(x, [1])


class Context:
    """The graph being built, and the op being lowered."""

    def __init__(self) -> None:
        self.effects = Builder()
        self.seed = ops.parameter("seed", Tensor(DType.I64, ()))
        self._streams = iter(range(0, FIRST_GRAPH_STREAM, STREAMS_PER_DRAW))
        self.begin([])

    def begin(self, results: Sequence[Tensor | None]) -> None:
        self.results = results
        self.writes: dict[int, Node] = {}  # new values for arguments, by position

    @property
    def result(self) -> Tensor:
        assert self.results[0]
        return self.results[0]

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def new_stream(self) -> int:
        return next(self._streams)

    def operand(self, value: Operand, dtype: DType | None = None) -> Node:
        """An elementwise operand: converted to the result's dtype, or to `dtype`, and then widened."""
        node = wide(as_node(value, dtype or self.dtype))
        return fit(node, self.shape) if node.rank else node

    def stored(self, value: Operand, dtype: DType) -> Node:
        """A number that eager refuses if `dtype` cannot hold it. For a constant, see `overflows`."""
        source = node_of(value)
        is_narrowed = source.dtype not in (dtype, DType.BOOL) and dtype is not DType.BOOL
        if isinstance(value, Expr | Live) and is_narrowed:
            if not dtype.is_float:
                lowest = -dtype.highest if dtype is DType.U8 and not source.dtype.is_float else dtype.lowest
                holds = (source >= lowest) & (source <= min(dtype.highest, source.dtype.highest))
            elif source.dtype.is_float or dtype is DType.F16:
                magnitude = ops.elementwise("abs", ops.cast(source, DType.F64))
                holds = ~((magnitude > torch.finfo(TORCH_DTYPES[dtype]).max) & (magnitude < math.inf))
            else:
                return as_node(value, dtype)
            self.effects.check(holds, RuntimeError, f"value cannot be converted to type {dtype.value} without overflow")
        return as_node(value, dtype)

    def coefficient(self, value: Number) -> Node:
        """A number in the widened dtype, never rounded to half precision."""
        return as_node(value, self.dtype.widened)
