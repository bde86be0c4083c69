"""Traces PyTorch's `associative_scan` on a CPU as a loop, as state-space models such as Mamba use it.

PyTorch unrolls a tree of slices for one length. A loop has one body for every length, and does half the work.
"""

from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat import dynamo, pytrees
from graphkiln.compat.operators import associative_scan, scan


def _dense_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def sequential_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = pytrees.tree_flatten(xs)
    if combine_mode != "generic" or not all(x.is_cpu and x.shape[dim] > 2 for x in leaves):
        return associative_scan(combine_fn, xs, dim, reverse, combine_mode)

    def step(carries: list[torch.Tensor], row: list[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        combined = combine_fn(pytrees.tree_unflatten(carries, structure), pytrees.tree_unflatten(row, structure))
        totals = pytrees.tree_leaves(combined)
        return [_dense_copy(total) for total in totals], [_dense_copy(total) for total in totals]

    sequences = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in leaves]
    _, stacks = scan(step, [_dense_copy(x[0]) for x in sequences], [x[1:] for x in sequences])
    stacks = [torch.cat([x[:1], stack]) for x, stack in zip(sequences, stacks, strict=True)]
    return pytrees.tree_unflatten([(x.flip(0) if reverse else x).movedim(0, dim) for x in stacks], structure)


def inline_call(stock: Callable[..., Any], tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if function.get_code() is associative_scan.__code__ and tx.f_code is not sequential_scan.__code__:
        function = dynamo.traced_global(tx, sequential_scan)
    return stock(tx, function, *args, **kwargs)
