"""What the `onnx` package knows of each op: its versions, and the function body that defines it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import checker, defs, helper, numpy_helper, shape_inference

from graphkiln.frontends.onnx.reader import ELEMENT_TYPES, Reader
from graphkiln.frontends.onnx.source import LocalFunction, Operation
from graphkiln.ir import GraphError, Node

NEWEST_OPSET = 29  # A later version of an op may mean something else.
Schema = Any


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, kind: str, opset: int) -> Schema | None:
    is_known = 0 < opset <= max(NEWEST_OPSET, defs.onnx_opset_version()) and defs.has(kind, opset, domain)
    return defs.get_schema(kind, opset, domain) if is_known else None


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def function_of(
    schema: Schema, operation: Operation, inputs: Sequence[Node | None], opset: int
) -> LocalFunction | None:
    """The body may depend on the operation's attributes and on the types of its inputs."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((known for known in versions if known <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in operation.attributes.items()
        }
        node = helper.make_node(operation.kind, operation.inputs, operation.outputs, **attributes)
        types = [_type_of(operand).SerializeToString() for operand in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except (shape_inference.InferenceError, checker.ValidationError, RuntimeError) as error:
            raise GraphError(str(error).rstrip(".")) from None
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        return None
    reader = Reader()
    given = {name: spec.default_value for name, spec in schema.attributes.items() if spec.default_value.type}
    function = reader.function(onnx.FunctionProto.FromString(body))
    return function._replace(defaults={name: reader.attribute(attribute) for name, attribute in given.items()})


def _type_of(value: Node | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)
