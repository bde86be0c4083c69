"""Partial updates of state, such as a KV cache's. `passes/state.py` makes these ops, never a frontend."""

from typing import Any

import numpy as np

from graphkiln.ir.graph import Graph, Kind, Node, Op
from graphkiln.ir.ops.effects import ASSIGN, LOAD
from graphkiln.ir.ops.views import axis_symbol
from graphkiln.ir.symbolic import Size, evaluate


def _updated_reference(base: Any, rows: Any, winners: Any) -> Any:
    result = base.copy()
    result[winners >= 0] = rows[winners[winners >= 0]]
    return np.asarray(result)


def _stored_reference(old: Any, rows: Any, winners: Any, targets: Any, position: Size) -> Any:
    grids = np.indices(shape := (len(winners), *rows.shape[1:]), sparse=True)
    places = np.broadcast_to(evaluate(position, {axis_symbol(n).name: grid for n, grid in enumerate(grids)}), shape)
    result = old.flatten()
    result[places] = _updated_reference(result[places], rows, winners)
    return result.reshape(old.shape)


# `base`, with `rows[winners[i]]` as row `i` wherever that winner is not negative. Readers see through it, with no copy.
UPDATED = Op("updated", Kind.VIEW, lambda base, rows, winners: base, _updated_reference, cost=2)
# The same update of a view of `old`, as the value to assign to its ref. The kernel stores only the rows
# `targets`. `position` is the flat place in the ref of the view's element at an index, in terms of `axis_symbol`s.
STORED_ROWS = Op("stored_rows", Kind.VIEW, lambda old, rows, winners, targets, position: old, _stored_reference)


def store_behind(node: Node) -> Node | None:
    """If the node loads a ref whose new rows have just been stored, the assign that did so. It waits for no commit."""
    token = node.inputs[1] if node.op is LOAD else node
    return token if token is not node and token.op is ASSIGN and token.inputs[1].op is STORED_ROWS else None


def early_stores(graph: Graph) -> set[Node]:
    return set(filter(None, map(store_behind, graph.nodes)))


def stored_count(stored: Node) -> Size:
    return stored.inputs[1].numel
