"""Where a generator's graphs come from: a model that is traced, or a file. A warm cache spares reading the file's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import Signature
from graphkiln.frontends.step_layout import StepLayout
from graphkiln.ir import GraphError
from graphkiln.runtime import cache
from graphkiln.runtime.calls import address_of
from graphkiln.serving.kiln.reader import KilnFile
from graphkiln.serving.kiln.safety import secured
from graphkiln.serving.outlines import OUTLINES, outline_of, outline_text, read_outline
from graphkiln.serving.precision import AtPrecision

Tracer = Callable[[bool, bool], Model | None]  # takes whether it is for several sequences, and for several tokens


class Step(NamedTuple):
    """One of the model's graphs."""

    outline: Model
    signature: Signature
    whole: Callable[[], Model]  # with its nodes, and its indices made safe
    name: str | None  # in the disk cache


class Steps:
    """Finds each step when it is first needed. With a `file`, the tracer gives that file's own graphs."""

    def __init__(self, tracer: Tracer, layout: StepLayout, file: KilnFile | None = None) -> None:
        self.traced, self.layout, self._file = functools.cache(tracer), layout, file
        self._secured = functools.cache(self._checked)
        self._steps: dict[tuple[bool, bool], Step | None] = {}

    @staticmethod
    def saved(file: KilnFile, max_length: int | None) -> "Steps":
        """Tells the file's graphs by the sizes that they leave free."""

        def find(is_batched: bool, is_prompt: bool) -> Model | None:
            def fits(candidate: Model) -> bool:
                return [size != 1 for ids in candidate.inputs[:1] for size in ids.shape] == [is_batched, is_prompt]

            return file.model if fits(file.model) else next(filter(fits, file.model.fallbacks()), None)

        layout = StepLayout.of(file.interface.metadata)
        return Steps(find, layout._replace(max_length=max_length or layout.max_length), file)

    def narrowed(self, precision: str) -> "Steps":
        narrower: list[AtPrecision] = []

        def narrowed(is_batched: bool, is_prompt: bool) -> Model | None:
            if not (model := self.traced(is_batched, is_prompt)):
                return None
            narrower[:] = narrower or [AtPrecision(model, precision, is_fine=True)]
            return narrower[0].narrowed(model)

        return Steps(narrowed, self.layout)

    def _checked(self, kind: tuple[bool, bool]) -> Model:
        """Its conditions include those that its bounds checks add."""
        model, first = self.traced(*kind), self._steps.get((False, False))
        assert model
        if model.takes_seed:
            raise ModelError("the model draws random numbers of its own")
        try:
            self.layout.require_step(model, first.outline if first else model)
            graph, conditions = secured(model.graph)
            Signature(model, conditions)
        except GraphError as error:
            raise ModelError(f"the graph is not sound: {error}") from None
        return dataclasses.replace(model, graph=graph, conditions=(*model.conditions, *conditions))

    def _outline(self, kind: tuple[bool, bool], name: str | None) -> Model | None:
        if self._file and name and (entry := cache.read(OUTLINES, name)) is not None:
            return _saved_outline(entry, self._file) if entry else None
        outline = outline_of(self._secured(kind)) if self.traced(*kind) else None
        if self._file and name:
            cache.write(OUTLINES, name, _saved_text(outline, self._file) if outline else b"")
        return outline

    def get(self, is_batched: bool, is_prompt: bool) -> Step | None:
        if (kind := (is_batched, is_prompt)) not in self._steps:
            name = cache.cache_key(self._file.digest, repr(kind)) if self._file else None
            outline, whole = self._outline(kind, name), functools.partial(self._secured, kind)
            self._steps[kind] = Step(outline, Signature(outline, ()), whole, name) if outline else None
        return self._steps[kind]


def _saved_text(outline: Model, file: KilnFile) -> bytes:
    numbers = {(address_of(extent), extent.nbytes): number for number, extent in enumerate(file.extents)}
    return outline_text(outline, [numbers[address_of(weight), weight.nbytes] for weight in outline.weights])


def _saved_outline(text: bytes, file: KilnFile) -> Model:
    outline = read_outline(text, file.interface, file.extents)
    pairs = zip(outline.weights, outline.weight_nodes, strict=True)
    return dataclasses.replace(
        outline, weights=tuple(x.view(node.dtype.storage).reshape(node.shape) for x, node in pairs)
    )
