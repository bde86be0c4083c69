"""Shows what a long compilation is doing, on a terminal or in a notebook. The line goes away when it ends."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 3.0
_TICK_SECONDS = 0.5  # Phases that follow each other within this time are one wait to the user.


class _Wait(threading.local):
    """One thread's compilation. Tracing and compiling are separate calls, so it outlasts each of them."""

    def __init__(self) -> None:
        self.phases: list[str] = []
        self.start = self.end = float("-inf")


_wait = _Wait()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(getattr(sys.stderr, "isatty", bool)())


def _show(phases: list[str], start: float, is_over: threading.Event) -> None:
    width = 0
    while not is_over.wait(_TICK_SECONDS):
        if (seconds := time.monotonic() - start) >= PATIENCE_SECONDS:
            line = f"graphkiln: {''.join(phases[-1:])}, {seconds:.0f} s"
            print("\r" + line.ljust(width := max(width, len(line))), end="", file=sys.stderr, flush=True)
    if width:
        print("\r" + " " * width + "\r", end="", file=sys.stderr, flush=True)


@contextmanager
def showing(phase: str) -> Iterator[None]:
    is_over, ticker = threading.Event(), None
    if not _wait.phases and _is_watched():
        if (now := time.monotonic()) - _wait.end > _TICK_SECONDS:
            _wait.start = now
        (ticker := threading.Thread(target=_show, args=(_wait.phases, _wait.start, is_over), daemon=True)).start()
    _wait.phases.append(phase)
    try:
        yield
    finally:
        _wait.phases.pop()
        if ticker:
            is_over.set()
            ticker.join()
            _wait.end = time.monotonic()
