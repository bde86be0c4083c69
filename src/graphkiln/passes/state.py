"""Turns inputs and outputs that stand for state into refs, and replacements of a few rows into stores in place."""

import functools
from collections.abc import Mapping

from graphkiln.ir import Graph, Node, Ref, ops
from graphkiln.ir.ops.maps import COPY, LE, SELECT
from graphkiln.ir.ops.reductions import BUCKET, SEGMENT_REDUCE
from graphkiln.ir.ops.sources import CONSTANT, IOTA, PARAMETER
from graphkiln.ir.ops.updates import STORED_ROWS, UPDATED
from graphkiln.ir.ops.views import BROADCAST, GATHER, RESHAPE, TRANSPOSE, axis_symbol, flatten, source_index, view_chain
from graphkiln.ir.symbolic import Shape, Size, Symbol, at_most, of_atom


def _along_rows(node: Node, like: Node) -> Node | None:
    """The vector with one element for each row, of which a node is the broadcast."""
    column = node.inputs[0] if node.op is BROADCAST else node
    while column.op is RESHAPE and column.shape[:1] == like.shape[:1] == (column.numel,):
        column = column.inputs[0]
    return column if column.shape == like.shape[:1] else None


def _put_rows(node: Node) -> tuple[Node, Node, Node] | None:
    """The base, rows and winners, if `indexing.put_rows` made this node."""
    if node.op is not SELECT or not node.rank or node.inputs[1].op is not GATHER:
        return None
    condition, picked, base = node.inputs
    winners, test = _along_rows(picked.inputs[1], node), _along_rows(condition, node)
    if not winners or not test or test.op is not LE or test.inputs[1] is not winners or base.shape != node.shape:
        return None
    zero, rows = test.inputs[0], picked.inputs[0]
    takes_rows = picked.attrs["axes"] == (None, *range(1, node.rank)) and rows.shape[1:] == base.shape[1:]
    is_scatter = winners.op is SEGMENT_REDUCE and [x.op for x in winners.inputs] == [IOTA, BUCKET]
    is_put = takes_rows and is_scatter and zero.op is CONSTANT and zero.attrs["value"] == 0
    return (base, rows, winners) if is_put and winners.attrs["combiner"] == "max" else None


def _rearranged_from(node: Node) -> Node | None:
    *views, source = view_chain(node)
    return source if all(view.op in (RESHAPE, TRANSPOSE) for view in views) else None


def _index_behind(node: Node, at: Shape) -> Shape:
    return functools.reduce(lambda index, view: source_index(view, index), view_chain(node)[:-1], at)


def _position(node: Node, at: Shape) -> Size:
    return flatten(_index_behind(node, at), view_chain(node)[-1].shape)


def _in_place(value: Node, state: Node) -> Node:
    """The new value of some state. If it is the old one but for a few rows, only those are stored."""
    updated = _rearranged_from(value)
    if not updated or updated.op is not UPDATED or _rearranged_from(base := updated.inputs[0]) is not state:
        return value
    axes = enumerate(value.shape)
    at = tuple(0 if size == 1 else of_atom(Symbol(f"i{axis}", limit=size)) for axis, size in axes)
    if _position(base, _index_behind(value, at)) != flatten(at, state.shape) or not at_most(1, base.shape[0]):
        return value
    position = _position(base, tuple(0 if n == 1 else of_atom(axis_symbol(axis)) for axis, n in enumerate(base.shape)))
    targets = COPY(updated.inputs[2].inputs[1].inputs[0])  # They may come from state that is stored first.
    return STORED_ROWS(updated, targets, shape=state.shape, position=position)


def with_state(graph: Graph, following: Mapping[Node, Node]) -> Graph:
    """Each parameter in `following` becomes a ref, and a run ends by assigning it the node that it maps to."""
    effects = ops.Effects()
    refs = {x: PARAMETER(**{**x.attrs, "type": Ref(x.tensor)}) for x in graph.parameters if x in following}
    loads = {parameter: effects.load(ref) for parameter, ref in refs.items()}
    new, loaded = {x: loads.get(x, x) for x in graph.parameters}, set(loads.values())
    for node in Graph(graph.parameters, [*graph.outputs, *following.values()], graph.effects).nodes:
        if node not in new:
            new[node] = copy = node.with_inputs([new[operand] for operand in node.inputs])
            if (put := _put_rows(copy)) and view_chain(put[0])[-1] in loaded:
                new[node] = UPDATED(put[0], COPY(put[1]), put[2])  # The rows may come from the state itself.
    for parameter, ref in refs.items():
        effects.assign(ref, _in_place(ops.reshape(new[following[parameter]], parameter.shape), loads[parameter]))
    parameters, outputs = [refs.get(x, x) for x in graph.parameters], [new[output] for output in graph.outputs]
    return Graph(parameters, outputs, [*(new[effect] for effect in graph.effects), *effects.tokens()])
