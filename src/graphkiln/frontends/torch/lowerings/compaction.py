"""Ops whose results have a size that data decides. Until then, their context knows no result's type."""

from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, lowers
from graphkiln.ir import Node, ops
from graphkiln.ir.library import compaction


@lowers("nonzero.default")
def _nonzero(context: Context, x: Node) -> Node:
    known = context.results[0]  # PyTorch remembers the count for a mask that it has seen.
    return compaction.nonzero(context.effects, x, known.shape[0] if known else None)


def _results(runs: compaction.Runs, return_inverse: bool, return_counts: bool) -> Any:
    return runs.values, runs.numbers if return_inverse else None, runs.counts if return_counts else None


@lowers("_unique2 _unique")
def _unique(context: Context, x: Node, sorted: bool, return_inverse: bool, return_counts: bool = False) -> Any:
    return _results(compaction.unique(context.effects, x), return_inverse, return_counts)


@lowers("unique_consecutive")
def _unique_consecutive(context: Context, x: Node, return_inverse: bool, return_counts: bool, dim: int | None) -> Any:
    if dim is not None:
        return NotImplemented
    runs = compaction.runs_of_equals(context.effects, ops.reshape(x, [x.numel]))
    return _results(runs._replace(numbers=ops.reshape(runs.numbers, x.shape)), return_inverse, return_counts)
