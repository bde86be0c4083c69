"""Sharded tensors, of which each rank holds a part: split tables, and optimizer state as in ZeRO."""

import math
import weakref
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn import functional

from graphkiln.runtime.collectives import rounds
from graphkiln.runtime.collectives.transfers import Transfer, group_named

_FEWEST_SHARDED = 1024  # elements; a smaller weight's state is not worth a collective
_FEWEST_ROWS_EACH = 16
# Each has a `weight` and its `division`. A mark on the parameter itself would not survive a deep copy.
split_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


class Division(NamedTuple):
    """Rank `r` holds the elements from `edges[r]` to `edges[r + 1]` in row-major order, then zeros to fill `part`."""

    group: str
    rank: int
    edges: tuple[int, ...]
    whole: tuple[int, ...]
    part: tuple[int, ...]

    @property
    def ranks(self) -> int:
        return len(self.edges) - 1

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        own = whole.detach().flatten()[self.edges[self.rank] : self.edges[self.rank + 1]]
        return torch.cat([own, own.new_zeros(math.prod(self.part) - len(own))]).view(self.part)

    def gathered(self, part: torch.Tensor) -> torch.Tensor:
        """All ranks must call it."""
        lengths = [stop - start for start, stop in pairwise(self.edges)]
        own = functional.pad(part.detach().flatten(), (0, max(lengths) - part.numel()))
        parts = own.new_empty(self.ranks, len(own))
        rounds.start(Transfer("all_gather", self.group, own, parts.view(-1)))()
        return torch.cat([gathered[:length] for gathered, length in zip(parts, lengths, strict=True)]).view(self.whole)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks."""
        values = values.flatten().clone()
        rounds.start(Transfer("all_reduce", self.group, values, values, "sum"))()
        return values


def by_rows(group: str, rows: int, width: int) -> Division:
    """Row `i` lies on rank `i * ranks // rows`."""
    rank, ranks = group_named(group).rank(), group_named(group).size()
    starts = [-(-other * rows // ranks) for other in range(ranks + 1)]
    part = starts[rank + 1] - starts[rank], width
    return Division(group, rank, tuple(start * width for start in starts), (rows, width), part)


def in_shards(group: str, weight: torch.Tensor) -> Division | None:
    """Flat parts of equal length. A tall matrix is cut between rows, so that a gradient of few rows needs no others."""
    rank, ranks, count = group_named(group).rank(), group_named(group).size(), weight.numel()
    if count < _FEWEST_SHARDED or ranks == 1:
        return None
    granule = weight.shape[1] if weight.ndim == 2 and len(weight) >= _FEWEST_ROWS_EACH * ranks else 1
    length = -(-count // (granule * ranks)) * granule
    edges = tuple(min(other * length, count) for other in range(ranks + 1))
    return Division(group, rank, edges, tuple(weight.shape), (length,))


def split_tables() -> dict[int, Division]:
    """By the id of the parameter."""
    return {id(module.weight): module.division for module in split_modules}  # type: ignore[misc]
