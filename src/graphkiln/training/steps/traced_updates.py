"""Connects the trace of an optimizer's `step` to the weights, the gradients and the inputs of a step's program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from graphkiln.frontends.torch.aten.layouts import geometry_of
from graphkiln.ir import Graph
from graphkiln.training.loss.graph import Backward
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.tracing.refusals import Untraceable
from graphkiln.training.optimizers.tracing.tracer import OptimizerTracer
from graphkiln.training.optimizers.tracing.updates import TracedUpdate
from graphkiln.training.steps import update
from graphkiln.training.steps.signals import SignalDeferral
from graphkiln.training.steps.weights import Weight


@contextmanager
def refusals_as_obstacles(tracer: OptimizerTracer) -> Iterator[None]:
    try:
        yield
    except Untraceable as refusal:
        why = f"the optimizer {type(tracer.optimizer).__name__} {refusal.why}"
        raise Obstacle(why, refusal.source) from refusal.__cause__


class Connections:
    """`weights` gains an entry for each other tensor that a trace uses, such as its state or an averaged weight."""

    def __init__(
        self, tracers: Mapping[OptimizerTracer, int], weights: list[Weight], backward: Backward, inputs: Sequence[Any]
    ) -> None:
        """Each tracer comes with the number of its optimizer's first group."""
        self._weights, self._layouts = weights, backward.imported.signature.layouts
        self._indices = {id(weight.parameter): index for index, weight in enumerate(weights)}
        self._positions = {id(value): position for position, value in enumerate(inputs)}
        trained = [weight.parameter for weight in weights]
        self.updates = [update_for(tracer, trained) for tracer in tracers]
        self.recipes = tuple(map(self._recipe, self.updates, tracers.values()))
        # A later optimizer, or any after the forward pass, may find other values than the host did.
        changed = {id(inputs[position]) for position, _ in backward.imported.mutations}
        for tracer, traced in zip(tracers, self.updates, strict=True):
            if not changed.isdisjoint(map(id, traced.read_on_host)):
                raise Obstacle(f"the optimizer {type(tracer.optimizer).__name__} branches on a tensor's value")
            changed.update(map(id, traced.written))

    def _recipe(self, traced: TracedUpdate, first_group: int) -> update.Traced:
        graph = traced.imported.graph
        used = set(Graph([], graph.outputs, graph.effects).nodes)
        roles = [(update.WEIGHT, tensor) for tensor in traced.tensors]
        roles += [(update.GRADIENT, parameter) for parameter in traced.trained]
        inputs: list[update.Role | None] = [
            (self._index_of(tensor), name) if parameter in used else None
            for parameter, (name, tensor) in zip(graph.parameters, roles, strict=False)
        ]
        inputs += [(number, update.TRACED_NUMBER) for number in range(len(traced.numbers))]
        written = tuple(map(self._index_of, traced.written))
        return update.Traced(traced.imported.to_json(), tuple(inputs), written, first_group)

    def _index_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self._weights)
            weight = Weight(tensor, self._positions.get(id(tensor)), group=None)
            if weight.position is None:
                weight.memory[update.WEIGHT] = tensor
            elif (layout := self._layouts[weight.position]) and layout.shape != geometry_of(tensor)[0]:
                raise Obstacle("the optimizer uses an input of the loss function whose size varies")
            self._weights.append(weight)
        return self._indices[id(tensor)]


def update_for(tracer: OptimizerTracer, trained: Sequence[torch.Tensor]) -> TracedUpdate:
    """While it is traced, the optimizer holds stand-ins that a signal's handler must not save."""
    deferral = SignalDeferral(lambda: None)
    try:
        deferral.begin()
        with refusals_as_obstacles(tracer):
            return tracer.update_for(trained)
    finally:
        deferral.end()
