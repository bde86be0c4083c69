"""Finds the initializers and sizes that were added to an `onnxruntime.SessionOptions`.

It has no getters for them. So ONNX Runtime opens, with those options, a model of no ops that has the same inputs and
initializers' names, and shows what it has replaced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from graphkiln.frontends.errors import ModelError
from graphkiln.ir.interpreter import Array

_PLACEHOLDER = [0, 0, 7]  # the shape of an initializer that nothing has replaced
_FILE_WRITERS = {"optimized_model_filepath": "", "enable_profiling": False}


class Overrides(NamedTuple):
    initializers: dict[str, Array]
    shapes: dict[str, list[Any]]  # of the inputs


@contextmanager
def _writing_no_files(options: Any) -> Iterator[None]:
    changed = {name: value for name, off in _FILE_WRITERS.items() if (value := getattr(options, name)) != off}
    for name in changed:
        setattr(options, name, _FILE_WRITERS[name])
    try:
        yield
    finally:
        for name, value in changed.items():
            setattr(options, name, value)


def _shown(options: Any, graph: onnx.GraphProto, keeps_external: bool) -> Overrides:
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    probe = onnx.GraphProto(name="options")
    for tensor in graph.initializer:
        if keeps_external and tensor.data_location == TensorProto.EXTERNAL:
            probe.initializer.append(tensor)
        else:
            probe.initializer.add(name=tensor.name, data_type=TensorProto.FLOAT, dims=_PLACEHOLDER)
        probe.output.add(name=tensor.name)
    names = [output.name for output in probe.output]
    for info in graph.input:
        kind = info.type.tensor_type
        if info.name not in names and kind.HasField("shape"):
            probe.input.append(helper.make_tensor_value_info(info.name, TensorProto.FLOAT, [0]))  # It stays empty.
            probe.input[-1].type.tensor_type.shape.dim.extend(kind.shape.dim)
            probe.output.add(name=info.name)
    if not probe.output:
        return Overrides({}, {})
    model = helper.make_model(probe, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    with _writing_no_files(options):
        session = InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
    shapes = {port.name: port.shape[1:] for port in session.get_inputs()}
    feed = {
        name: np.empty([0, *(size if isinstance(size, int) and size >= 0 else 0 for size in shape)], np.float32)
        for name, shape in shapes.items()
    }
    values = zip(names, session.run(None, feed), strict=False)
    return Overrides({name: array for name, array in values if list(array.shape) != _PLACEHOLDER}, shapes)


def overrides_in(options: Any, graph: onnx.GraphProto, has_folder: bool) -> Overrides:
    """External initializers can only be replaced as such, and then all of them must be."""
    needs_external = not has_folder and any(x.data_location == TensorProto.EXTERNAL for x in graph.initializer)
    try:
        return _shown(options, graph, needs_external)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        if needs_external:
            raise ModelError(
                f"its external data needs the model's path, or `sess_options` that hold it ({error})"
            ) from None
        try:
            return _shown(options, graph, True)
        except Exception:
            raise ModelError(f"its `sess_options` do not suit it ({error})") from None
