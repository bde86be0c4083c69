"""Defers Python's signal handlers, so that an update and its bookkeeping are atomic."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, which costs microseconds.
import threading
from collections.abc import Callable
from functools import partial
from itertools import compress
from types import FrameType
from typing import Any

from graphkiln.compat.system import SignalAction, sigaction
from graphkiln.runtime.observers import on_pause

Handler = Callable[[int, FrameType | None], Any]
_SIGNALS = tuple(range(1, _signal.NSIG))


class SignalDeferral:
    """A thread's signal mask cannot do this: another thread takes the signal, and Python still runs the handler."""

    def __init__(self, on_begin: Callable[[], None]) -> None:
        """`on_begin` runs once no handler can, and may raise if one has spoiled the work so far."""
        self._on_begin = on_begin
        self._is_active = False
        self._restorations: list[Callable[[], None]] = []
        self._deliveries: list[Callable[[], None]] = []

    def begin(self, until_pause: bool = False) -> None:
        """With `until_pause`, handlers still run where a program pauses, which is before it changes anything."""
        if not self._is_active and threading.current_thread() is threading.main_thread():
            self._is_active = True
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                handler, action = _signal.getsignal(number), SignalAction()
                stand_in = partial(self._receive, handler)
                sigaction(number, None, action)
                self._restorations.append(partial(_replace, number, stand_in, handler, action))
                _replace(number, handler, stand_in, action)
            token = on_pause.set(self._deliver_at_pause if until_pause else None)
            self._restorations.insert(0, partial(on_pause.reset, token))
        self._on_begin()

    def end(self) -> None:
        """Runs the handlers that have waited."""
        if self._is_active:
            try:
                _run_all(self._restorations)
            finally:
                self._is_active = False
                _run_all(self._deliveries)

    def _receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if not self._is_active:  # Code that ran meanwhile has kept the stand-in.
            handler(number, frame)
        else:
            self._deliveries.append(partial(handler, number, frame))

    def _deliver_at_pause(self) -> None:
        if self._deliveries:
            self.end()
            self.begin(until_pause=True)


def _replace(number: int, old: Handler, new: Handler, action: object) -> None:
    """Python resets the native action too, which would lose `siginterrupt`, or a native handler before its own."""
    if _signal.getsignal(number) is old:
        _signal.signal(number, new)
        sigaction(number, action, None)


def _run_all(calls: list[Callable[[], None]]) -> None:
    """Even if one of them raises."""
    if calls:
        try:
            calls.pop(0)()
        finally:
            _run_all(calls)
