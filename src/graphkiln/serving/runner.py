"""One compiled graph of a model, and its bindings to input shapes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from graphkiln.compat.system import MEMORY_BYTES
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.model import Model
from graphkiln.ir import GraphError
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import evaluate
from graphkiln.runtime.calls import BindingCache, BoundCall, on_arrays
from graphkiln.serving.kiln.safety import secured
from graphkiln.serving.signature import Signature

if TYPE_CHECKING:
    from graphkiln.serving.gpu_models import GpuModel

_MOST_BINDINGS = 512


class Binding(BoundCall[Array]):
    """A runner at one set of input shapes."""

    def __init__(self, model: Model, program: FrozenProgram, sizes: Mapping[str, int]) -> None:
        super().__init__(program.bind(sizes), on_arrays(model.graph.outputs, model.takes_seed, model.host))
        self.model, self.program, self.sizes = model, program, sizes
        known_outputs = () if program.program.has_late_outputs else model.graph.outputs
        self.passed_bytes = sum(evaluate(node.tensor.nbytes, sizes) for node in (*model.inputs, *known_outputs))
        if (needed := self.bound.workspace_bytes + self.passed_bytes) > MEMORY_BYTES:
            raise MemoryError(f"These sizes need {needed:,} bytes, and the machine has {MEMORY_BYTES:,}.")


class Runner:
    """Compiles one graph of a model, and binds it to each set of input shapes that it meets."""

    def __init__(self, model: Model) -> None:
        self.model = model
        try:
            self._graph, conditions = secured(model.graph)
            self.signature = Signature(model, conditions)
        except GraphError as error:
            raise ModelError(f"the graph is not sound: {error}") from None
        self.program = FrozenProgram(self._graph, dict(zip(model.weight_nodes, model.weights, strict=True)))
        self._bindings = BindingCache[Binding | str](_MOST_BINDINGS)

    @functools.cached_property
    def on_gpu(self) -> "Callable[[str], GpuModel]":
        from graphkiln.serving.gpu_models import gpu_models

        return gpu_models(self.model, self._graph)

    def binding_for(self, arrays: Sequence[Array]) -> Binding | str:
        """Gives the reason, if the graph does not hold for these inputs."""
        for position, value in self.model.pinned.items():
            if value.tobytes() != arrays[position].tobytes():
                return f"Input {self.model.interface.inputs[position].name!r} has another value than was compiled for."
        shapes = tuple([array.shape for array in arrays])
        if (found := self._bindings.get(shapes)) is None:
            try:
                found = Binding(self.model, self.program, self.signature.sizes_for(shapes))
            except InputError as error:
                found = str(error)
            self._bindings.add(shapes, found)
        return found
