"""Forks, and who owns a file."""

import os
import stat
from collections.abc import Callable
from typing import Any


def is_private(status: os.stat_result) -> bool:
    """Whether the file belongs to this user, and no other may write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def in_forked_child(callback: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=callback)


def hold_during_fork(lock: Any) -> None:
    """A fork then waits for the lock, so no child inherits it from a thread that it lacks. Later locks come first."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
