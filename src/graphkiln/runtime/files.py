"""Snapshot reads, which later changes to a file cannot affect, and atomic writes."""

import errno
import functools
import mmap
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"  # A writer that is killed leaves one behind.
_LEAST_MAPPED_BYTES = 1 << 20
_ALIGNMENT = 64


class _Snapshot(mmap.mmap):
    """A read-only mapping of a nameless file, which nothing else can change."""


def cache_folder() -> Path:
    """Raises `OSError` if there is none. A folder that users share would not do, since the cache holds code."""
    if given := os.environ.get("GRAPHKILN_CACHE_DIR"):
        return Path(given)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches == "~/.cache":
        raise OSError(errno.ENOENT, "the user has no home folder for the cache")
    return Path(caches, "graphkiln")


def mapped(path: Path) -> mmap.mmap | bytes:
    """The file's bytes as they are now, whatever is done to it later.

    A mapping of the file itself would show later writes, and kill the process after a truncation. So a large file is
    copied to a nameless one in the cache's folder, whose pages the system can drop while they are not in use.
    """
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        copy = functools.partial(shutil.copyfileobj, file, length=_LEAST_MAPPED_BYTES)
        if not (data := before.st_size >= _LEAST_MAPPED_BYTES and _mapped_nameless(copy)):
            file.seek(0)
        contents = data or file.read()
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise OSError(f"{path} was written to while it was being read.")
    return contents


def _owner(array: NDArray[Any]) -> object:
    """Of its memory."""
    owner: Any = array
    while (below := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = below
    return owner


def _is_spillable(array: NDArray[Any]) -> bool:
    return array.nbytes > mmap.PAGESIZE and not isinstance(_owner(array), _Snapshot)


def would_spill(arrays: Sequence[NDArray[Any]]) -> bool:
    return sum(array.nbytes for array in arrays if _is_spillable(array)) >= _LEAST_MAPPED_BYTES


def spilled(arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """The large ones as read-only copies in a nameless file, if one can be made and they are not in one already."""
    starts = {}

    def write(file: BinaryIO) -> None:
        for array in filter(_is_spillable, arrays):
            starts[id(array)] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    if not would_spill(arrays) or not (data := _mapped_nameless(write)):
        return arrays
    return [np.ndarray(x.shape, x.dtype, data, starts[id(x)]) if id(x) in starts else x for x in arrays]


def release_pages(arrays: Iterable[NDArray[Any]]) -> None:
    """Takes the files that they are mapped from out of this process's memory, until they are next read."""
    for owner in {id(owner): owner for owner in map(_owner, arrays)}.values():
        if isinstance(owner, _Snapshot):
            owner.madvise(mmap.MADV_DONTNEED)


def _mapped_nameless(write: Callable[[BinaryIO], object]) -> mmap.mmap | None:
    try:
        (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            write(file)
            file.flush()
            return _Snapshot(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else None
    except OSError:  # A fault of the cache costs only memory.
        return None


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, and a failure leaves the old one."""
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """For a user's file: a link to it stays a link, and it is on the disk before it takes the name."""
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file.")
    with replacing(path.resolve(), path.stat().st_mode & 0o777 if path.exists() else 0o666) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
