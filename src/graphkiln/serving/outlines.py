"""Compiles a model through a cache of its own, so that a warm open neither checks nor splits a graph, nor imports one.

An entry names the cached plans that compute the model. For an import it also holds an outline, which is the model
without its nodes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.compiler.stages import may_read_cache
from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Condition, Interface, Model, Premise
from graphkiln.frontends.signature import Signature
from graphkiln.ir import Graph, GraphError, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.passes.state import with_state
from graphkiln.runtime import cache
from graphkiln.serving.kiln.safety import secured
from graphkiln.serving.sources import Importable

OUTLINES = "outlines"


class Compiled(NamedTuple):
    """The model may be an outline. `conditions` are those that its bounds checks add."""

    model: Model
    conditions: Sequence[Condition]
    program: FrozenProgram


def compiled(model: Model, target: CpuTarget) -> Compiled:
    if not may_read_cache(target):
        return _compiled_anew(model, target)
    counts = len(model.inputs), len(model.states), len(model.weights)
    key = cache.cache_key(repr((target, counts)), to_json((model.graph, model.conditions)))
    if (entry := cache.read(OUTLINES, key)) and (found := _restored(entry, model, target)):
        return found
    cache.write(OUTLINES, key, _entry(made := _compiled_anew(model, target)))
    return made


def _entry(made: Compiled) -> bytes:
    return b"\n".join([to_json(made.conditions).encode(), made.program.recipe()])


def _restored(entry: bytes, model: Model, target: CpuTarget) -> Compiled | None:
    """None if the cache has lost a plan."""
    conditions, _, recipe = entry.partition(b"\n")
    weights = dict(zip(model.weight_nodes, model.weights, strict=True))
    program = FrozenProgram.restored(recipe, model.graph, weights, target)
    return Compiled(model, list(map(Condition._make, from_json(conditions.decode()))), program) if program else None


def runnable(model: Model) -> tuple[Graph, list[Condition]]:
    """Its graph with bounds checks and with its state as refs, and the conditions that those checks add."""
    graph, conditions = secured(model.graph)
    if model.states:
        results, following = graph.outputs[: len(model.results)], graph.outputs[len(model.results) :]
        states = dict(zip(model.inputs[-len(following) :], following, strict=True))
        graph = with_state(Graph(graph.parameters, results, graph.effects), states)
    return graph, conditions


def _compiled_anew(model: Model, target: CpuTarget) -> Compiled:
    try:
        graph, conditions = runnable(model)
        Signature(model, conditions)
    except GraphError as error:
        raise ModelError(f"the graph is not sound: {error}") from None
    weights = dict(zip(model.weight_nodes, model.weights, strict=True))
    return Compiled(model, conditions, FrozenProgram(graph, weights, target))


def compiled_import(source: Importable, flags: Mapping[int, int], target: CpuTarget) -> Compiled | str:
    """The graph for typical sizes and these flags, or the reason that it needs an example."""
    if not may_read_cache(target) or not (fingerprint := source.fingerprint()):
        return model if isinstance(model := source.imported(None, flags), str) else compiled(model, target)
    digest, arrays = fingerprint
    key = cache.cache_key(repr((target, sorted(flags.items()))), digest)
    header, _, entry = (cache.read(OUTLINES, key) or b"").partition(b"\n")
    if entry and (found := _restored(entry, read_outline(header, source.interface, arrays), target)):
        return found
    if isinstance(model := source.imported(None, flags), str):
        return model
    made = _compiled_anew(model, target)
    outline = outline_of(model)
    numbers = {id(array): number for number, array in enumerate(arrays)}
    header = outline_text(outline, [numbers[id(weight)] for weight in model.weights])
    cache.write(OUTLINES, key, b"\n".join([header, _entry(made)]))
    return made._replace(model=outline)


def outline_of(model: Model) -> Model:
    results = [ops.constant(0, output.dtype, output.shape) for output in model.graph.outputs]
    return dataclasses.replace(model, graph=Graph(model.graph.parameters, results), fallbacks=tuple, variants=tuple)


def outline_text(outline: Model, weights: Sequence[int]) -> bytes:
    """One line. `weights` numbers them among arrays that the reader has."""
    return to_json((outline.graph, weights, outline.conditions, outline.premises, outline.is_seeded)).encode()


def read_outline(text: bytes, interface: Interface, arrays: Sequence[Array]) -> Model:
    graph, numbers, conditions, premises, is_seeded = from_json(text.decode())
    model = Model(graph, interface, tuple(arrays[n] for n in numbers), tuple(map(Condition._make, conditions)))
    return dataclasses.replace(model, premises=tuple(map(Premise._make, premises)), is_seeded=is_seeded)
