"""Runs a step as one program on each rank, once the ranks have agreed on which gradients they exchange."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from graphkiln.frontends.torch.tracing.executable import Binding
from graphkiln.ir import Graph
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.ops.control import late_symbols
from graphkiln.ir.ops.views import view_chain
from graphkiln.ir.symbolic import Size, evaluate, hint_of
from graphkiln.training.distributed import gradient_exchange
from graphkiln.training.distributed.replicas import Replicas, Trained
from graphkiln.training.distributed.state import keep_own_parts
from graphkiln.training.loss.graph import Backward, LossGraph
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.optimizers.sharding import split_tables
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.launches import Launch
from graphkiln.training.steps.snapshot import Snapshot
from graphkiln.training.steps.weights import Weight
from graphkiln.training.steps.whole_graph import WholeStep, require_owned

SMALLEST_SPARSE_BYTES = 1 << 20  # Sending a smaller table whole costs less than one more collective.
_ROWS_ROUNDED_TO = 64  # Fewer distinct capacities need fewer task tables.


def _rows_by_readiness(backward: Backward) -> dict[int, Size | None]:
    """The trained inputs in the order in which their gradients are complete, each with its rows if it is sparse."""
    graph, results = backward.imported.graph, backward.imported.results
    gradients = {position: graph.outputs[results[number].value] for position, number in backward.gradients.items()}
    late, found = late_symbols(graph), dict[int, Size | None]()
    for position, node in sorted(gradients.items(), key=lambda pair: view_chain(pair[1])[-1].serial):
        rows = gradient_exchange.rows_behind(node) if hint_of(node.tensor.nbytes) >= SMALLEST_SPARSE_BYTES else None
        found[position] = rows[0].shape[0] if rows and late.isdisjoint(symbols_in(rows[0].type)) else None
    return found


class DistributedWholeStep(WholeStep):
    """Before each update, the ranks agree on which gradients exist and which are sparse."""

    emitter = gradient_exchange.ExchangeEmitter

    def __init__(self, replicas: Replicas, context: StepContext) -> None:
        super().__init__(context)
        self._replicas = replicas
        self._readiness: dict[Graph, dict[int, Size | None]] = {}
        self._agreed: tuple[Trained, ...] = ()

    def _new_snapshot(self) -> Snapshot:
        self._divisions, self._tables = keep_own_parts(*self._optimizers), split_tables()
        self._parameters = self._optimizers.parameters()
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        snapshot = super()._new_snapshot()
        for tracer in snapshot.tracers:
            if not self._divisions.keys().isdisjoint(map(id, parameters_of(tracer.optimizer))):
                raise Obstacle(f"the optimizer {type(tracer.optimizer).__name__} is traced, but its state is divided")
        return snapshot

    def _launch_for(self, graph: LossGraph, inputs: Sequence[Any], snapshot: Snapshot) -> tuple[Launch, Binding]:
        backward = self._backward = super()._backward_for(graph, inputs)
        require_owned([inputs[position] for position in backward.gradients], snapshot)
        capacity = self._agree(backward, inputs) if self._accumulation.is_due else 0
        found = super()._launch_for(graph, (*inputs, capacity), snapshot)
        self._deferral.begin(until_pause=True)
        return found

    def _backward_for(self, graph: LossGraph, inputs: Sequence[Any]) -> Backward:
        return gradient_exchange.with_capacity(self._backward)

    def _agree(self, backward: Backward, inputs: Sequence[Any]) -> int:
        """Gives the rows that each rank sends of a sparse gradient."""
        if (graph := backward.imported.graph) not in self._readiness:
            self._readiness[graph] = _rows_by_readiness(backward)
        rows = {id(inputs[position]): count for position, count in self._readiness[graph].items()}
        if self._accumulation.keeps_sums:  # Sums are dense.
            rows = dict.fromkeys([*rows, *filter(self._numbers.__contains__, map(id, self._accumulation.pending))])
        counts = {key: count for key, count in rows.items() if count is not None and key not in self._tables}
        sizes = backward.imported.signature.sizes_for(inputs) if symbols_in(tuple(counts.values())) else None
        most = max((evaluate(count, sizes or {}) for count in counts.values()), default=0)
        trained, most = self._replicas.agree([Trained(self._numbers[key], key in counts) for key in rows], most)
        capacity = max(most + -most % _ROWS_ROUNDED_TO, _ROWS_ROUNDED_TO)
        sent = capacity * self._replicas.ranks
        self._agreed = tuple(
            entry._replace(is_sparse=False) if entry.is_sparse and sent > len(self._parameters[entry.number]) else entry
            for entry in trained
        )
        return capacity if any(entry.is_sparse for entry in self._agreed) else 0

    def _key(self, graph: LossGraph, inputs: Sequence[Any]) -> Hashable:
        return super()._key(graph, inputs), self._accumulation.is_due and self._agreed

    def _also_trained(self) -> Iterable[torch.Tensor]:
        return (self._parameters[entry.number] for entry in self._agreed)

    def _state_model(self, parameter: torch.Tensor) -> torch.Tensor:
        division = self._divisions.get(id(parameter))
        if not division or id(parameter) in self._tables:
            return parameter
        return parameter.detach().new_empty(()).expand(division.part)

    def _exchange_for(self, weights: list[Weight]) -> Hashable:
        indices, routes = {id(weight.parameter): index for index, weight in enumerate(weights)}, []
        for number, is_sparse in self._agreed if self._accumulation.is_due else ():
            is_split = (key := id(self._parameters[number])) in self._tables
            shard = None if is_split else self._divisions.get(key)
            routes.append(gradient_exchange.Route(indices[key], is_sparse, is_split, shard))
        return gradient_exchange.Exchange(self._replicas.group, self._replicas.ranks, tuple(routes))
