"""Slice pushdown: computes only the parts of a tensor that are read, such as the low frequencies of a spectrum."""

import functools
from collections import defaultdict
from collections.abc import Collection

from graphkiln.ir import Graph, Kind, Node, ops
from graphkiln.ir.graph import located
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.views import BROADCAST, REMAP, RESHAPE, TRANSPOSE
from graphkiln.ir.symbolic import Size, hint_of, maximum, minimum, product
from graphkiln.passes.boxes import Box, Span, computed, reads, shape_of, sliced, whole, widened
from graphkiln.passes.simplify import simplify

_REARRANGING = BROADCAST, RESHAPE, TRANSPOSE  # Each reader gets a view of its own box.
_MOST_BOXES = 8  # of one node, which keeps the pass linear
_LARGEST_SHARE = 0.75  # Saving less does not pay for sizes that fit no tile.
_LARGEST_SPLIT_SHARE = 0.5  # of their hull, for boxes that each take a kernel


def narrow_mask(mask: Node, axis: int, start: Size, count: Size) -> Node:
    """As `ops.narrow`. A slice of matrices that are computed element by element is made from slices of the operands."""

    @functools.cache
    def block(node: Node, box: Box) -> Node:
        is_matrix_map = node.op.kind is Kind.MAP and 1 not in node.shape[-2:] and node.rank
        if (is_matrix_map or node.op in (BROADCAST, RESHAPE)) and widened(node, box) == box != whole(node):
            return computed(node, box, block)
        return sliced(node, whole(node), box)

    if mask.op is not REMAP or mask.rank != mask.inputs[0].rank:
        return ops.narrow(mask, axis, start, count)
    return computed(mask, tuple(Span(start, count) if n == axis else span for n, span in enumerate(whole(mask))), block)


def _volume(box: Box) -> int:
    return hint_of(product(shape_of(box)))


def _hull(node: Node, boxes: Collection[Box]) -> Box:
    """Spans that are symbolic are never compared, since a size may be known only after another's box is computed."""

    def around(everything: Span, *spans: Span) -> Span:
        if len(set(spans)) == 1 or not all(span.is_static for span in spans):
            return spans[0] if len(set(spans)) == 1 else everything
        start = functools.reduce(minimum, (span.start for span in spans))
        return Span(start, functools.reduce(maximum, (span.end for span in spans)) - start)

    return tuple(map(around, whole(node), *boxes))


def _holds(node: Node, outer: Box, inner: Box) -> bool:
    return _hull(node, (outer, inner)) == outer


def _cover(graph: Graph, node: Node, wanted: Collection[Box]) -> list[Box]:
    """The boxes to compute, of which one holds each that is wanted."""
    boxes = list(dict.fromkeys(widened(node, box) for box in wanted))
    if node.op.source_index and len(boxes) <= _MOST_BOXES:
        return boxes
    hull = _hull(node, boxes)
    if len(boxes) <= _MOST_BOXES:
        boxes = [box for box in boxes if not any(box != other and _holds(node, other, box) for other in boxes)]
    share = 1 if node.op.kind is Kind.VIEW else _LARGEST_SPLIT_SHARE
    if len(boxes) > _MOST_BOXES or sum(map(_volume, boxes)) > share * _volume(hull):
        boxes = [hull]
    # A product whose crop is its own can fuse with what follows.
    is_cropped_product = node.op is CONTRACT and all(user.op is not RESHAPE for user in graph.users[node])
    is_small = max(map(_volume, boxes)) <= _LARGEST_SHARE * _volume(whole(node))
    return boxes if is_small or is_cropped_product or node.op.source_index else [whole(node)]


def _partial_nodes(graph: Graph) -> dict[Node, list[Box]]:
    """The boxes of each node that is not needed whole. It has none if nothing reads it."""
    needed = {*graph.parameters, *graph.outputs, *graph.effects}
    wanted: dict[Node, list[Box]] = defaultdict(list)
    partial = {}
    for node in reversed(graph.nodes):
        if node not in needed:
            boxes = _cover(graph, node, wanted[node]) if wanted[node] else []
            if not boxes or whole(node) not in boxes:
                partial[node] = boxes
        if node not in partial and node.op is not REMAP:
            needed.update(node.inputs)
            continue
        for box in partial[node] if node in partial else [whole(node)]:
            for operand, part in zip(node.inputs, reads(node, box), strict=True):
                if part is not None:
                    wanted[operand].append(part)
    return partial


def push_down_slices(graph: Graph) -> Graph:
    partial = _partial_nodes(graph)
    if all(node.op.source_index for node in partial):
        return graph
    new = {node: node for node in graph.parameters}
    parts: dict[Node, dict[Box, Node]] = {}

    @functools.cache
    def block(node: Node, box: Box) -> Node:
        if node in parts:
            held = box if box in parts[node] else next(held for held in parts[node] if _holds(node, held, box))
            return sliced(parts[node][held], held, box)
        if node in new and (box == whole(node) or node.op not in _REARRANGING):
            return sliced(new[node], whole(node), box)
        return sliced(computed(node, held := widened(node, box), block), held, box)

    for node in graph.nodes:
        with located(node.source):
            if node in partial and node.op not in _REARRANGING:
                parts[node] = {box: computed(node, box, block) for box in partial[node]}
            elif node not in new and all(operand in new for operand in node.inputs):
                new[node] = node.with_inputs([new[operand] for operand in node.inputs])
            elif node not in new and node not in partial:
                new[node] = computed(node, whole(node), block)
    return simplify(graph.with_results(new))
