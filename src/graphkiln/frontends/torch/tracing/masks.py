"""Indexing by boolean masks, in terms of `nonzero` and integer indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphkiln.compat import operators

aten = torch.ops.aten
_MISMATCH = "a mask's shape differs from that of the indexed tensor"


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_integers(x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    integers: list[Any] = []
    for index in indices:
        if _is_mask(index):
            for size, indexed in zip(index.shape, x.shape[len(integers) :], strict=False):
                operators.check_index(size == indexed, lambda: _MISMATCH)
        integers += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return integers


def _index(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    return aten.index.Tensor(x, _as_integers(x, indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False, *_: Any) -> Any:
    """One number under one mask is only a `where`, which needs no size."""
    is_fill = statically_known_true(values.numel() == 1) and not accumulate and all(i is None for i in indices[:-1])
    if is_fill or not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index_put.default(x, _as_integers(x, indices), values, accumulate)


def masked_select(input: torch.Tensor, mask: torch.Tensor) -> Any:
    x, mask = torch.broadcast_tensors(input, mask)
    return aten.index.Tensor(x.reshape(-1), [mask.reshape(-1)])


# Each gives NotImplemented if the op can stay as it is.
WITHOUT_MASKS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten._index_put_impl.default: _index_put,
    aten.masked_select.default: masked_select,
}
