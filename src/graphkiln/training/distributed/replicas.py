"""Keeps every rank's copy of a model equal to rank 0's, and has the ranks agree on what a step trains."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from graphkiln.compat import training
from graphkiln.compat.tensors import foreach_copy
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.reachability import reachable_modules
from graphkiln.runtime.collectives import rounds
from graphkiln.runtime.collectives.rounds import RankError, Refusal, Round, Traffic
from graphkiln.runtime.collectives.transfers import Transfer, group_named
from graphkiln.training.loss.obstacles import Obstacle, SuspectedMistake
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.optimizers.parameters import describe
from graphkiln.training.optimizers.sharding import split_tables

_CHUNK_BYTES = 32 << 20


class Trained(NamedTuple):
    """A parameter that gets a gradient on some rank."""

    number: int  # among all of the optimizer's
    is_sparse: bool  # Its gradient is some of its rows, wherever it has one.


class Replicas:
    """One rank's side of data parallelism: it broadcasts weights and buffers, and shares errors with the others."""

    def __init__(self, group: str, optimizers: OptimizerList, settings: dict[str, Any]) -> None:
        self.group, self._optimizers, self._settings = group, optimizers, settings
        self.rank, self.ranks = group_named(group).rank(), group_named(group).size()
        self.traffic = Traffic()
        self._adopted: dict[int, torch.Tensor] = {}
        self._buffers: dict[tuple[torch.nn.Module, str], None] = {}

    @contextmanager
    def round(self) -> Iterator[None]:
        """An error inside reaches all ranks. If all that any has met is an obstacle, they all raise one."""
        current = Round(self.group)
        with current.current():
            try:
                yield
            except BaseException as error:
                details = _details_of(error) if isinstance(error, Unsupported) else None
                ending = current.announce(error, details)
                if isinstance(ending, Refusal) and isinstance(error, Exception):
                    raise _obstacle_from(ending) from None
                if ending and details:
                    raise ending from None
                raise
        self.traffic = current.traffic

    def require_equal_counts(self, topic: str, calls: int) -> None:
        counts = rounds.round_on(self.group).compare(topic, calls).contents
        if len(counts) > 1:
            raise RankError(f"The ranks have accumulated different numbers of calls: {counts}.")

    def agree(self, trained: list[Trained], rows: int = 0) -> tuple[tuple[Trained, ...], int]:
        """What any rank trains, in the order of the first that does, and the most rows in a sparse gradient."""
        proposals, most_rows = rounds.round_on(self.group).compare("the start of a step", trained, rows)
        if len(proposals) == 1:
            return tuple(trained), most_rows
        dense = {number for proposal in proposals for number, is_sparse in proposal if not is_sparse}
        numbers = dict.fromkeys(number for proposal in proposals for number, _ in proposal)
        return tuple(Trained(number, number not in dense) for number in numbers), most_rows

    def adopt(self, *roots: Any) -> None:
        """Gives rank 0's values to what is new in the modules that the optimizer trains, if all ranks have it."""
        named = {id(weight): ("a parameter of the optimizer", weight) for weight in self._optimizers.parameters()}
        models = [model for model in reachable_modules(*roots) if any(id(x) in named for x in model.parameters())]
        modules, tables = dict.fromkeys(module for model in models for module in model.modules()), split_tables()
        buffers = [(module, name) for module in modules for name in _saved_buffers(module)]
        for model in reversed(models):  # Outer modules come first, and know the longest names.
            named |= {id(weight): (name, weight) for name, weight in model.named_parameters()}
        named |= {id(x := training.buffers_of(module)[name]): (f"the buffer {name}", x) for module, name in buffers}
        new = [(name, tensor) for key, (name, tensor) in named.items() if key not in self._adopted]
        for name, tensor in new:
            if torch.nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} has no shape yet. Call the model once before train_step.")
            if (table := tables.get(id(tensor))) and table.group != self.group:
                raise ValueError(f"{name} is split over another process group than the step's.")
        self._require_equal([(name, _described(tensor, tables.get(id(tensor)))) for name, tensor in new])
        self._in_chunks("broadcast_from", 0, [tensor for _, tensor in new if id(tensor) not in tables])
        self._adopted |= {id(tensor): tensor for _, tensor in new}
        self._buffers |= dict.fromkeys(buffers)

    def _require_equal(self, tensors: list[tuple[str, str]]) -> None:
        optimizer = " and ".join(
            f"{type(member).__name__} with groups of {[len(group['params']) for group in member.param_groups]}"
            for member in self._optimizers
        )
        facts = [*tensors, ("the optimizer", optimizer), *((name, repr(x)) for name, x in self._settings.items())]
        first, *others = rounds.round_on(self.group).compare("the comparison of models", facts).contents
        for rank, other in enumerate(others, 1):
            for ours, theirs in zip_longest(first, other, fillvalue=("the next", "nothing")):
                if ours[1] != theirs[1]:
                    raise RankError(
                        f"The ranks have different models or settings: on rank 0 {ours[0]} is {ours[1]}, "
                        f"but on rank {rank} {theirs[0]} is {theirs[1]}."
                    )

    def share_buffers(self) -> None:
        buffers = (training.buffers_of(module).get(name) for module, name in self._buffers)
        self._in_chunks("broadcast_from", 0, [buffer for buffer in buffers if buffer is not None])

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        self._in_chunks("all_reduce", "sum", tensors)

    @torch.no_grad()
    def _in_chunks(self, kind: str, detail: Any, tensors: Iterable[torch.Tensor]) -> None:
        for chunk in training.tensor_buckets(tensors, _CHUNK_BYTES):
            flat = training.flatten_tensors(chunk)
            rounds.start(Transfer(kind, self.group, flat, flat, detail))()
            if kind == "all_reduce" or self.rank:
                foreach_copy(chunk, training.unflatten_tensors(flat, chunk))


def _saved_buffers(module: torch.nn.Module) -> list[str]:
    """The others are constants or caches, whose size may follow a rank's own sequence length."""
    present = (name for name, buffer in training.buffers_of(module).items() if buffer is not None)
    return [name for name in present if name not in training.non_persistent_buffers_of(module)]


def _described(tensor: torch.Tensor, table: Any) -> str:
    if table:
        return f"{describe(torch.empty(table.whole, dtype=tensor.dtype, device='meta'))}, split by rows"
    return describe(tensor)


def _details_of(error: Unsupported) -> list[Any]:
    source, needs_eager = getattr(error, "source", None), getattr(error, "needs_eager", False)
    return [str(error), source, needs_eager, isinstance(error, SuspectedMistake)]


def _obstacle_from(refusal: Refusal) -> Obstacle:
    why, source, needs_eager, is_mistake = refusal.details
    why = f"on rank {refusal.rank}, {why}"
    return SuspectedMistake(why, source) if is_mistake else Obstacle(why, source, needs_eager)
