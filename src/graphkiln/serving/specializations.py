"""The compiled graphs of one model: a general one, and others for inputs that the general one is not valid for."""

import contextlib
import functools
import random
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.system import trim_heap
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import fallback_for
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import release_pages
from graphkiln.serving.outlines import Compiled, compiled, compiled_import
from graphkiln.serving.runner import Binding, Runner
from graphkiln.serving.sources import Importable

_MOST_SPECIAL_RUNNERS = 8
_MOST_REASONS = 64
_LARGE_WEIGHTS_BYTES = 16 << 20  # Beside less than this, the heap is not worth trimming.


class Specializations:
    """Finds the graph for a call's inputs, or compiles one. `general` is a graph, or the reason that there is none."""

    def __init__(self, source: Model | Importable, threads: int | None) -> None:
        self._source, self._target, self._seeded = source, CpuTarget.with_threads(threads), random.Random(0)
        self.general = self._compiled(source) if isinstance(source, Model) else self._imported(source, {})
        self.runners = [self.general] if isinstance(self.general, Runner) else []
        self.compilations = len(self.runners)
        self.recompiles: deque[Fallback] = deque(maxlen=_MOST_REASONS)
        self.lock = threading.Lock()

    def _runner(self, made: Compiled, whole: Callable[[], Model | str]) -> Runner:
        release_pages(made.model.weights)
        if sum(weight.nbytes for weight in made.model.weights) > _LARGE_WEIGHTS_BYTES:
            trim_heap()
        return Runner(made, whole, self._seeded)

    def _compiled(self, model: Model) -> Runner:
        return self._runner(compiled(model, self._target), lambda: model)

    def _imported(self, source: Importable, flags: Mapping[int, int]) -> Runner | str:
        made = compiled_import(source, flags, self._target)
        return made if isinstance(made, str) else self._runner(made, functools.partial(source.imported, None, flags))

    def _known_binding(self, arrays: Sequence[Array]) -> Binding | None:
        return next((x for runner in self.runners if isinstance(x := runner.binding_for(arrays), Binding)), None)

    def _new_runner(self, arrays: Sequence[Array]) -> Runner:
        """New values of flags first get the graph for typical sizes, which the cache has whatever the call's sizes."""
        if isinstance(source := self._source, Model):
            return self._compiled(fallback_for(source, arrays))
        if isinstance(self.general, Runner) and all(runner.model.refusal(arrays) for runner in self.runners):
            flags = {position: arrays[position].item() for position in self.general.model.deciding_inputs}
            with contextlib.suppress(ModelError):
                runner = self._imported(source, flags)
                if isinstance(runner, Runner) and isinstance(runner.binding_for(arrays), Binding):
                    return runner
        model = source.imported(arrays)
        assert isinstance(model, Model)
        return self._compiled(model)

    def binding_for(self, arrays: Sequence[Array]) -> Binding:
        if binding := self._known_binding(arrays):
            return binding
        general = self.runners[: isinstance(self.general, Runner)]
        closest = next((runner for runner in self.runners if not runner.model.refusal(arrays)), self.general)
        complaint = str(closest.binding_for(arrays)) if general and isinstance(closest, Runner) else None
        with self.lock, collector_paused():
            if binding := self._known_binding(arrays):
                return binding
            try:
                runner = self._new_runner(arrays)
            except ModelError as error:
                inputs = zip(self._source.interface.inputs, arrays, strict=True)
                given = ", ".join(f"{port.name!r} of shape {list(array.shape)}" for port, array in inputs)
                is_about_sizes = isinstance(closest, Runner) and not closest.model.refusal(arrays)
                problem = complaint if is_about_sizes else None
                raise InputError(problem or f"The model cannot run on the inputs {given}: {error}.") from error
            if isinstance(found := runner.binding_for(arrays), str):
                raise InputError(found)
            self.runners = [*general, runner, *self.runners[len(general) :][: _MOST_SPECIAL_RUNNERS - 1]]
            if self.compilations:
                self.recompiles.append(Fallback("the model was compiled again", complaint or str(self.general)))
            self.compilations += 1
            return found
