"""How to compute one box of a node's result: what it reads of each operand, and the smaller node that does so."""

from collections.abc import Callable
from typing import NamedTuple

from graphkiln.ir import Kind, Node, ops
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.sources import RANDOM
from graphkiln.ir.ops.views import (
    BROADCAST,
    CONCAT,
    PLACE,
    REMAP,
    RESHAPE,
    TRANSPOSE,
    axis_symbol,
    is_axis_symbol,
    source_index,
)
from graphkiln.ir.symbolic import Shape, Size, maximum, minimum, of_atom, product, symbols_of


class Span(NamedTuple):
    start: Size
    size: Size

    @property
    def end(self) -> Size:
        return self.start + self.size

    @property
    def is_static(self) -> bool:
        return isinstance(self.start, int) and isinstance(self.size, int)


Box = tuple[Span, ...]  # a span for each axis
Block = Callable[[Node, Box], Node]  # gives that box of a node


def whole(node: Node) -> Box:
    return tuple(Span(0, size) for size in node.shape)


def shape_of(box: Box) -> Shape:
    return tuple(span.size for span in box)


def sliced(x: Node, held: Box, box: Box) -> Node:
    """`x` holds one box of a tensor, and the other lies inside it."""
    if box == held:
        return x
    offsets = [inner.start - outer.start for inner, outer in zip(box, held, strict=True)]
    return ops.remap(x, shape_of(box), lambda *at: [offset + i for offset, i in zip(offsets, at, strict=True)])


def _kept_axes(reshape: Node) -> dict[int, int]:
    """The result's axis for each of the operand's that is neither split nor merged."""
    old, new = (
        {(product(shape[:axis]), size): axis for axis, size in enumerate(shape) if size != 1}
        for shape in (reshape.inputs[0].shape, reshape.shape)
    )
    return {axis: new[key] for key, axis in old.items() if key in new}


def _offsets(node: Node) -> list[Shape]:
    """Where each operand of a concatenation or a placement starts."""
    if node.op is PLACE:
        return [(0,) * node.rank, node.attrs["starts"]]
    along, sizes = node.attrs["axis"], [part.shape[node.attrs["axis"]] for part in node.inputs]
    return [tuple(sum(sizes[:n]) * (axis == along) for axis in range(node.rank)) for n in range(len(sizes))]


def widened(node: Node, box: Box) -> Box:
    """The smallest box around this one that the node can compute alone."""
    if node.op is RESHAPE:
        free = list(_kept_axes(node).values())
    elif node.op in (CONCAT, PLACE) and set(node.attrs.get("steps", (1,))) == {1}:
        parts = [tuple(map(Span, starts, x.shape)) for starts, x in zip(_offsets(node), node.inputs, strict=True)]
        free = [
            axis
            for axis, (span, *spans) in enumerate(zip(box, *parts, strict=True))
            if set(spans) == {Span(0, node.shape[axis])} or all(each.is_static for each in (span, *spans))
        ]
    else:
        is_map = node.op.kind is Kind.MAP and node.op not in (RANDOM, COPY) and node.inputs
        is_product = node.op is CONTRACT and len(node.inputs) == 2
        return box if is_map or is_product or node.op is REDUCE or node.op.source_index else whole(node)
    return tuple(span if axis in free else Span(0, node.shape[axis]) for axis, span in enumerate(box))


def _remap_reads(node: Node, box: Box) -> Box:
    spans, moving = [], set()
    for index, size in zip(node.attrs["index"], node.inputs[0].shape, strict=True):
        axes = [axis for axis in range(node.rank) if axis_symbol(axis) in symbols_of(index)]
        start = index - of_atom(axis_symbol(axes[0])) if axes else index
        if any(map(is_axis_symbol, symbols_of(start))):
            spans.append(Span(0, size))
        else:
            spans.append(Span(start + box[axes[0]].start, box[axes[0]].size) if axes else Span(start, 1))
            moving.update(axes)
    # The map of an empty result may point anywhere, so what it reads must then be empty too.
    is_safe = all(axis in moving or isinstance(span.size, int) for axis, span in enumerate(box))
    return tuple(spans) if is_safe else whole(node.inputs[0])


def _overlap(box: Box, starts: Shape, part: Node, full: Box) -> Box | None:
    spans = []
    for span, filled, everything in zip(box, map(Span, starts, part.shape), full, strict=True):
        if filled == everything:
            spans.append(span)
        elif span.is_static and filled.is_static:
            first, end = maximum(span.start, filled.start), minimum(span.end, filled.end)
            spans.append(Span(first - filled.start, maximum(end - first, 0)))
        else:
            spans.append(Span(0, filled.size))
    return None if any(span.size == 0 for span in spans) else tuple(spans)


def reads(node: Node, box: Box) -> list[Box | None]:
    """The box of each operand that a widened box depends on, if any."""
    source = node.inputs[0]
    if node.op in (CONCAT, PLACE):
        parts = zip(_offsets(node), node.inputs, strict=True)
        return [_overlap(box, starts, part, whole(node)) for starts, part in parts]
    if node.op is CONTRACT:
        spans = dict(zip(node.attrs["result"], box, strict=True))
        terms = zip((node.attrs["left"], node.attrs["right"]), node.inputs, strict=True)
        return [tuple(map(spans.get, term, whole(operand))) for term, operand in terms]
    if node.op is REMAP:
        return [_remap_reads(node, box)]
    if node.op is REDUCE:
        kept = [axis for axis in range(source.rank) if axis not in node.attrs["axes"]]
        axes = {old: new for new, old in enumerate(kept)}
    elif node.op is TRANSPOSE:
        axes = {old: new for new, old in enumerate(node.attrs["order"])}
    elif node.op is BROADCAST:
        axes = {axis: axis for axis, size in enumerate(source.shape) if size != 1}
    elif node.op is RESHAPE:
        axes = _kept_axes(node)
    else:
        return [box if operand.rank else () for operand in node.inputs]
    return [tuple(box[axes[axis]] if axis in axes else span for axis, span in enumerate(whole(source)))]


def computed(node: Node, box: Box, block: Block) -> Node:
    """A widened box of the node, from the blocks of its operands."""
    parts, shape = reads(node, box), shape_of(box)
    operands = [block(x, part) for x, part in zip(node.inputs, parts, strict=True) if part is not None]
    if node.op is CONCAT:
        return ops.concat(operands, node.attrs["axis"])
    if node.op is PLACE:
        if parts[1] is None:
            return operands[0]
        places = zip(node.attrs["starts"], parts[1], box, strict=True)
        return ops.place(operands[0], operands[1], [start + part.start - span.start for start, part, span in places])
    if node.op is REMAP:

        def index_map(*at: Size) -> list[Size]:
            index = source_index(node, tuple(span.start + i for span, i in zip(box, at, strict=True)))
            return [i - span.start for i, span in zip(index, parts[0] or (), strict=True)]

        view = ops.remap(operands[0], shape, index_map)
        is_same = shape == operands[0].shape and view.attrs == ops.remap(operands[0], shape, lambda *at: at).attrs
        return operands[0] if is_same else view
    if node.op in (RESHAPE, BROADCAST):
        return (ops.reshape if node.op is RESHAPE else ops.broadcast)(operands[0], shape)
    return node.op(*operands, **node.attrs)
