"""A generator's compiled programs. Each is made when it is first needed, and all share one copy of the weights."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.shared_weights import Memory, SharedWeights
from graphkiln.frontends.errors import ModelError
from graphkiln.ir import Graph
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime.calls import BindingCache
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.serving.generation import graphs
from graphkiln.serving.generation.settings import Filters
from graphkiln.serving.generation.steps import Step, Steps

_MOST_BINDINGS = 256


class Programs:
    def __init__(self, steps: Steps, threads: int | None) -> None:
        self.steps, self.layout = steps, steps.layout
        self._host_memory, self._lock = Memory(CpuTarget.with_threads(threads)), threading.RLock()
        self._shared: dict[Memory, SharedWeights] = {}
        self._programs: dict[object, tuple[Program, list[Any]]] = {}
        self._bindings = BindingCache[tuple[BoundProgram, list[int]]](_MOST_BINDINGS)
        self.latest: dict[object, BoundProgram] = {}  # for each kind of program
        if not (first := self.step(1)):
            raise ModelError("it has no graph for one token")
        self.vocabulary = hint_of(first.outline.graph.outputs[0].shape[1])
        self.first_inputs = self.layout.inputs(first.outline.inputs)

    def step(self, batch: int, is_prompt: bool = False) -> Step | None:
        with self._lock, collector_paused():
            return self.steps.get(batch > 1, is_prompt)

    def memory_on(self, device: str | None) -> Memory:
        """None is the CPU."""
        if device is None:
            return self._host_memory
        from graphkiln.serving.gpu_models import gpu_memory

        return gpu_memory(device)

    def _compiled(self, step: Step, kind: Filters | str, memory: Memory) -> tuple[Program, list[Any]]:
        def build() -> Graph:
            if isinstance(kind, Filters):
                return graphs.loop_graph(step.whole(), self.layout, kind)
            return (graphs.encoder_graph if kind == "encoder" else graphs.prompt_graph)(step.whole(), self.layout)

        shared = self._shared.setdefault(memory, SharedWeights(memory))
        return shared.compile(build, step.outline.weights, step.name and f"{step.name} {kind}")

    def run(
        self, step: Step, kind: Filters | str, sizes: Mapping[str, int], values: Sequence[Any], memory: Memory
    ) -> None:
        """`kind` is "encoder", "prompt", or the loop's filters."""
        key = step.outline, kind, memory
        if (found := self._bindings.get(sized := (*key, *sizes.values()))) is None:
            with self._lock, collector_paused():
                if key not in self._programs:
                    self._programs[key] = self._compiled(step, kind, memory)
                program, weights = self._programs[key]
                found = self._bindings.add(sized, (program.bind(sizes), list(map(memory.address_of, weights))))
        bound, addresses = found
        self.latest[type(kind) if isinstance(kind, Filters) else kind] = bound
        bound.run([*addresses, *map(memory.address_of, values)], step.outline.host)

    @property
    def compilations(self) -> int:
        return len(self._programs)
