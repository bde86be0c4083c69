"""Switches that the environment sets."""

import os


def autotuning_seconds() -> float:
    """How long each compilation for a GPU may spend on timing schedules."""
    given = os.environ.get("GRAPHKILN_AUTOTUNE_SECONDS") or "0"
    if not given.replace(".", "", 1).isdecimal():
        raise ValueError(f"GRAPHKILN_AUTOTUNE_SECONDS must be a number of seconds, such as 60, not {given!r}.")
    return float(given)


def is_verifying() -> bool:
    return os.environ.get("GRAPHKILN_VERIFY", "0") != "0"
