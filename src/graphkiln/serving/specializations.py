"""The compiled graphs of one model: a general one, and others for inputs that the general one is not valid for."""

import functools
import random
import threading
from collections import deque
from collections.abc import Sequence

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.driver import collector_paused
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.model import Model
from graphkiln.ir.interpreter import Array
from graphkiln.serving.runner import Binding, Runner
from graphkiln.serving.signature import fallback_for
from graphkiln.serving.sources import Importable

_MOST_SPECIAL_RUNNERS = 8
_MOST_REASONS = 64


class Specializations:
    """Finds the graph for a call's inputs, or compiles one. `general` is a graph, or the reason that there is none."""

    def __init__(self, source: Model | Importable, general: Model | str, threads: int | None) -> None:
        self._source, self._general = source, general
        self._runner = functools.partial(Runner, target=CpuTarget.with_threads(threads), seeded=random.Random(0))
        self.runners = [self._runner(general)] if isinstance(general, Model) else []
        self.compilations = len(self.runners)
        self.recompiles: deque[Fallback] = deque(maxlen=_MOST_REASONS)
        self.lock = threading.Lock()

    def _known_binding(self, arrays: Sequence[Array]) -> Binding | None:
        return next((x for runner in self.runners if isinstance(x := runner.binding_for(arrays), Binding)), None)

    def binding_for(self, arrays: Sequence[Array]) -> Binding:
        if binding := self._known_binding(arrays):
            return binding
        general = self.runners[:1] if isinstance(self._general, Model) else []
        complaint = str(general[0].binding_for(arrays)) if general else None
        with self.lock, collector_paused():
            if binding := self._known_binding(arrays):
                return binding
            try:
                source = self._source
                model = fallback_for(source, arrays) if isinstance(source, Model) else source.imported(arrays)
                assert isinstance(model, Model)
                runner = self._runner(model)
            except ModelError as error:
                inputs = zip(self._source.interface.inputs, arrays, strict=True)
                given = ", ".join(f"{port.name!r} of shape {list(array.shape)}" for port, array in inputs)
                raise InputError(complaint or f"The model cannot run on the inputs {given}: {error}.") from error
            if isinstance(found := runner.binding_for(arrays), str):
                raise InputError(found)
            self.runners = [*general, runner, *self.runners[len(general) :][: _MOST_SPECIAL_RUNNERS - 1]]
            if self.compilations:
                self.recompiles.append(Fallback("the model was compiled again", complaint or str(self._general)))
            self.compilations += 1
            return found
