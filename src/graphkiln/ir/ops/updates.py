"""Partial updates of state, such as a KV cache's. `passes/state.py` makes these ops, never a frontend."""

from typing import Any

import numpy as np

from graphkiln.ir.graph import Kind, Node, Op
from graphkiln.ir.ops.views import axis_symbol
from graphkiln.ir.symbolic import Size, evaluate, product
from graphkiln.ir.types import Tensor


def _updated_reference(base: Any, rows: Any, winners: Any) -> Any:
    result = base.copy()
    result[winners >= 0] = rows[winners[winners >= 0]]
    return np.asarray(result)


def _stored_reference(updated: Any, targets: Any, shape: tuple[int, ...], position: Size) -> Any:
    axes = {axis_symbol(axis).name: grid for axis, grid in enumerate(np.indices(updated.shape, sparse=True))}
    result = np.empty(updated.size, updated.dtype)
    result[np.broadcast_to(evaluate(position, axes), updated.shape)] = updated
    return result.reshape(shape)


# `base`, with `rows[winners[i]]` as row `i` wherever that winner is not negative. Readers see through it, with no copy.
UPDATED = Op("updated", Kind.VIEW, lambda base, rows, winners: base, _updated_reference, cost=2)
# `updated` in a ref's layout, as the value to assign to the ref that it came from. The kernel stores only the rows
# `targets`. `position` is the flat place in the ref of the element at an index, in terms of `axis_symbol`s.
STORED_ROWS = Op(
    "stored_rows", Kind.VIEW, lambda updated, targets, shape, position: Tensor(updated.dtype, shape), _stored_reference
)


def stored_count(stored: Node) -> Size:
    updated, targets = stored.inputs
    return targets.numel * product(updated.shape[1:])
