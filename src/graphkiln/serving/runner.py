"""One compiled graph of a model, and its bindings to input shapes."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphkiln.compat.system import MEMORY_BYTES
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.frontends.errors import InputError
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import Signature
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import evaluate
from graphkiln.runtime.calls import BindingCache, BoundCall, on_arrays
from graphkiln.serving.outlines import Compiled, runnable

if TYPE_CHECKING:
    from graphkiln.serving.gpu_models import GpuModel

_MOST_BINDINGS = 512
Draw = Callable[[], int]  # gives a call's random seed


class Binding(BoundCall[Array]):
    """A runner at one set of input shapes."""

    def __init__(self, model: Model, program: FrozenProgram, sizes: Mapping[str, int], draw: Draw) -> None:
        convention = on_arrays(model.results, host=model.host)
        if model.takes_seed:
            convention = convention._replace(draw_seed=lambda: np.array(draw(), np.int64))
        super().__init__(program.bind(sizes), convention)
        self.model, self.program, self.sizes = model, program, sizes
        known_outputs = () if program.program.has_late_outputs else model.results
        self.passed_bytes = sum(evaluate(node.tensor.nbytes, sizes) for node in (*model.inputs, *known_outputs))
        if (needed := self.bound.workspace_bytes + self.passed_bytes) > MEMORY_BYTES:
            raise MemoryError(f"These sizes need {needed:,} bytes, and the machine has {MEMORY_BYTES:,}.")


class Runner:
    """One compiled graph of a model, which it binds to each set of input shapes that it meets."""

    def __init__(self, compiled: Compiled, whole: Callable[[], Model | str], seeded: random.Random) -> None:
        """The compiled model may be an outline, and `whole` gives it with its nodes."""
        self.model, conditions, self.program = compiled
        self.signature, self._whole = Signature(self.model, conditions), whole
        self._reads_values = bool(self.model.deciding_inputs)
        self._draw = functools.partial((seeded if self.model.is_seeded else random).getrandbits, 63)
        self._bindings = BindingCache[Binding | str](_MOST_BINDINGS)

    @functools.cached_property
    def on_gpu(self) -> "Callable[[str], GpuModel]":
        from graphkiln.serving.gpu_models import gpu_models

        model = self._whole()
        assert isinstance(model, Model)
        return gpu_models(model, runnable(model)[0], self._draw)

    def binding_for(self, arrays: Sequence[Array]) -> Binding | str:
        """Gives the reason, if the graph does not hold for these inputs."""
        if self._reads_values and (reason := self.model.refusal(arrays)):
            return reason
        shapes = tuple([array.shape for array in arrays])
        if (found := self._bindings.get(shapes)) is None:
            try:
                found = Binding(self.model, self.program, self.signature.sizes_for(shapes), self._draw)
            except InputError as error:
                found = str(error)
            self._bindings.add(shapes, found)
        return found
