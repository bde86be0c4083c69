"""The disk cache of plans and object code, which processes share. A fault in it costs only speed."""

import hashlib
import itertools
import os
import stat
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np

from graphkiln.compat.system import is_private
from graphkiln.runtime.files import DRAFTS, cache_folder, replacing

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEYS = "[0-9a-f]" * 2 * _CHECKSUM_BYTES
_LONGEST_WRITE_SECONDS = 600
_DEFAULT_LIMIT = 2 << 30
_TRIMS_PER_FILL = 64
_unwritable_folders: set[Path | None] = set()


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))  # Keeps ("ab", "c") apart from ("a", "bc").
        digest.update(part)
    return digest.digest()


# Taken at import, so that a later upgrade cannot file this process's output under the new sources.
_SOURCES = _digest(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def cache_key(*parts: str) -> str:
    """Covers `parts`, graphkiln's source files and the versions of llvmlite and of NumPy, which folds constants."""
    return _digest([_SOURCES, *(part.encode() for part in (llvmlite.__version__, np.__version__, *parts))]).hex()


def read(kind: str, key: str) -> bytes | None:
    """Returns None for an entry that is missing, damaged or open to other users' writes."""
    try:
        with (cache_folder() / kind / key).open("rb") as entry:
            if not is_private(os.fstat(entry.fileno())):  # Entries hold machine code that this process will run.
                return None
            checksum, data = entry.read(_CHECKSUM_BYTES), entry.read()
            with suppress(OSError):  # A cache that is read-only still serves.
                os.utime(entry.fileno())
    except OSError:
        return None
    return data if checksum == _checksum(kind, key, data) else None


def write(kind: str, key: str, data: bytes) -> None:
    folder, limit, checksum = None, size_limit(), _checksum(kind, key, data)
    try:
        (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / kind).mkdir(mode=0o700, exist_ok=True)
        with replacing(folder / kind / key, mode=0o600) as file:
            file.write(checksum + data)
        # Listing the folder is slow, so a write does it by chance, in proportion to its size.
        if int.from_bytes(checksum) % (limit // _TRIMS_PER_FILL + 1) < len(data):
            _trim(limit)
    except OSError as error:
        if folder not in _unwritable_folders:
            _unwritable_folders.add(folder)
            place = f" in {folder}" if folder else ""
            warnings.warn(
                f"graphkiln cannot write to its cache{place} ({error.strerror}), so each process "
                "will compile again. Set GRAPHKILN_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )


def _checksum(kind: str, key: str, data: bytes) -> bytes:
    return _digest([kind.encode(), key.encode(), data])


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: Path

    @property
    def kind(self) -> str:
        return self.path.parent.name


def entries() -> list[Entry]:
    """From the least recently used, with what killed writers have left. Other files there are not the cache's."""
    found = []
    for path in (path for name in (_KEYS, DRAFTS) for path in cache_folder().glob(f"*/{name}")):
        with suppress(OSError):  # Another process may be removing it.
            status = path.lstat()
            is_being_written = path.suffix and time.time() - status.st_mtime < _LONGEST_WRITE_SECONDS
            if stat.S_ISREG(status.st_mode) and not path.parent.is_symlink() and not is_being_written:
                found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found)


def remove(unwanted: Iterable[Entry]) -> None:
    for entry in unwanted:
        entry.path.unlink(missing_ok=True)


def size_limit() -> int:
    given = os.environ.get("GRAPHKILN_CACHE_BYTES") or str(_DEFAULT_LIMIT)
    if not given.isdecimal():
        raise ValueError(f"GRAPHKILN_CACHE_BYTES must be a whole number of bytes, not {given!r}.")
    return int(given)


def _trim(limit: int) -> None:
    newest_first = entries()[::-1]
    totals = itertools.accumulate(entry.nbytes for entry in newest_first)
    remove(entry for entry, total in zip(newest_first, totals, strict=True) if total > limit)
