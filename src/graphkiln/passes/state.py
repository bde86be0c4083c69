"""Turns inputs and outputs that stand for state into refs, and replacements of a few rows into stores in place."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from graphkiln.ir import Graph, Node, Ref, ops
from graphkiln.ir.library.indexing import put_rows
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import CONTROL
from graphkiln.ir.ops.effects import ASSIGN, CHECK, LOAD
from graphkiln.ir.ops.maps import COPY, LE, SELECT
from graphkiln.ir.ops.reductions import BUCKET, SEGMENT_REDUCE
from graphkiln.ir.ops.sources import CONSTANT, IOTA, PARAMETER
from graphkiln.ir.ops.updates import STORED_ROWS, UPDATED
from graphkiln.ir.ops.views import (
    BROADCAST,
    GATHER,
    PLACE,
    RESHAPE,
    TRANSPOSE,
    axis_symbol,
    flatten,
    source_index,
    view_chain,
    without_reshapes,
)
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


def _slice_as_rows(value: Node, state: Node) -> Node:
    """Assigning to a slice of one axis is a replacement of rows too."""
    node = without_reshapes(value)
    if node.op is not PLACE or without_reshapes(node.inputs[0]) is not state:
        return value
    (base, part), starts, steps = node.inputs, node.attrs["starts"], node.attrs["steps"]
    axes = [n for n, size in enumerate(base.shape) if (starts[n], steps[n], part.shape[n]) != (0, 1, size)]
    if len(axes) != 1:
        return value
    order = [axis := axes[0], *(n for n in range(base.rank) if n != axis)]
    targets = ops.iota((part.shape[axis],)) * steps[axis] + ops.size_value(starts[axis])
    rows = put_rows(ops.transpose(base, order), targets, ops.transpose(part, order))
    return ops.transpose(rows, ops.inverse_order(order))


def _rearranged_from(node: Node) -> Node | None:
    *views, source = view_chain(node)
    return source if all(view.op in (RESHAPE, TRANSPOSE) for view in views) else None


def _index_behind(node: Node, at: Shape) -> Shape:
    return functools.reduce(lambda index, view: source_index(view, index), view_chain(node)[:-1], at)


def _position(node: Node, at: Shape) -> Size:
    return flatten(_index_behind(node, at), view_chain(node)[-1].shape)


class _PartialWrite(NamedTuple):
    """A new value of some state that is the old one but for a few rows."""

    state: Node
    position: Size  # as `STORED_ROWS` takes it


def _partial_write(value: Node, state: Node) -> dict[Node, _PartialWrite]:
    """By the node that replaces the rows. It is empty if the value is of another kind."""
    updated = _rearranged_from(value)
    if not updated or not (put := _put_rows(updated)) or _rearranged_from(base := put[0]) is not state:
        return {}
    axes = enumerate(value.shape)
    at = tuple(0 if size == 1 else of_atom(Symbol(f"i{axis}", limit=size)) for axis, size in axes)
    if _position(base, _index_behind(value, at)) != flatten(at, state.shape) or not at_most(1, base.shape[0]):
        return {}
    position = _position(base, tuple(0 if n == 1 else of_atom(axis_symbol(axis)) for axis, n in enumerate(base.shape)))
    return {updated: _PartialWrite(state, position)}


def _stored_at_once(graph: Graph, writes: Collection[Node], is_atomic: bool) -> tuple[set[Node], list[Node]]:
    """The writes that need not wait for the end of the run, and the effects that they do wait for."""
    if any(node.op in CONTROL or node.op in HOSTED for node in graph.nodes):
        return set(), []
    early = {x for x in writes if all(len(graph.users[old]) == 1 for old in view_chain(x.inputs[2]))}
    early = {x for x in early if set(view_chain(x.inputs[2])).isdisjoint(graph.outputs)}
    later = set(early)
    for node in graph.nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node)
    checks = [node for node in graph.nodes if node.op is CHECK]
    if is_atomic and not later.isdisjoint(checks):
        return set(), []
    return early, [check for check in checks if check not in later]


def with_state(graph: Graph, following: Mapping[Node, Node], is_atomic: bool = True) -> Graph:
    """Each parameter in `following` becomes a ref, and a run assigns it the node that it maps to.

    Where it can, it stores a few new rows before they are read, so that their readers find a plain tensor. Unless it
    `is_atomic`, a run may then still fail, and leave those rows written.
    """
    effects = ops.Effects()
    refs = {x: PARAMETER(**{**x.attrs, "type": Ref(x.tensor)}) for x in graph.parameters if x in following}
    values = {x: ops.reshape(_slice_as_rows(following[x], x), x.shape) for x in refs}
    writes = {node: write for x in refs for node, write in _partial_write(values[x], x).items()}
    whole = Graph(graph.parameters, [*graph.outputs, *values.values()], graph.effects)
    early, checks = _stored_at_once(whole, writes, is_atomic)
    new = {x: effects.load(refs[x]) if x in refs else x for x in graph.parameters}
    stored: dict[Node, Node] = {}
    for node in (*Graph([], [], checks).nodes, *whole.nodes):
        if node in new:
            continue
        new[node] = node.with_inputs([new[operand] for operand in node.inputs])
        if node in writes and (put := _put_rows(new[node])):
            (state, position), (base, rows, winners) = writes[node], put
            rows, targets = COPY(rows), COPY(winners.inputs[1].inputs[0])  # They may come from state that is stored.
            new[node] = UPDATED(base, rows, winners)
            stored[state] = STORED_ROWS(new[state], rows, winners, targets, position=position)
            if node in early:
                assign = ASSIGN(refs[state], stored[state], ops.update_state(*map(new.__getitem__, checks)))
                views = reversed(view_chain(base)[:-1])
                new[node] = functools.reduce(lambda x, view: view.with_inputs([x]), views, LOAD(refs[state], assign))
                effects.include([assign])
    for state in (x for x in refs if x not in {writes[node].state for node in early}):
        effects.assign(refs[state], stored.get(state, new[values[state]]))
    parameters, outputs = [refs.get(x, x) for x in graph.parameters], [new[output] for output in graph.outputs]
    return Graph(parameters, outputs, [*(new[effect] for effect in graph.effects), *effects.tokens()])
