"""Ops whose output shapes depend on data, such as `nonzero`. Their `Context` does not know the result types."""

from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, lowers
from graphkiln.ir import DType, Node, ops
from graphkiln.ir.library import compaction, indexing
from graphkiln.ir.symbolic import hint_of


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


@lowers("repeat_interleave.Tensor")
def _repeated_positions(context: Context, repeats: Node, output_size: Any = None) -> Any:
    if repeats.rank != 1 or repeats.dtype not in (DType.I32, DType.I64):
        return NotImplemented  # Eager raises.
    repeats, known = ops.cast(repeats, DType.I64), context.results[0]
    context.effects.check(repeats >= 0, RuntimeError, "repeats can not be negative")
    total = ops.reduce("add", repeats, [0])
    count = known.shape[0] if known else context.effects.read_size(total, 0, hint_of(repeats.numel), RuntimeError)
    context.effects.check(total.equals(ops.size_value(count)), RuntimeError, "output_size is not the sum of repeats")
    return indexing.marks_passed(ops.scan("add", repeats, 0), count)
