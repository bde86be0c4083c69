"""Caches the import of a model, so that a warm open builds no graph.

An entry holds an outline, which is the model without its nodes, and names the cached plans that compute it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.compiler.stages import may_read_cache
from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Condition, Model, Premise
from graphkiln.frontends.signature import Signature
from graphkiln.ir import Graph, GraphError, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.runtime import cache
from graphkiln.serving.kiln.safety import secured
from graphkiln.serving.sources import Importable

_OUTLINES = "outlines"


class Compiled(NamedTuple):
    """The model may be an outline. `conditions` are those that its bounds checks add."""

    model: Model
    conditions: Sequence[Condition]
    program: FrozenProgram


def compiled(model: Model, target: CpuTarget) -> Compiled:
    try:
        graph, conditions = secured(model.graph)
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
    if (entry := cache.read(_OUTLINES, key)) and (found := _restored(entry, source, arrays, target)):
        return found
    if isinstance(model := source.imported(None, flags), str):
        return model
    _, conditions, program = compiled(model, target)
    results = [ops.constant(0, output.dtype, output.shape) for output in model.graph.outputs]
    outline, numbers = Graph(model.graph.parameters, results), {id(array): n for n, array in enumerate(arrays)}
    weights = [numbers[id(weight)] for weight in model.weights]
    header = to_json((outline, weights, model.conditions, model.premises, model.is_seeded, conditions))
    cache.write(_OUTLINES, key, b"\n".join([header.encode(), program.recipe()]))
    return Compiled(dataclasses.replace(model, graph=outline, fallbacks=tuple), conditions, program)


def _restored(entry: bytes, source: Importable, arrays: Sequence[Array], target: CpuTarget) -> Compiled | None:
    """None if the cache has lost a plan."""
    header, _, recipe = entry.partition(b"\n")
    outline, numbers, conditions, premises, is_seeded, added = from_json(header.decode())
    model = Model(outline, source.interface, tuple(arrays[n] for n in numbers), tuple(map(Condition._make, conditions)))
    model = dataclasses.replace(model, premises=tuple(map(Premise._make, premises)), is_seeded=is_seeded)
    weights = dict(zip(model.weight_nodes, model.weights, strict=True))
    program = FrozenProgram.restored(recipe, outline, weights, target)
    return Compiled(model, list(map(Condition._make, added)), program) if program else None
