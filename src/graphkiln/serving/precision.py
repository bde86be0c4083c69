"""`precision=` for sessions: weight quantisation, or conversion to bfloat16, as a model is opened."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.compiler.driver import compile_program
from graphkiln.compiler.shared_weights import recipe_of
from graphkiln.frontends.model import Interface, Model, Port
from graphkiln.frontends.signature import fallback_for
from graphkiln.ir import Graph, Node
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.passes.weights.narrowing import PRECISIONS, narrow_weights
from graphkiln.runtime.calls import address_of, on_arrays, run_unobserved
from graphkiln.runtime.files import release_pages, spilled
from graphkiln.serving.sources import Importable


def require_known(precision: object) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be None or one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}")


def at_precision(source: Model | Importable, precision: str | None) -> Model | Importable:
    own = source.precision if isinstance(source, Model) else None
    if precision is None or precision == own:
        return source
    if own:
        raise ValueError(f"The file holds {own} weights. Make {precision} ones from the original model.")
    return AtPrecision(source, precision)


class AtPrecision:
    """Narrows each graph of a model as it is needed. The graphs share their narrow weights."""

    def __init__(self, original: Model | Importable, precision: str, is_fine: bool = False) -> None:
        self.original, self.precision, self._is_fine = original, precision, is_fine
        # By each one's recipe and the identities of its sources, which the entry keeps alive.
        self._weights: dict[str, tuple[Array, list[Array]]] = {}

    @property
    def interface(self) -> Interface:
        return self.original.interface

    @property
    def optional(self) -> tuple[Port, ...]:
        return self.original.optional

    @property
    def states(self) -> tuple[Array, ...]:
        return self.original.states if isinstance(self.original, Model) else ()

    @property
    def about(self) -> Mapping[str, Any]:
        return {} if isinstance(self.original, Model) else self.original.about

    def taking(self, names: Collection[str]) -> Importable:
        variant = AtPrecision(self.original.taking(names), self.precision)
        variant._weights = self._weights
        return variant

    def fingerprint(self) -> None:
        """Its weights are made from its graphs."""

    def imported(self, examples: Sequence[Array] | None, flags: Mapping[int, int] = {}) -> Model | str:
        if isinstance(original := self.original, Model):
            return self.narrowed(original if examples is None else fallback_for(original, examples))
        model = original.imported(examples, flags)
        return model if isinstance(model, str) else self.narrowed(model)

    def narrowed(self, model: Model) -> Model:
        make, graph = narrow_weights(model.graph, model.weight_nodes, self.precision, self._is_fine)
        weights = self._made(make, dict(zip(model.weight_nodes, model.weights, strict=True)))
        release_pages(model.weights)
        fallbacks, variants = (functools.partial(self._each_narrowed, x) for x in (model.fallbacks, model.variants))
        return dataclasses.replace(
            model, graph=graph, weights=weights, fallbacks=fallbacks, variants=variants, precision=self.precision
        )

    def _each_narrowed(self, models: Callable[[], Iterable[Model]]) -> Iterator[Model]:
        return map(self.narrowed, models())

    def _made(self, make: Graph, arrays: dict[Node, Array]) -> tuple[Array, ...]:
        addresses = {node: address_of(array) for node, array in arrays.items()}
        keys = {value: recipe_of(value, addresses) for value in make.outputs if value.op is not PARAMETER}
        if missing := [value for value, key in keys.items() if key not in self._weights]:
            given = [np.require(arrays[weight], requirements="C") for weight in make.parameters]
            results = run_unobserved(
                compile_program(Graph(make.parameters, missing)).bind({}), on_arrays(missing), given
            )
            kept, results = list(arrays.values()), list(spilled(results))
            self._weights |= {keys[value]: (result, kept) for value, result in zip(missing, results, strict=True)}
        return tuple(self._weights[keys[value]][0] if value in keys else arrays[value] for value in make.outputs)
