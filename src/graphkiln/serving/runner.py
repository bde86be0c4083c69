"""One compiled graph of a model, run on arrays."""

import functools
import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphkiln.compat.system import MEMORY_BYTES
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.model import Model
from graphkiln.ir import GraphError, Node
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import evaluate
from graphkiln.serving.kiln.safety import secured
from graphkiln.serving.signature import Signature

if TYPE_CHECKING:
    from graphkiln.serving.gpu_models import GpuModel

Layout = tuple[tuple[int, ...], np.dtype[Any]]
_MOST_BINDINGS = 512


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def layouts(nodes: Sequence[Node], sizes: Mapping[str, int]) -> list[Layout]:
    return [(tuple(evaluate(size, sizes) for size in each.shape), each.dtype.numpy) for each in nodes]


def allocate(wanted: Sequence[Layout]) -> list[Array]:
    return [np.empty(shape, dtype) for shape, dtype in wanted]


class Binding:
    """A runner at one set of input shapes."""

    def __init__(self, model: Model, program: FrozenProgram, sizes: Mapping[str, int]) -> None:
        self.model, self.program, self.sizes = model, program, sizes
        self.bound = program.bind(sizes)
        self._takes_seed, self._is_late = model.takes_seed, program.program.has_late_outputs
        early = () if self._is_late else model.graph.outputs
        self._outputs = layouts(early, sizes)
        self.passed_bytes = sum(evaluate(each.tensor.nbytes, sizes) for each in (*model.inputs, *early))
        if (needed := self.bound.workspace_bytes + self.passed_bytes) > MEMORY_BYTES:
            raise MemoryError(f"These sizes need {needed:,} bytes, and the machine has {MEMORY_BYTES:,}.")

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays are dense, aligned, and of the shapes that it was made for."""
        if self._takes_seed:
            arrays = [*arrays, np.array(random.getrandbits(63), np.int64)]
        outputs = allocate(self._outputs)

        def allocate_late(sizes: Mapping[str, int]) -> list[int]:
            outputs.extend(allocate(layouts(self.model.graph.outputs, sizes)))
            return list(map(address_of, outputs))

        bound = self.bound.allocating(allocate_late) if self._is_late else self.bound
        bound.run([*map(address_of, arrays), *map(address_of, outputs)], self.model.host)
        return outputs


class Runner:
    def __init__(self, model: Model) -> None:
        self.model = model
        try:
            graph, conditions = secured(model.graph)
            self.signature = Signature(model, conditions)
        except GraphError as error:
            raise ModelError(f"the graph is not sound: {error}") from None
        self._graph = graph
        self.program = FrozenProgram(graph, dict(zip(model.weight_nodes, model.weights, strict=True)))
        self._bindings: dict[tuple[tuple[int, ...], ...], Binding | str] = {}

    @functools.cached_property
    def on_gpu(self) -> "GpuModel":
        from graphkiln.serving.gpu_models import GpuModel

        return GpuModel(self.model, self._graph)

    def binding_for(self, arrays: Sequence[Array]) -> Binding | str:
        """Gives the reason, if the graph does not hold for these inputs."""
        for position, value in self.model.pinned.items():
            if value.tobytes() != arrays[position].tobytes():
                return f"Input {self.model.interface.inputs[position].name!r} has another value than was compiled for."
        shapes = tuple([each.shape for each in arrays])
        if (found := self._bindings.get(shapes)) is None:
            try:
                found = Binding(self.model, self.program, self.signature.sizes_for(shapes))
            except InputError as error:
                found = str(error)
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings = {}
            self._bindings[shapes] = found
        return found
