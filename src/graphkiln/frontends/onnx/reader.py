"""Reads ONNX's protocol buffers, and the external data that they name."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.limits import DEEPEST_NESTING, MOST_NODES, require_tame
from graphkiln.frontends.model import Interface, OptionalPort, Port
from graphkiln.frontends.onnx.folding import LARGEST_FOLDED
from graphkiln.frontends.onnx.ordering import in_execution_order
from graphkiln.frontends.onnx.session_options import Overrides, overrides_in
from graphkiln.frontends.onnx.source import Block, LocalFunction, Operation, Reference, Source
from graphkiln.frontends.onnx.wire_format import without_weights
from graphkiln.ir import DType, GraphError
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import mapped

LARGEST_FILE = (1 << 31) - 1  # protobuf's own limit
_FIRST_WITH_DEFAULTS = 4  # Before this IR version, every initializer had to be listed as an input.
_ABOUT = "producer_name", "graph_name", "domain", "description", "graph_description"
FOUR_BITS = "graphkiln", "FourBits"  # the op that stands for an initializer of int4 or uint4, whose bytes it takes
ELEMENT_TYPES = {dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType}
_DTYPES: dict[int, DType] = {number: dtype for dtype, number in ELEMENT_TYPES.items()}


def dtype_of(element_type: int) -> DType:
    if element_type not in _DTYPES:
        is_defined = element_type in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(element_type) if is_defined else element_type
        raise GraphError(f"the element type {name} is not supported")
    return _DTYPES[element_type]


def read_source(model: Path | bytes, options: Any = None) -> Source:
    """`options` are ONNX Runtime's `SessionOptions`."""
    if len(data := model if isinstance(model, bytes) else mapped(model)) > LARGEST_FILE:
        raise ModelError("an ONNX file holds at most 2 GiB; larger weights belong in external data")
    rest, weights = without_weights(memoryview(data))
    try:
        proto = onnx.ModelProto.FromString(rest)
    except DecodeError:
        causes = f"it is damaged or cut short, or its graphs are nested deeper than the limit of {DEEPEST_NESTING}"
        raise ModelError(f"this is neither a .kiln file nor an ONNX model, or {causes}") from None
    if not proto.graph.output or not proto.opset_import:
        raise ModelError("this is not a whole ONNX model: it has no outputs, or names no opset")
    reader, graph = Reader(None if isinstance(model, bytes) else model), proto.graph
    overrides = overrides_in(options, graph, isinstance(model, Path)) if options else Overrides({}, {})
    initialized = {tensor.name for tensor in graph.initializer}
    main = reader.block(graph, 0, weights, overrides.initializers)
    given = [_sized(_port(info, "input"), overrides.shapes) for info in graph.input if info.name not in initialized]
    if len({port.name for port in given}) < len(given):
        raise ModelError("two inputs have one name")
    inputs, optional = ([port for port in given if type(port) is kind] for kind in (Port, OptionalPort))
    names = tuple(port.name for port in (*inputs, *optional))
    if proto.ir_version >= _FIRST_WITH_DEFAULTS:
        optional += [
            _port(info, "input") for info in graph.input if info.name in initialized & main.initializers.keys()
        ]
    metadata = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    texts = proto.producer_name, graph.name, proto.domain, proto.doc_string, graph.doc_string
    return Source(
        main._replace(inputs=names),
        Interface(tuple(inputs), tuple(_port(info, "output") for info in graph.output), metadata),
        _opsets(proto.opset_import),
        {(_domain(local.domain), local.name, local.overload): reader.function(local) for local in proto.functions},
        tuple(optional),
        dict(zip(_ABOUT, map(_text, texts), strict=True), version=proto.model_version),
    )


def _sized(port: Port, shapes: Mapping[str, Sequence[Any]]) -> Port:
    pairs = zip(port.shape or (), shapes.get(port.name, port.shape or ()), strict=True)
    return port._replace(shape=port.shape and [new if isinstance(new, int) and new >= 0 else old for old, new in pairs])


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in imports}


def _port(value: onnx.ValueInfoProto, role: str) -> Port:
    try:
        is_optional = role == "input" and value.type.HasField("optional_type")
        kind = value.type.optional_type.elem_type if is_optional else value.type
        if not kind.HasField("tensor_type"):
            raise GraphError("it is not declared as a tensor, and a session takes and gives only tensors")
        tensor = kind.tensor_type
        shape = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param) or None
            for dim in tensor.shape.dim
        ]
        require_tame(tuple(size if isinstance(size, int) else 1 for size in shape))
        fields = _text(value.name), dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None
        return OptionalPort(*fields) if is_optional else Port(*fields)
    except GraphError as error:
        raise ModelError(f"{role} {value.name!r:.80}: {error}") from None


