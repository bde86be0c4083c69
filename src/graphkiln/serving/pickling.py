"""A session's model as plain data and NumPy arrays, for its pickle. It names no folder of the author's.

There are three formats. "onnx" is the ONNX graph, which is imported again for new sizes. "kiln" is the manifest and the
tensors of a `.kiln` file, with host ops. "ir" is the IR's JSON, for the few graphs that a manifest cannot describe.
"""

import dataclasses
import functools
from typing import Any

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Condition, Interface, Model, OptionalPort, Port
from graphkiln.frontends.onnx.source import Block, LocalFunction, Operation, Reference, Source
from graphkiln.ir import DType
from graphkiln.ir.ops.collectives import HOSTED
from graphkiln.ir.ops.control import all_nodes
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.serving.kiln.privacy import portable_interface, portable_model
from graphkiln.serving.kiln.reader import described_model
from graphkiln.serving.kiln.writer import describe_model
from graphkiln.serving.precision import AtPrecision, at_precision
from graphkiln.serving.sources import Importable, on_disk


def state_of(source: Model | Importable) -> dict[str, Any]:
    """Weights wider than the precision are kept only if the model may be imported again."""
    original, precision = (source.original, source.precision) if isinstance(source, AtPrecision) else (source, None)
    if not isinstance(original, Model):
        return {"format": "onnx", "precision": precision, **_onnx_state(original)}
    narrowed = source if isinstance(source, Model) else source.imported(None)
    assert isinstance(narrowed, Model)
    model = portable_model(narrowed)
    try:
        manifest, tensors, problem = describe_model(model, allows_host_ops=True)
    except ModelError as error:
        problem = error
    if not problem:
        return {"format": "kiln", "manifest": manifest, "tensors": tensors}
    graphs = [
        (to_json((variant.graph, variant.conditions)), _plain_interface(variant.interface), variant.weights)
        for variant in (model, *model.fallbacks())
    ]
    return {"format": "ir", "graphs": graphs, "precision": model.precision, "states": model.states}


def source_of(state: dict[str, Any]) -> Model | Importable:
    if state["format"] == "onnx":
        return at_precision(_onnx_model(state), state["precision"])
    if state["format"] == "kiln":
        return _with_host(on_disk(described_model(state["manifest"], state["tensors"], allows_host_ops=True)))
    usual, *fallbacks = (_ir_model(state, *graph) for graph in state["graphs"])
    return _with_host(on_disk(dataclasses.replace(usual, fallbacks=functools.partial(tuple, fallbacks))))


def _with_host(model: Model) -> Model:
    """Only a model with host ops needs PyTorch."""
    changes: dict[str, Any] = {"fallbacks": lambda: map(_with_host, model.fallbacks())}
    if any(node.op in HOSTED for node in all_nodes(model.graph)):
        from graphkiln.frontends.torch.tracing.host import run_host_op

        changes["host"] = run_host_op
    return dataclasses.replace(model, **changes)


def _ir_model(state: dict[str, Any], text: str, interface: Any, weights: Any) -> Model:
    graph, conditions = from_json(text)
    model = Model(graph, _interface(*interface), weights, tuple(map(Condition._make, conditions)))
    return dataclasses.replace(model, precision=state["precision"], states=state.get("states", ()))


def _plain_interface(interface: Interface) -> Any:
    inputs, outputs = ([(port.name, port.dtype.value, port.shape) for port in ports] for ports in interface[:2])
    return inputs, outputs, interface.metadata


def _interface(inputs: Any, outputs: Any, metadata: dict[str, str]) -> Interface:
    ports = (tuple(Port(name, DType(dtype), shape) for name, dtype, shape in side) for side in (inputs, outputs))
    return Interface(next(ports), next(ports), metadata)


def _onnx_state(model: Any) -> dict[str, Any]:
    main, interface, opsets, functions, optional, about = model.source
    return {
        "graph": _plain(main),
        "interface": _plain_interface(portable_interface(interface)),
        "opsets": opsets,
        "optional": [(port.name, port.dtype.value, port.shape) for port in optional],
        "about": {name: value for name, value in about.items() if "description" not in name},
        "functions": {name: (_plain(body), _plain(defaults), own) for name, (body, defaults, own) in functions.items()},
    }


def _onnx_model(state: dict[str, Any]) -> Importable:
    from graphkiln.frontends.onnx.model import OnnxModel
    from graphkiln.frontends.onnx.weights import spill_weights

    functions = {name: LocalFunction(*map(_parsed, parts)) for name, parts in state["functions"].items()}
    main, interface = _parsed(state["graph"]), _interface(*state["interface"])
    optional = tuple(
        (Port if name in main.initializers else OptionalPort)(name, DType(dtype), shape)
        for name, dtype, shape in state.get("optional", ())
    )
    spill_weights(source := Source(main, interface, state["opsets"], functions, optional, state.get("about", {})))
    return OnnxModel(source)


def _plain(value: Any) -> Any:
    """For a graph, a table of attributes or one's value. No other value of an attribute is a tuple."""
    match value:
        case Block(inputs, outputs, operations, initializers):
            return (
                "graph",
                inputs,
                outputs,
                [(*node[:-1], _plain(node.attributes)) for node in operations],
                initializers,
            )
        case Reference(name):
            return "reference", name
        case dict():
            return {name: _plain(attribute) for name, attribute in value.items()}
    return value


def _parsed(value: Any) -> Any:
    match value:
        case tuple(("graph", inputs, outputs, nodes, initializers)):
            operations = tuple(Operation._make((*fields, _parsed(attributes))) for *fields, attributes in nodes)
            return Block(inputs, outputs, operations, initializers)
        case tuple(("reference", name)):
            return Reference(name)
        case dict():
            return {name: _parsed(attribute) for name, attribute in value.items()}
    return value
