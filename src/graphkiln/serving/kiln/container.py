"""The bytes of a `.kiln` file: a header, the tensors, and a JSON manifest. See docs/reference/kiln-format.md."""

import json
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from graphkiln.compat.system import default_threads, unbind_thread
from graphkiln.frontends.errors import ModelError
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import mapped

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
LONGEST_MANIFEST = 1 << 27
_HEADER = struct.Struct("<8sIIQQ")  # magic, version, the manifest's checksum, its offset and its length
_ALIGNMENT = 64


class Contents(NamedTuple):
    manifest: dict[str, Any]
    extents: list[Array]  # the bytes of each tensor
    text: bytes  # of the manifest, which holds the tensors' checksums


def write_container(file: BinaryIO, manifest: dict[str, Any], tensors: Sequence[Array]) -> None:
    """Each tensor is a vector of bytes."""
    file.write(bytes(_ALIGNMENT))
    extents = []
    for data in tensors:
        extents.append([file.tell(), data.size, zlib.crc32(data.data)])
        file.write(data.data)
        file.write(bytes(-data.size % _ALIGNMENT))
    text = json.dumps({**manifest, "extents": extents}, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > LONGEST_MANIFEST:
        raise ModelError("the graph is larger than a .kiln file's limit of 128 MiB")
    start = file.tell()
    file.write(text)
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(text), start, len(text)))


def is_container(model: Path | bytes) -> bool:
    """A file that is named or starts like one is held to the format."""
    if isinstance(model, bytes):
        return model.startswith(MAGIC[:5])
    with model.open("rb") as file:
        return model.suffix.lower() == ".kiln" or is_container(file.read(len(MAGIC)))


def read_container(model: Path | bytes) -> Contents:
    """They do not change if the file does."""
    data = np.frombuffer(mapped(model) if isinstance(model, Path) else model, np.uint8)
    if not MAGIC.startswith(data[: len(MAGIC)].tobytes()):
        raise ModelError("this is not a .kiln file, or it was copied as text: it does not start with the signature")
    if data.size < _ALIGNMENT:
        raise ModelError(f"the file is cut short: it has only {data.size} bytes")
    _, version, checksum, start, length = _HEADER.unpack_from(data.data)
    if version != VERSION:
        raise ModelError(
            f"the file has format version {version}, and this graphkiln reads {VERSION}. Upgrade graphkiln"
        )
    if data.size != start + length:
        state = "cut short" if data.size < start + length else "damaged"
        raise ModelError(f"the file is {state}: it has {data.size:,} bytes, and its header says {start + length:,}")
    if length > LONGEST_MANIFEST:
        raise ModelError("the file's manifest is larger than the limit of 128 MiB")
    if zlib.crc32(text := data[start:].tobytes()) != checksum:
        raise ModelError("the file is damaged: its manifest does not match its checksum")
    manifest = json.loads(text)
    tensors, end = [], _ALIGNMENT
    for offset, nbytes, _ in manifest["extents"]:
        if offset % _ALIGNMENT or not end <= offset <= offset + nbytes <= start:
            raise ModelError("the file is malformed: a tensor lies outside its place")
        tensors.append(data[offset : (end := offset + nbytes)])
    with ThreadPoolExecutor(default_threads(), initializer=unbind_thread) as pool:
        if list(pool.map(zlib.crc32, (tensor.data for tensor in tensors))) != [
            extent[2] for extent in manifest["extents"]
        ]:
            raise ModelError("the file is damaged: a tensor does not match its checksum")
    return Contents(manifest, tensors, text)
