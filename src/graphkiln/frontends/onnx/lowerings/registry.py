"""The table of lowerings, and what they share.

A lowering takes a `Context`, the op's inputs with None for any that is left out, and its attributes by name, so an
attribute that it does not know is an error. It returns a value, or a list with one for each output. It may return
`NotImplemented` to leave the op to the function that ONNX defines it by.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from graphkiln.frontends.onnx.context import Context, Given
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.interpreter import Array

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Choice = TypeVar("Choice")


class Lowering(NamedTuple):
    """An entry of the table: how one ONNX op becomes IR."""

    function: Callable[..., Any]
    since: int  # the oldest version of the op that it reads


LOWERINGS: dict[str, Lowering] = {}
EXTENSIONS: dict[tuple[str, str], Callable[..., Any]] = {}  # ONNX Runtime's own ops, by domain and name


def lowers(names: str, since: int = 1, widens: bool = False) -> Callable[[Decorated], Decorated]:
    """With `widens`, half-precision inputs arrive as float32, and results are rounded to the first input's dtype."""

    def register(function: Decorated) -> Decorated:
        lowering = Lowering(functools.partial(_widened, function) if widens else function, since)
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return function

    return register


def extends(names: str, domain: str = "com.microsoft", widens: bool = False) -> Callable[[Decorated], Decorated]:
    """As `lowers`, for ops that ONNX has no schema for."""

    def register(function: Decorated) -> Decorated:
        lowering = functools.partial(_widened, function) if widens else function
        EXTENSIONS.update({(domain, name): lowering for name in names.split()})
        return function

    return register


def standard(name: str, context: Context, *inputs: Any, **attributes: Any) -> Any:
    """Applies the lowering of one of ONNX's ops."""
    return LOWERINGS[name].function(context, *inputs, **attributes)


def _widened(function: Callable[..., Any], context: Context, *inputs: Node | None, **attributes: Any) -> Any:
    results = function(context, *(operand and wide(operand) for operand in inputs), **attributes)
    if results is NotImplemented or not inputs[0] or not (dtype := inputs[0].dtype).is_half:
        return results
    listed = results if isinstance(results, list) else [results]
    return [context.rounded(result, dtype) if result and result.dtype.is_float else result for result in listed]


def wide(x: Node) -> Node:
    return ops.cast(x, x.dtype.widened)


def constant_node(array: Array) -> Node:
    dtype = DType(array.dtype.name)
    if array.size == 1 and (value := array.astype(dtype.widened.numpy).item()) == value:
        return ops.constant(value, dtype, array.shape)
    return ops.literal(array)


def scalar(x: Node) -> Node:
    require(x.numel == 1, f"a tensor of shape {list(x.shape)} stands where one number is expected")
    return ops.reshape(x, ())


def clamp(x: Node, low: Node | float, high: Node | float) -> Node:
    return ops.elementwise("min", ops.elementwise("max", x, low), high)


def padded(inputs: Sequence[Any], count: int) -> tuple[Any, ...]:
    """The first inputs, with None for those that the node leaves off its end."""
    return (*inputs, *[None] * count)[:count]


def plus(context: Context, x: Node, *terms: Node | None) -> Node:
    """Adds the terms that are given, such as a bias. Each broadcasts to `x`."""
    return sum((context.broadcast_to(term, x.shape) for term in terms if term), x)


def flat(x: Node) -> Node:
    return ops.reshape(x, [x.numel])


def axis_in(rank: int, axis: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_in(context: Context, rank: int, axes: Given | None) -> list[int]:
    """None means all of them."""
    listed = range(rank) if axes is None else [axis_in(rank, axis) for axis in context.numbers(axes, "its axes")]
    require(len(set(listed)) == len(listed), "an axis is listed twice")
    return list(listed)


def moved(x: Node, axis: int, to: int) -> Node:
    order = [other for other in range(x.rank) if other != axis]
    order.insert(to, axis)
    return ops.transpose(x, order)


def chosen(name: str, choices: dict[str, Choice]) -> Choice:
    require(name in choices, f"{name!r:.40} is none of {', '.join(choices)}")
    return choices[name]
