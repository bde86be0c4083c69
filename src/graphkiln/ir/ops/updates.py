"""Partial updates of state, such as a KV cache's. `passes/state.py` makes these ops, never a frontend."""

from typing import Any

import numpy as np

from graphkiln.ir.graph import Kind, Node, Op
from graphkiln.ir.symbolic import Size, product


def _updated_reference(base: Any, rows: Any, winners: Any) -> Any:
    result = base.copy()
    result[winners >= 0] = rows[winners[winners >= 0]]
    return np.asarray(result)


# `base`, with `rows[winners[i]]` as row `i` wherever that winner is not negative. Readers see through it, with no copy.
UPDATED = Op("updated", Kind.VIEW, lambda base, rows, winners: base, _updated_reference, cost=2)
# Its first operand, as the value to assign to a ref. That is the ref's own value, updated only in the rows `targets` of
# `updated`, so the kernel stores no others.
STORED_ROWS = Op("stored_rows", Kind.VIEW, lambda value, updated, targets: value, lambda value, *_: value)


def stored_count(stored: Node) -> Size:
    _, updated, targets = stored.inputs
    return targets.numel * product(updated.shape[1:])
