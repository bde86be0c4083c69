"""The failure recorder: writes what a bug report needs to a private folder, without any tensor's values."""

import platform
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from graphkiln._version import __version__
from graphkiln.runtime.files import cache_folder

_RECORDS_KEPT = 16


def record(error: BaseException, files: Callable[[], Mapping[str, str]], earlier: Path | None = None) -> Path | None:
    """Names the folder in a note on the error. An `earlier` one that still exists serves again."""
    folder = earlier if earlier and earlier.is_dir() else None
    with suppress(Exception):  # Whatever broke may break this too, and the user needs the first error.
        folder = folder or _written({"error.txt": _described(error), **files()})
        error.add_note(f"graphkiln recorded this failure in {folder}")
    return folder


def _described(error: BaseException) -> str:
    """The message is left out, since it may quote a value."""
    versions = f"graphkiln {__version__}, Python {platform.python_version()}, {platform.platform()}"
    return f"{versions}\n\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"


def _written(files: Mapping[str, str]) -> Path:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    (records := cache_folder() / "failures").mkdir(mode=0o700, exist_ok=True)
    for old in sorted(records.iterdir(), key=lambda path: path.stat().st_mtime_ns)[: 1 - _RECORDS_KEPT]:
        shutil.rmtree(old, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=records))
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n", "utf-8")
    return folder
