"""Adds collectives to a step's program: all-reduce of gradients, or with sharding, reduce-scatter and all-gather."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.signature import Slot
from graphkiln.ir import DType, Node, Tensor, located, ops
from graphkiln.ir.library import optimizers
from graphkiln.ir.ops.maps import CAST
from graphkiln.ir.ops.reductions import SEGMENT_REDUCE
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import Size, symbol
from graphkiln.training.loss.graph import Backward
from graphkiln.training.optimizers.rules import Rule, Update
from graphkiln.training.optimizers.sharding import Division
from graphkiln.training.steps import update

# The most rows that any rank has in a sparse gradient. It follows the graph's own inputs.
_CAPACITY = symbol("rows_sent", 0, 1024)


class Route(NamedTuple):
    """Which collective one weight's gradient takes: dense or as sparse rows, whole or sharded."""

    target: int  # among the recipe's
    as_rows: bool
    is_split: bool  # The weight is this rank's alone, and its gradient is complete already.
    shard: Division | None


class Exchange(NamedTuple):
    """The process group and the route of each gradient, which are part of a program's cache key."""

    group: str
    ranks: int
    routes: tuple[Route, ...]  # in the order that all ranks have agreed on


def with_capacity(backward: Backward) -> Backward:
    old = backward.imported.signature
    signature = old._replace(
        layouts=(*old.layouts, None),
        slots=(*old.slots, Slot(len(old.layouts), "value")),
        symbols=(*old.symbols, str(_CAPACITY)),
        expected=(*old.expected, _CAPACITY),
    )
    return backward._replace(imported=backward.imported._replace(signature=signature))


def rows_behind(gradient: Node) -> tuple[Node, Node] | None:
    """For a table's gradient that is a sum of rows, those rows and where each belongs."""
    node = without_reshapes(gradient)
    if node.op is CAST and node.dtype.is_half:  # A half-precision table's sum is wider. Any other cast has to round.
        node = without_reshapes(node.inputs[0])
    is_sum = node.op is SEGMENT_REDUCE and node.attrs["combiner"] == "add" and node.rank == 2
    if not is_sum or node.type != Tensor(gradient.dtype.widened, gradient.shape):
        return None
    return node.inputs[0], node.inputs[1].inputs[0]


def _padded(x: Node, rows: Size, value: int = 0) -> Node:
    return ops.pad(x, [0] * x.rank, [rows - x.shape[0], *[0] * (x.rank - 1)], value)


def _in_parts(x: Node, shard: Division) -> Node:
    return ops.reshape(_padded(ops.reshape(x, [x.numel]), shard.ranks * shard.part[0]), (shard.ranks, *shard.part))


class ExchangeEmitter(update.UpdateEmitter):
    """Averages gradients over the ranks. State is written only after all ranks report success."""

    def __init__(self, backward: Backward, recipe: update.Recipe, graphs: Sequence[Imported]) -> None:
        super().__init__(backward, recipe, graphs)
        assert isinstance(recipe.exchange, Exchange)
        name, self._ranks, routes = recipe.exchange
        self._group = ops.Group(self._trace.effects, name, self._ranks, purpose="update")
        self._routes = {route.target: route for route in routes}
        self._new_shards: dict[int, Node] = {}

    def _gradients(self) -> dict[int, Node]:
        if not self._recipe.forms:
            return super()._gradients()
        gradients = {}
        for index, route in self._routes.items():
            with located(f"{self._name(index)}/exchange"):
                gradients[index] = self._exchanged(route)
        return gradients

    def _total(self, measure: Callable[[Sequence[Node]], Node], gradients: dict[int, Node]) -> Node:
        first, *others = (self._share(index, measure([x])) for index, x in gradients.items())
        return self._group.all_reduce(sum(others, first))

    def _share(self, index: int, total: Node) -> Node:
        """This rank's term of a sum over a weight. Even equal terms are exchanged: a GPU's may differ in rounding."""
        route = self._routes[index]
        return total if route.is_split or route.shard else total / self._ranks

    def _exchanged(self, route: Route) -> Node:
        gradient = self._total_gradient(route.target)
        if route.is_split:
            return gradient
        if route.as_rows:
            return self._from_all_rows(gradient, route.shard)
        share = gradient * (1 / self._ranks)
        if route.shard:
            return self._group.reduce_scatter(_in_parts(share, route.shard))
        return self._group.all_reduce(share)

    def _from_all_rows(self, gradient: Node, shard: Division | None) -> Node:
        """Only the rows travel, and the dense gradient is never stored."""
        (count, width), dtype, sent = gradient.shape, gradient.dtype.widened, self._ranks * _CAPACITY
        rows, targets = rows_behind(gradient) or (ops.constant(0, dtype, (1, width)), ops.constant(-1, DType.I64, (1,)))
        # As integers of one size, the rows and their targets share a bucket.
        bits = DType.I64 if dtype is DType.F64 else DType.I32
        rows = ops.bitcast(_padded(rows * (1 / self._ranks), _CAPACITY), bits)
        rows, targets = map(self._group.all_gather, (rows, ops.cast(_padded(targets, _CAPACITY, -1), bits)))
        rows = ops.reshape(ops.bitcast(rows, dtype), (sent, width))
        targets = ops.reshape(ops.cast(targets, DType.I64), (sent,))
        if shard:
            count = shard.part[0] // width
            targets -= ops.size_value(shard.rank * count)
        total = ops.cast(ops.scatter_reduce("add", rows, targets, count), gradient.dtype)
        return ops.reshape(total, shard.part) if shard else total

    def _total_gradient(self, index: int) -> Node:
        target = self._recipe.targets[index]
        if target.position is not None:
            return super()._total_gradient(index)
        if update.SUM in dict(target.memory):
            return self._pending_sum(index)
        weight = super()._weight(index)
        return ops.constant(0, weight.dtype, weight.shape)  # Only other ranks have used it.

    def _formula(self, index: int, rule: Rule) -> Update:
        if rule.update is not optimizers.lamb:
            return rule.update
        return functools.partial(optimizers.lamb, total=lambda x: self._group.all_reduce(self._share(index, x)))

    def _shard(self, index: int) -> Division | None:
        return self._routes[index].shard if index in self._routes else None

    def _weight(self, index: int) -> Node:
        weight, shard = super()._weight(index), self._shard(index)
        return ops.reshape(ops.narrow(_in_parts(weight, shard), 0, shard.rank, 1), shard.part) if shard else weight

    def _set_weight(self, index: int, value: Node) -> None:
        if self._shard(index):
            self._new_shards[index] = value
        else:
            super()._set_weight(index, value)

    def _apply(self, gradients: dict[int, Node]) -> None:
        self._group.vote()
        super()._apply(gradients)
        for index, value in self._new_shards.items():  # Last, so that nothing lies between them and they can fuse.
            old, parts = super()._weight(index), self._group.all_gather(value)
            whole = ops.narrow(ops.reshape(parts, [parts.numel]), 0, 0, old.numel)
            super()._set_weight(index, ops.reshape(whole, old.shape))
