"""Maps files, and writes them so that they are never seen half written."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"  # A writer that is killed leaves one behind.


def mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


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
