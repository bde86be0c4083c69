"""ONNX Runtime's `IOBinding`, for memory on the CPU."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.errors import InputError
from graphkiln.ir.interpreter import Array


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InputError(f"IO binding takes memory on the CPU, not on {device_type!r}. Pass CUDA tensors to `run`.")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The element type is NumPy's, or ONNX's number for it."""
    if isinstance(element_type, int):
        from graphkiln.frontends.onnx.reader import dtype_of

        element_type = dtype_of(element_type).numpy
    if not (nbytes := math.prod(shape) * np.dtype(element_type).itemsize):
        return np.empty(shape, element_type)
    if not address:
        raise InputError("A bound buffer's address is null.")
    return np.ndarray(shape, element_type, memoryview((ctypes.c_char * nbytes).from_address(address)))


def _array_of(value: Any) -> Array:
    _require_cpu(value.device_name())
    return _array_at(value.data_ptr(), value.element_type(), value.shape())


def ort_value(array: Array) -> Any:
    from onnxruntime import OrtValue

    return OrtValue.ortvalue_from_numpy(array)


class IOBinding:
    """Bound inputs are read at each run. Results are copied into the outputs that have a buffer."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, tuple[Array, object]] = {}  # each with the owner of its memory
        self._outputs: dict[str, tuple[Array | None, object]] = {}
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu, None

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape), None

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = _array_of(ortvalue), ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None, None
        elif element_type is None or shape is None:
            raise ValueError("An output with a buffer needs its element_type and its shape.")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape), None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = _array_of(ortvalue), ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Memory on the CPU is never behind."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        return [owner or ort_value(x) for x, (_, owner) in zip(self._results, self._outputs.values(), strict=False)]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._results]

    def run(self, run_options: Any) -> None:
        if not self._outputs:
            raise InputError("No output is bound.")
        feed, buffers = {name: x for name, (x, _) in self._inputs.items()}, [x for x, _ in self._outputs.values()]
        results = self._session.run(list(self._outputs), feed, run_options)
        for number, (name, buffer, result) in enumerate(zip(self._outputs, buffers, results, strict=True)):
            if buffer is not None:
                if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
                    given, needed = (f"{x.dtype}{list(x.shape)}" for x in (buffer, result))
                    raise InputError(f"Output {name!r} is bound to a buffer of {given}, but the model gives {needed}.")
                buffer[...], results[number] = result, buffer
        self._results = results
