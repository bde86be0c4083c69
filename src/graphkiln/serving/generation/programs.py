"""A generator's compiled programs. Each is made when it is first needed, and all share one copy of the weights."""

import threading
from collections.abc import Mapping, Sequence

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.shared_weights import SharedWeights
from graphkiln.frontends.errors import ModelError
from graphkiln.ir import Graph
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime.calls import BindingCache, address_of
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.serving.generation import graphs
from graphkiln.serving.generation.settings import Filters
from graphkiln.serving.generation.steps import Step, Steps

_MOST_BINDINGS = 256


class Programs:
    def __init__(self, steps: Steps, threads: int | None) -> None:
        self.steps, self.layout = steps, steps.layout
        self._shared, self._lock = SharedWeights(CpuTarget.with_threads(threads)), threading.RLock()
        self._programs: dict[tuple[object, object], tuple[Program, list[Array]]] = {}
        self._bindings = BindingCache[tuple[BoundProgram, list[int]]](_MOST_BINDINGS)
        self.latest: dict[object, BoundProgram] = {}  # for each kind of program
        if not (first := self.step(1)):
            raise ModelError("it has no graph for one token")
        self.vocabulary = hint_of(first.outline.graph.outputs[0].shape[1])
        self.source_nodes = self.layout.inputs(first.outline.inputs).source

    def step(self, batch: int, is_prompt: bool = False) -> Step | None:
        with self._lock, collector_paused():
            return self.steps.get(batch > 1, is_prompt)

    def _compiled(self, step: Step, kind: Filters | str) -> tuple[Program, list[Array]]:
        def build() -> Graph:
            if isinstance(kind, Filters):
                return graphs.loop_graph(step.whole(), self.layout, kind)
            return (graphs.encoder_graph if kind == "encoder" else graphs.prompt_graph)(step.whole(), self.layout)

        return self._shared.compile(build, step.outline.weights, step.name and f"{step.name} {kind}")

    def run(self, step: Step, kind: Filters | str, sizes: Mapping[str, int], arrays: Sequence[Array]) -> None:
        """`kind` is "encoder", "prompt", or the loop's filters."""
        if (found := self._bindings.get(key := (step.outline, kind, *sizes.values()))) is None:
            with self._lock, collector_paused():
                if (step.outline, kind) not in self._programs:
                    self._programs[step.outline, kind] = self._compiled(step, kind)
                program, weights = self._programs[step.outline, kind]
                found = self._bindings.add(key, (program.bind(sizes), list(map(address_of, weights))))
        bound, addresses = found
        self.latest[type(kind) if isinstance(kind, Filters) else kind] = bound
        bound.run([*addresses, *map(address_of, arrays)], step.outline.host)

    @property
    def compilations(self) -> int:
        return len(self._programs)
