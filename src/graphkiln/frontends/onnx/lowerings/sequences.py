"""Sequences and optionals inside a graph. They exist only while it is imported, so their lengths must be known."""

from collections.abc import Sequence

from graphkiln.frontends.onnx.context import Context, Value
from graphkiln.frontends.onnx.lowerings.movement import concatenate, pieces
from graphkiln.frontends.onnx.lowerings.registry import axis_in, lowers
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.ops.views import with_axis
from graphkiln.ir.symbolic import Size

Tensors = tuple[Node, ...]
_LONGEST = 4096


def stacked(context: Context, parts: Sequence[Node], axis: int) -> Node:
    axis = axis_in(parts[0].rank + 1, axis)
    return concatenate(context, *(ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts), axis=axis)


def _position(context: Context, sequence: Tensors, position: Node | None, last: int) -> int:
    index: int = context.numbers(position, "its position")[0] if position else last
    require(max(-len(sequence), -last - 1) <= index <= last, f"position {index} is out of range")
    return index + len(sequence) * (index < 0)


@lowers("SequenceConstruct SequenceEmpty")
def _construct(context: Context, *parts: Node, dtype: int = 0) -> Tensors:
    return parts


@lowers("SequenceLength")
def _length(context: Context, sequence: Tensors) -> Node:
    return ops.size_value(len(sequence))


@lowers("SequenceAt")
def _at(context: Context, sequence: Tensors, position: Node) -> Node:
    return sequence[_position(context, sequence, position, len(sequence) - 1)]


@lowers("SequenceInsert")
def _insert(context: Context, sequence: Tensors, x: Node, position: Node | None = None) -> Tensors:
    index = _position(context, sequence, position, len(sequence))
    return *sequence[:index], x, *sequence[index:]


@lowers("SequenceErase")
def _erase(context: Context, sequence: Tensors, position: Node | None = None) -> Tensors:
    index = _position(context, sequence, position, len(sequence) - 1)
    return *sequence[:index], *sequence[index + 1 :]


@lowers("ConcatFromSequence")
def _concatenate(context: Context, sequence: Tensors, axis: int, new_axis: int = 0) -> Node:
    return stacked(context, sequence, axis) if new_axis else concatenate(context, *sequence, axis=axis)


@lowers("SplitToSequence")
def _split(context: Context, x: Node, split: Node | None = None, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis = axis_in(x.rank, axis)
    if split and split.rank:
        return tuple(pieces(context, x, axis, context.sizes(split, "its lengths")))
    (size,), (length,) = (context.numbers(given, "its length") for given in (ops.size_value(x.shape[axis]), split or 1))
    require(length > 0 and size <= _LONGEST * length, f"it must give at most {_LONGEST} pieces")
    lengths: list[Size] = [min(length, size - start) for start in range(0, size, length)]
    parts = pieces(context, x, axis, lengths)
    return tuple(part if split or keepdims else ops.reshape(part, with_axis(x.shape, axis)) for part in parts)


@lowers("OptionalHasElement")
def _has_element(context: Context, optional: Value = None) -> Node:
    return ops.constant(optional is not None, DType.BOOL)


@lowers("OptionalGetElement")
def _get_element(context: Context, optional: Value) -> Value:
    require(optional is not None, "the optional is empty")
    return optional
