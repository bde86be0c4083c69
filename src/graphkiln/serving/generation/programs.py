"""A generator's compiled programs. Each is made when it is first needed, and all share one copy of the weights."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.driver import collector_paused
from graphkiln.compiler.shared_weights import SharedWeights
from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import Signature
from graphkiln.frontends.step_layout import StepLayout
from graphkiln.ir import GraphError
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime.calls import BindingCache, address_of
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.serving.generation import graphs
from graphkiln.serving.generation.settings import Filters
from graphkiln.serving.kiln.safety import secured

_MOST_BINDINGS = 256
Tracer = Callable[[bool, bool], Model | None]  # takes whether it is for several sequences, and for several tokens


class Step(NamedTuple):
    """One of the model's graphs, with its indices made safe."""

    model: Model
    signature: Signature


def saved_steps(model: Model) -> Tracer:
    """Finds a file's graphs by the sizes that they leave free."""

    def find(is_batched: bool, is_prompt: bool) -> Model | None:
        def fits(candidate: Model) -> bool:
            return [size != 1 for ids in candidate.inputs[:1] for size in ids.shape] == [is_batched, is_prompt]

        return model if fits(model) else next(filter(fits, model.fallbacks()), None)

    return find


class Programs:
    def __init__(self, tracer: Tracer, layout: StepLayout, threads: int | None) -> None:
        self.layout, self._tracer = layout, tracer
        self._shared, self._lock = SharedWeights(CpuTarget.with_threads(threads)), threading.RLock()
        self.traced: dict[tuple[bool, bool], Model | None] = {}
        self._steps: dict[Model, Step] = {}
        self._programs: dict[tuple[Model, object], tuple[Program, list[Array]]] = {}
        self._bindings = BindingCache[tuple[BoundProgram, list[int]]](_MOST_BINDINGS)
        self.latest: dict[object, BoundProgram] = {}  # for each kind of program
        if not (first := self.step(1)):
            raise ModelError("it has no graph for one token")
        self.vocabulary = hint_of(first.model.graph.outputs[0].shape[1])
        self.source_nodes = layout.inputs(first.model.inputs).source

    def step(self, batch: int, is_prompt: bool = False) -> Step | None:
        with self._lock:
            if (key := (batch > 1, is_prompt)) not in self.traced:
                self.traced[key] = self._tracer(*key)
            if (model := self.traced[key]) and model not in self._steps:
                self._steps[model] = self._checked(model)
            return self._steps[model] if model else None

    def _checked(self, model: Model) -> Step:
        if model.takes_seed:
            raise ModelError("the model draws random numbers of its own")
        try:
            self.layout.require_step(model, next(iter(self._steps), model))
            graph, conditions = secured(model.graph)
            return Step(dataclasses.replace(model, graph=graph), Signature(model, conditions))
        except GraphError as error:
            raise ModelError(f"the graph is not sound: {error}") from None

    def _compiled(self, model: Model, kind: Filters | str) -> tuple[Program, list[Array]]:
        if isinstance(kind, Filters):
            graph = graphs.loop_graph(model, self.layout, kind)
        else:
            graph = (graphs.encoder_graph if kind == "encoder" else graphs.prompt_graph)(model, self.layout)
        weights = dict(zip(model.weight_nodes, model.weights, strict=True))
        return self._shared.compile(graph, weights)

    def run(self, step: Step, kind: Filters | str, sizes: Mapping[str, int], arrays: Sequence[Array]) -> None:
        """`kind` is "encoder", "prompt", or the loop's filters."""
        if (found := self._bindings.get(key := (step.model, kind, *sizes.values()))) is None:
            with self._lock, collector_paused():
                if (step.model, kind) not in self._programs:
                    self._programs[step.model, kind] = self._compiled(step.model, kind)
                program, weights = self._programs[step.model, kind]
                found = self._bindings.add(key, (program.bind(sizes), list(map(address_of, weights))))
        bound, addresses = found
        self.latest[type(kind) if isinstance(kind, Filters) else kind] = bound
        bound.run([*addresses, *map(address_of, arrays)], step.model.host)

    @property
    def compilations(self) -> int:
        return len(self._programs)
