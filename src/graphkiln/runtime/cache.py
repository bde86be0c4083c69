"""A disk cache that parallel jobs share. Whatever goes wrong with it costs only speed."""

import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import llvmlite

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_unwritable_folders: set[Path] = set()


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))  # Keeps ("ab", "c") apart from ("a", "bc").
        digest.update(part)
    return digest.digest()


# Taken at import, so that a later upgrade cannot file this process's output under the new sources.
_SOURCES = _digest(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def _users_caches() -> str | Path:
    return os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"


def cache_folder() -> Path:
    return Path(os.environ.get("GRAPHKILN_CACHE_DIR") or Path(_users_caches(), "graphkiln"))


def cache_key(*parts: str) -> str:
    """Covers `parts`, graphkiln's source files and the version of llvmlite."""
    return _digest([_SOURCES, *(part.encode() for part in (llvmlite.__version__, *parts))]).hex()


def read(kind: str, key: str) -> bytes | None:
    """Returns None for an entry that is missing, damaged or open to other users' writes."""
    try:
        with (cache_folder() / kind / key).open("rb") as entry:
            if not _is_private(os.fstat(entry.fileno())):
                return None
            checksum, data = entry.read(_CHECKSUM_BYTES), entry.read()
    except OSError:
        return None
    return data if checksum == _checksum(kind, key, data) else None


def write(kind: str, key: str, data: bytes) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / kind).mkdir(mode=0o700, exist_ok=True)
        _replace(folder / kind / key, _checksum(kind, key, data) + data)
    except OSError as error:
        if folder not in _unwritable_folders:
            _unwritable_folders.add(folder)
            warnings.warn(
                f"graphkiln cannot write to its cache in {folder} ({error.strerror}), so each process "
                "will compile again. Set GRAPHKILN_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )


def _checksum(kind: str, key: str, data: bytes) -> bytes:
    return _digest([kind.encode(), key.encode(), data])


def _is_private(status: os.stat_result) -> bool:
    """Entries hold machine code that this process will run."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _replace(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
