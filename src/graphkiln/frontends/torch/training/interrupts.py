"""Makes Ctrl-C wait until a change of state is complete. A program that has not begun its change answers at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.runtime.table import on_pause


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def deliver() -> None:
        if received:
            received.clear()
            handler(signal.SIGINT, None)

    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    outer = on_pause.set(deliver)
    try:
        yield
    finally:
        on_pause.reset(outer)
        signal.signal(signal.SIGINT, handler)
        deliver()
