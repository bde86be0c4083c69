"""Switches that the environment sets."""

import os
from pathlib import Path


def is_verifying() -> bool:
    return os.environ.get("GRAPHKILN_VERIFY", "0") != "0"


def dump_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("GRAPHKILN_DUMP_IR")) else None
