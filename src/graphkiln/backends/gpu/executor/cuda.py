"""The few calls of CUDA's driver that the runtime needs. Triton's own launcher would need a C compiler."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

_MAX_DYNAMIC_SHARED_BYTES = 8
_MEMORY_TYPE, _DEVICE_MEMORY = 2, 2
_PROGRAMMATIC_SERIALIZATION = 6
_NON_BLOCKING = 1
_NO_TIMING = 2
_EXTERNAL = 1


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_OVERLAP = _Attribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA's {name} failed: {(text.value or b'unknown error').decode()}")


def _created(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


class PrimaryContext:
    """A GPU's primary context, which is also PyTorch's. Every other call here needs it entered."""

    def __init__(self, index: int) -> None:
        device = c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), index)
        self._handle = _created("cuDevicePrimaryCtxRetain", device)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", None)


def load_function(code: bytes, name: str, shared_bytes: int) -> c_void_p:
    function = _created("cuModuleGetFunction", _created("cuModuleLoadData", code), name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def launcher(
    function: c_void_p, blocks: int, threads: int, shared_bytes: int, words: Sequence[int], scratch: Mapping[int, int]
) -> Callable[[int, bool], None]:
    """A function of a stream, and of whether the kernel may start while the one before it ends.

    Triton adds two pointers to a kernel's arguments. The first is for TMA's descriptors: `scratch` has one for each
    stream, if the kernel needs it.
    """
    values = (c_uint64 * (len(words) + 2))(*words)
    pointers = (c_void_p * len(values))(*range(ctypes.addressof(values), ctypes.addressof(values) + 8 * len(values), 8))
    configuration = _Configuration((blocks, 1, 1), (threads, 1, 1), shared_bytes, None, ctypes.pointer(_OVERLAP))

    def launch(stream: int, overlaps: bool) -> None:
        values[-2] = scratch[stream] if scratch else 0
        configuration.stream, configuration.attribute_count = stream, overlaps
        _call("cuLaunchKernelEx", byref(configuration), function, pointers, None)

    return launch


def can_capture_overlaps() -> bool:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value >= 12030


def new_stream() -> int:
    return _created("cuStreamCreate", _NON_BLOCKING).value or 0


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), c_void_p(stream))


def zero(target: int, nbytes: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_uint64(target), 0, c_size_t(nbytes), c_void_p(stream))


def is_on_device(address: int) -> bool:
    kind = c_uint()
    _driver().cuPointerGetAttribute(byref(kind), _MEMORY_TYPE, c_uint64(address))  # It fails on ordinary memory.
    return kind.value == _DEVICE_MEMORY


class Event:
    def __init__(self, timed: bool = False) -> None:
        self._destroy, self._handle = _driver().cuEventDestroy_v2, _created("cuEventCreate", 0 if timed else _NO_TIMING)

    def __del__(self) -> None:
        self._destroy(self._handle)

    def record(self, stream: int, as_node: bool = False) -> None:
        """`as_node` makes a graph that is being captured record it at each replay."""
        _call("cuEventRecordWithFlags", self._handle, c_void_p(stream), _EXTERNAL * as_node)

    def hold_up(self, stream: int) -> None:
        _call("cuStreamWaitEvent", c_void_p(stream), self._handle, 0)

    def wait(self) -> None:
        _call("cuEventSynchronize", self._handle)

    def seconds_since(self, earlier: "Event") -> float:
        milliseconds = c_float()
        _call("cuEventElapsedTime", byref(milliseconds), earlier._handle, self._handle)
        return milliseconds.value / 1e3
