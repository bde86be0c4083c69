"""Reads a command's input arrays from .npy and .npz files, or generates them."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.compat.system import MEMORY_BYTES
from graphkiln.frontends.errors import MALFORMED, InputError
from graphkiln.frontends.model import Port, typical_size
from graphkiln.ir.interpreter import Array
from graphkiln.serving.arrays import in_order

_UNREADABLE = (*MALFORMED, OSError, EOFError, MemoryError, RuntimeError, SyntaxError, tokenize.TokenError)
_STARTS = b"\x93NUMPY", b"PK"


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_STARTS):
                raise ValueError("it is not a .npy or .npz file")
            if isinstance(loaded := np.load(file, allow_pickle=False), np.ndarray):
                return loaded
            if sum(member.file_size for member in loaded.zip.infolist()) > MEMORY_BYTES // 2:
                raise ValueError("it unpacks to more than half of the machine's memory")
            return dict(loaded)
    except (*_UNREADABLE, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_inputs(ports: Sequence[Port], arguments: Sequence[str], casts: bool) -> dict[str, Array]:
    """An argument is NAME=FILE, a .npy file for the next input, or a .npz file of named arrays."""
    names, positional, named = [port.name for port in ports], list[Array](), {}
    for argument in arguments:
        name = max((known for known in names if argument.startswith(f"{known}=")), key=len, default=None)
        if name is None and "=" in argument and not Path(argument).exists():
            name = argument.partition("=")[0]
        loaded = _load(Path(argument if name is None else argument[len(name) + 1 :]))
        if isinstance(loaded, dict) and name is not None:
            raise InputError(f"{argument} names one input, so it needs a .npy file, not a .npz file.")
        for key, array in loaded.items() if isinstance(loaded, dict) else [(name, loaded)]:
            if key is None or (key not in names and key == f"arr_{len(positional)}"):  # as `numpy.savez` names them
                positional.append(array)
            elif key in named:
                raise InputError(f"Input {key!r} is given twice.")
            else:
                named[key] = array
    arrays = in_order(ports, positional, named)
    return {port.name: _converted(port, np.asarray(x), casts) for port, x in zip(ports, arrays, strict=True)}


def _converted(port: Port, array: Array, casts: bool) -> Array:
    if port.dtype.numpy.kind == "V" and array.dtype == "V2":  # A .npy file keeps only the size of a bfloat16.
        return array.view(port.dtype.numpy)
    if array.dtype.name == port.dtype.value or array.dtype.kind not in "biuf":
        return array
    if not casts:
        raise InputError(
            f"Input {port.name!r} has dtype {array.dtype}, but the model expects {port}. --cast converts it."
        )
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype.numpy)
    if not port.dtype.is_float and not np.array_equal(converted, array):
        raise InputError(f"Input {port.name!r} has values that {port.dtype.value} cannot hold.")
    return converted


def made_up_inputs(ports: Sequence[Port], sizes: Mapping[str, int]) -> dict[str, Array]:
    """Seeded floats between zero and one. Anything else is one, which suits most indices, masks and lengths."""
    generator, feed = np.random.default_rng(0), {}
    if unknown := sizes.keys() - {size for port in ports for size in port.shape or ()}:
        raise InputError(f"No input has a size named {min(unknown)!r}. They are {', '.join(map(str, ports))}.")
    chosen: dict[Any, int] = dict(sizes)
    for port in ports:
        if port.shape is None:
            raise InputError(f"Input {port.name!r} has no declared rank, so it must come from a file.")
        shape = [
            size if isinstance(size, int) else chosen.setdefault(size or (port.name, axis), typical_size(axis))
            for axis, size in enumerate(port.shape)
        ]
        values = generator.random(shape, np.float32) if port.dtype.is_float else np.ones(shape, np.int8)
        feed[port.name] = np.asarray(values, port.dtype.numpy)
    return feed
