"""`graphkiln.SplitEmbedding`."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from graphkiln.compat.old_pickles import allow_weights_only
from graphkiln.compat.operators import check
from graphkiln.compat.pickling import public, with_version, without_version
from graphkiln.frontends.torch.lowerings.collectives import group_of
from graphkiln.frontends.torch.lowerings.registry import Context, lowers
from graphkiln.ir import Node
from graphkiln.ir.symbolic import Size
from graphkiln.runtime.collectives import rounds
from graphkiln.runtime.collectives.transfers import Transfer, group_named, name_of
from graphkiln.training.optimizers.sharding import Division, by_rows, split_modules

FIRST_ROW = "first_row"
_BAD_INDEX = "index out of range for a split table with {} rows, on this rank or another"


@torch.library.custom_op("graphkiln::exchange_rows", mutates_args=())
def _exchange_rows(x: torch.Tensor, counts: torch.Tensor, rows: int, group: str) -> torch.Tensor:
    """An all-to-all whose counts are a tensor. Its gradient is the mean over the ranks' losses."""
    result = x.new_empty(rows, x.shape[1])
    source = x.detach().contiguous().view(-1)
    rounds.start(Transfer("all_to_all", group, source, result.view(-1), None, x.shape[1:], counts.contiguous()))()
    return result


@torch.library.custom_op("graphkiln::checked_counts", mutates_args=())
def _checked_counts(counts: torch.Tensor, rows: int) -> torch.Tensor:
    if (counts < 0).any():
        raise IndexError(_BAD_INDEX.format(rows))
    return counts.clone()


def _save_exchange(ctx: Any, inputs: Any, output: Any) -> None:
    x, counts, _, ctx.group = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(counts)


def _exchange_gradient(ctx: Any, grad: torch.Tensor) -> Any:
    (counts,) = ctx.saved_tensors
    return _exchange_rows(grad / counts.shape[1], counts.flip(0), ctx.rows, ctx.group), None, None, None


_exchange_rows.register_fake(lambda x, counts, rows, group: x.new_empty(rows, x.shape[1]))
_exchange_rows.register_autograd(_exchange_gradient, setup_context=_save_exchange)
_checked_counts.register_fake(lambda counts, rows: torch.empty_like(counts))


@lowers("graphkiln.exchange_rows.default")
def _lower_exchange(context: Context, x: Node, counts: Node, rows: Size, group: str) -> Node:
    return group_of(context, group).all_to_all(x, counts, context.shape[0])


@lowers("graphkiln.checked_counts.default")
def _lower_check(context: Context, counts: Node, rows: int) -> Node:
    context.effects.check(counts >= 0, IndexError, _BAD_INDEX.format(rows))
    return counts


@public
class SplitEmbedding(torch.nn.Module):
    """An `nn.Embedding` whose rows are divided among the ranks of a process group, by default all of them.

    All ranks must call it together, each with any number of indices. `weight` holds this rank's rows, from
    `first_row` on, and its gradient is the mean over the ranks. `load_state_dict` takes this rank's own
    `state_dict`, or the whole table's.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.group = name_of(process_group or dist.group.WORLD)
        self.ranks = group_named(self.group).size()
        if num_embeddings < self.ranks or embedding_dim < 1:
            raise ValueError(f"A table of {num_embeddings} by {embedding_dim} cannot be split over {self.ranks} ranks.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx must lie within the table's {num_embeddings} rows, not at {padding_idx}")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.division = by_rows(self.group, num_embeddings, embedding_dim)
        self.first_row = self.division.edges[self.division.rank] // embedding_dim
        own = -1 if self.padding_idx is None else self.padding_idx - self.first_row
        self._own_padding = own if 0 <= own < self.division.part[0] else None
        self.weight = torch.nn.Parameter(torch.empty(self.division.part, device=device, dtype=dtype))
        self.reset_parameters()
        split_modules.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return with_version(super().__getstate__() | {"division": tuple(self.division)})  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_version(state))  # type: ignore[no-untyped-call]
        self.division = Division(*state["division"])
        split_modules.add(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Ranks with one seed still get different rows, and their generators stay in step."""
        seed = int(torch.randint(1 << 31, (), device="cpu")) + self.division.rank
        if not self.weight.is_meta:
            self.weight.normal_(generator=torch.Generator(self.weight.device).manual_seed(seed))
        if self._own_padding is not None:
            self.weight[self._own_padding] = 0

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"A split table takes int64 or int32 indices, not {ids.dtype}.")
        # Sorted, the distinct indices are grouped by their owners.
        wanted, places = torch.unique(ids.long(), return_inverse=True)
        counts = self._counts(wanted)
        asked_count = counts[1].sum().item()
        check(asked_count >= 0)
        asked = _exchange_rows(wanted[:, None], counts, asked_count, self.group)[:, 0]
        rows = functional.embedding(asked - self.first_row, self.weight, self._own_padding)
        return functional.embedding(places, _exchange_rows(rows, counts.flip(0), wanted.shape[0], self.group))

    def _counts(self, wanted: torch.Tensor) -> torch.Tensor:
        """How many rows this rank wants from each, then how many each wants from it. A bad index stops them all."""
        inside = wanted.clamp(0, self.num_embeddings - 1)
        owners = inside * self.ranks // self.num_embeddings
        sent = wanted.new_zeros(self.ranks).index_add(0, owners, torch.ones_like(owners))
        sent = torch.where((inside == wanted).all(), sent, -1)
        received = _exchange_rows(sent[:, None], sent.new_ones(2, self.ranks), self.ranks, self.group)[:, 0]
        counts: torch.Tensor = _checked_counts(torch.stack([sent, received]), self.num_embeddings)
        return counts

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, rows {self.first_row} to {self.first_row + len(self.weight)}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + FIRST_ROW] = torch.tensor(self.first_row, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        first_row, weight = state.pop(prefix + FIRST_ROW, None), state.get(prefix + "weight")
        if isinstance(weight, torch.Tensor) and weight.shape == self.division.whole:
            state[prefix + "weight"] = self.division.own_part(weight)
        elif weight is not None and (first_row is None or int(first_row) != self.first_row):
            errors: list[str] = rest[-1]
            errors.append(
                f"{prefix}weight is neither the whole table nor this rank's rows. "
                "Save it with graphkiln.whole_state_dict, or let each rank load its own file."
            )
            return
        super()._load_from_state_dict(state, prefix, *rest)


allow_weights_only(SplitEmbedding)
