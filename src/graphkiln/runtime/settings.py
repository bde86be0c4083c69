"""Switches that the environment sets."""

import os


def is_verifying() -> bool:
    return os.environ.get("GRAPHKILN_VERIFY", "0") != "0"
