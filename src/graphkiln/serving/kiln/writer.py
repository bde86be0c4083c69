"""Serialises a model as a `.kiln` file's manifest and tensors."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Model, OptionalPort, Port, is_blank
from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.interpreter import Array, run_node
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import LOOP, READ_SIZE, SWITCH, all_nodes
from graphkiln.ir.ops.effects import CHECK, CHECKPOINT, HOST, UPDATE_STATE
from graphkiln.ir.ops.maps import RECOMPUTE
from graphkiln.ir.ops.reductions import SEGMENT_REDUCE
from graphkiln.ir.ops.regions import COMPOSITE, ITEM
from graphkiln.ir.ops.sources import LITERAL, PARAMETER
from graphkiln.ir.symbolic import Atom, Expr, Size, Symbol
from graphkiln.runtime.files import saving
from graphkiln.serving.kiln.container import write_container
from graphkiln.serving.kiln.opset import FIRST_OPSETS, OPSET, PRIMITIVES, described_layer
from graphkiln.serving.kiln.reader import described_model


def save_model(model: Model, path: Path, producer: str) -> None:
    if hosted := sorted({x.attrs.get("name", x.op.name) for x in all_nodes(model.graph) if x.op in HOSTED}):
        raise ModelError(f"The model cannot be saved, since these ops run through PyTorch: {', '.join(hosted)}.")
    manifest, tensors, problem = describe_model(model)
    if problem:
        warnings.warn(f"{path} will refuse some sizes that the session takes: {problem}.", stacklevel=4)
    with saving(path) as file:
        write_container(file, manifest | {"producer": producer}, tensors)


def describe_model(
    model: Model, allows_host_ops: bool = False
) -> tuple[dict[str, Any], list[Array], ModelError | None]:
    """The manifest, the bytes of each tensor, and why the graphs for some unusual sizes are left out, if any are."""
    arrays = list(model.weights)
    writers = [_Writer(arrays)]
    manifest = {
        "opset": OPSET,
        **({"precision": model.precision} if model.precision else {}),
        "metadata": model.interface.metadata,
        "inputs": list(map(_port, model.interface.inputs)),
        "outputs": list(map(_port, model.interface.outputs)),
        "weights": len(model.weights),
        **writers[0].model(model),
    }
    if model.states:
        manifest["states"] = [None if is_blank(state) else writers[0].extents([state])[0] for state in model.states]
    tensors = list(map(_bytes_of, arrays))
    try:
        described_model(manifest, tensors, allows_host_ops)  # Better now than on the machine that serves it.
    except ModelError as error:
        raise ModelError(f"The model cannot be saved, since it would not open again: {error}.") from error

    def further(other: Model) -> dict[str, Any]:
        writers.append(writer := _Writer(arrays))
        described = {"weights": writer.extents(other.weights), **writer.model(other)}
        tensors.extend(map(_bytes_of, arrays[len(tensors) :]))
        return described

    fallbacks, problem = [], None
    try:
        for described in map(further, model.fallbacks()):
            list(described_model(manifest | {"fallbacks": [described]}, tensors, allows_host_ops).fallbacks())
            fallbacks.append(described)
    except ModelError as error:
        problem = error
    if model.optional:
        manifest["optional"] = [_port(x) | {"has_default": not isinstance(x, OptionalPort)} for x in model.optional]
        manifest["variants"] = [
            further(x) | {"inputs": [*map(_port, x.interface.inputs)], "fallbacks": [*map(further, x.fallbacks())]}
            for x in model.variants()
        ]
        for variant in described_model(manifest, tensors, allows_host_ops).variants():
            list(variant.fallbacks())
    manifest["opset"] = max(writer.opset for writer in writers)  # The lowest that will do opens in most releases.
    return manifest | {"fallbacks": fallbacks} if fallbacks else manifest, tensors, problem


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _port(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": port.dtype.value, "shape": port.shape}


class _Writer:
    """Describes one graph, and adds to `tensors` those that it needs."""

    def __init__(self, tensors: list[Array]) -> None:
        self.tensors, self.opset = tensors, 1
        self.sizes: list[list[Any]] = []
        self._entries: dict[Any, dict[str, int]] = {}

    def model(self, model: Model) -> dict[str, Any]:
        conditions = [{"slack": self.value(slack), "reason": reason} for slack, reason in model.conditions]
        self.opset = 3 if model.states else 2 if model.premises else 1  # A reader must not ignore these.
        guards = {"conditions": conditions, "premises": list(map(list, model.premises)), "seeded": model.is_seeded}
        return {**guards, "graph": self.graph(model.graph), "sizes": self.sizes}

    def extents(self, weights: Sequence[Array]) -> list[int]:
        known = set(map(id, self.tensors))
        self.tensors += [weight for weight in weights if id(weight) not in known]
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        return [numbers[id(weight)] for weight in weights]

    def value(self, value: Any) -> Any:
        match value:
            case tuple() | list():
                return list(map(self.value, value))
            case float():
                return value.hex()
            case DType():
                return value.value
            case Tensor():
                return {"dtype": value.dtype.value, "shape": self.value(value.shape)}
            case Expr():
                return self._size(value)
            case Graph():
                return self.graph(value)
        return value

    def _entry(self, key: Any, *parts: Any) -> dict[str, int]:
        if key not in self._entries:
            self._entries[key] = {"size": len(self.sizes)}
            self.sizes.append(list(parts))
        return self._entries[key]

    def _size(self, size: Expr) -> dict[str, int]:
        def term(atoms: tuple[Atom, ...], factor: int) -> Size | dict[str, int]:
            parts = [*[factor] * (factor != 1 or not atoms), *map(self._atom, atoms)]
            only: Any = parts[0] if len(parts) == 1 else self._entry((atoms, factor), "*", *parts)
            return only  # type: ignore[no-any-return]

        if size not in self._entries:
            terms: list[Any] = [term(*pair) for pair in size.terms]
            self._entries[size] = terms[0] if len(terms) == 1 else self._entry(size, "+", *terms)
        return self._entries[size]

    def _atom(self, atom: Atom) -> dict[str, int]:
        if not isinstance(atom, Symbol):
            return self._entry(atom, atom.function, *self.value((atom.left, atom.right)))
        if atom.name.startswith("@"):
            return self._entry(atom, "axis", int(atom.name[1:]))
        return self._entry(atom, "symbol", atom.low, atom.hint)

    def graph(self, graph: Graph) -> dict[str, Any]:
        body = _Body(self, len(graph.parameters))
        outputs = body.add(graph, range(len(graph.parameters)), None)
        parameters = [self.value(parameter.type) for parameter in graph.parameters]
        return {"parameters": parameters, "nodes": body.nodes, "outputs": outputs}


class _Body:
    """One graph's nodes. Its values are numbered: the parameters, then each node's results."""

    def __init__(self, writer: _Writer, parameters: int) -> None:
        self.nodes: list[dict[str, Any]] = []
        self._writer, self._count = writer, parameters

    def add(self, graph: Graph, arguments: Sequence[int], source: str | None) -> list[int]:
        numbers: dict[Node, Any] = dict(zip(graph.parameters, arguments, strict=True))
        for node in graph.nodes:
            if node.op is ITEM:
                numbers[node] = numbers[node.inputs[0]][node.attrs["position"]]
            elif node.op is RECOMPUTE:
                numbers[node] = numbers[node.inputs[0]]
            elif node.op is COMPOSITE and not described_layer(node):
                numbers[node] = self.add(node.attrs["body"], [numbers[operand] for operand in node.inputs], node.source)
            elif node.op not in (PARAMETER, UPDATE_STATE, CHECKPOINT):
                name, operands, attributes = self._described(node)
                types = node.type if isinstance(node.type, tuple) else (node.type,)
                results = self._append(name, [numbers[x] for x in operands], attributes, types, node.source or source)
                numbers[node] = results if isinstance(node.type, tuple) else results[0]
        return [numbers[output] for output in graph.outputs]

    def _append(self, name: str, inputs: list[int], attributes: Any, types: Any, source: str | None) -> list[Any]:
        """A token has no number: the order of the nodes says all that tokens do."""
        self._writer.opset = max(self._writer.opset, FIRST_OPSETS.get(name, 1))
        tensors = [kind for kind in types if isinstance(kind, Tensor)]
        node = {"op": name, "inputs": inputs, "results": self._writer.value(tensors), "source": source}
        self.nodes.append(node | {"attributes": {key: self._writer.value(value) for key, value in attributes.items()}})
        self._count += len(tensors)
        return [*[None] * (len(types) - len(tensors)), *range(self._count - len(tensors), self._count)]

    def _described(self, node: Node) -> tuple[str, Sequence[Node], dict[str, Any]]:
        name, attrs = node.op.name, node.attrs

        def picked(names: str) -> dict[str, Any]:
            return {name: attrs[name] for name in names.split()}

        if name in PRIMITIVES and attrs.keys() == PRIMITIVES[name].attributes.keys():
            return name, node.inputs, dict(attrs)
        if node.op is COMPOSITE and (layer := described_layer(node)):
            return attrs["name"], *layer
        if node.op is SEGMENT_REDUCE:
            return "scatter_reduce", (node.inputs[0], node.inputs[1].inputs[0]), picked("combiner count")
        if node.op is LITERAL:
            self._writer.tensors.append(run_node(node, [], {}))
            return "literal", (), {"extent": len(self._writer.tensors) - 1}
        if node.op is CHECK:
            return "check", node.inputs, picked("error message")
        if node.op is HOST:
            return "host", node.inputs[1:], picked("name call sizes")
        if node.op is READ_SIZE:
            return "read_size", node.inputs[1:], picked("defines")
        if node.op is SWITCH:
            return "switch", node.inputs[1:], {"branches": attrs["regions"], **picked("defines")}
        if node.op is LOOP:
            settings = picked("carries sequences trips conditional reverse defines")
            return "loop", node.inputs[1:], {"body": attrs["regions"][0], **settings}
        raise ModelError(f"The model cannot be saved, since the format has no op for {name} (at {node.source}).")