def _as_bytes(tensor: TensorProto) -> Operation:
    """Makes a tensor of 4-bit integers the vector of its bytes, and gives the op that restores it."""
    name, attributes = tensor.name, {"shape": list(tensor.dims), "is_signed": int(tensor.data_type == TensorProto.INT4)}
    tensor.name, tensor.data_type, tensor.dims[:] = (
        f"{name} (bytes)",
        TensorProto.UINT8,
        [-(-math.prod(tensor.dims) // 2)],
    )
    return Operation(*FOUR_BITS, "", name, (tensor.name,), (name,), attributes)


class Reader:
    """Converts protobuf messages to plain data. External data needs `path`, the model's file."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._operations = 0
        self._files: dict[Path, Any] = {}  # snapshots of external data

    def block(
        self,
        graph: onnx.GraphProto,
        depth: int,
        raw_data: Sequence[memoryview | None] = (),
        given: Mapping[str, Array] = {},
    ) -> Block:
        if depth > DEEPEST_NESTING:
            raise ModelError(f"graphs are nested deeper than the limit of {DEEPEST_NESTING}")
        if graph.sparse_initializer:
            raise ModelError("sparse initializers are not supported")
        initializers, unpackings = {}, []
        for tensor, raw in zip_longest(graph.initializer, raw_data):
            if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
                unpackings.append(_as_bytes(tensor))
            if (array := given.get(tensor.name)) is None:
                array = self._array(tensor, raw)
            elif (array.dtype, array.shape) != (dtype_of(tensor.data_type).numpy, tuple(tensor.dims)):
                raise ModelError(f"the initializer that was added for {tensor.name!r:.80} has another dtype or shape")
            initializers[tensor.name] = array
        inputs, outputs = (tuple(info.name for info in side) for side in (graph.input, graph.output))
        return Block(
            inputs, outputs, in_execution_order((*unpackings, *self._operations_of(graph, depth))), initializers
        )

    def function(self, function: onnx.FunctionProto) -> LocalFunction:
        body = Block(
            tuple(function.input), tuple(function.output), in_execution_order(self._operations_of(function, 0)), {}
        )
        defaults = {attribute.name: self.attribute(attribute) for attribute in function.attribute_proto}
        return LocalFunction(body, defaults, _opsets(function.opset_import))

    def _operations_of(self, owner: onnx.GraphProto | onnx.FunctionProto, depth: int) -> tuple[Operation, ...]:
        self._operations += len(owner.node)
        if self._operations > MOST_NODES:
            raise ModelError(f"the model has more nodes than the limit of {MOST_NODES:,}")
        return tuple(
            Operation(
                _domain(node.domain),
                _text(node.op_type),
                node.overload,
                _text(node.name),
                tuple(node.input),
                tuple(node.output),
                {_text(attribute.name): self.attribute(attribute, depth) for attribute in node.attribute},
            )
            for node in owner.node
        )

    def attribute(self, attribute: AttributeProto, depth: int = 0) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        match attribute.type:
            case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.INTS | AttributeProto.FLOATS:
                return helper.get_attribute_value(attribute)
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.STRINGS:
                return list(map(_text, attribute.strings))
            case AttributeProto.TENSOR:
                return self._array(attribute.t)
            case AttributeProto.GRAPH:
                return self.block(attribute.g, depth + 1)
        return NotImplemented  # No supported op takes one, and the op is the better thing to name.

    def _array(self, tensor: TensorProto, raw_data: memoryview | None = None) -> Array:
        try:
            dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
            require_tame(shape)
            if tensor.data_location == TensorProto.EXTERNAL:
                array = self._external(tensor, math.prod(shape) * dtype.itemsize).view(dtype.numpy).reshape(shape)
            elif raw_data is not None:
                array = np.frombuffer(raw_data, dtype.numpy).reshape(shape)
                array = (
                    array if array.size > LARGEST_FOLDED else array.copy()
                )  # Reading it would page its neighbours in.
            else:
                array = numpy_helper.to_array(tensor)
        except (ValueError, OSError, RuntimeError) as error:
            raise ModelError(f"tensor {tensor.name!r:.80}: {error}") from None
        return np.asarray(array.view(np.uint8) != 0) if dtype is DType.BOOL else array

    def _external(self, tensor: TensorProto, nbytes: int) -> Array:
        if self._path is None:
            raise ValueError("it lies in external data, so the model must be opened by its path")
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        target, real_model = (self._path.parent / location).resolve(), self._path.resolve()
        # A model hub's cache links both the model and its data into one other folder.
        is_inside = target.is_relative_to(self._path.parent.resolve()) or target.parent == real_model.parent
        if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise ValueError(f"its external data {location!r:.80} lies outside the model's folder")
        if not target.is_file():
            raise ValueError(f"its external data {location!r:.80} is not a file in the model's folder")
        if int(entries.get("length", nbytes)) != nbytes or not 0 <= offset <= target.stat().st_size - nbytes:
            raise ValueError(f"its external data {location!r:.80} does not hold {nbytes:,} bytes at offset {offset:,}")
        if nbytes == target.stat().st_size:  # A snapshot of each tensor's own file would hold too many descriptors.
            return np.fromfile(target, np.uint8)
        if target not in self._files:
            self._files[target] = mapped(target)
        return np.frombuffer(self._files[target], np.uint8, nbytes, offset)
