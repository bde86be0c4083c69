import io
import sys
import threading

import torch

from graphkiln.compiler import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.is_written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.is_written.set()


def test_a_long_trace_shows_a_line_and_clears_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)

    @torch.compiler.assume_constant_result
    def slow():
        return terminal.is_written.wait(60)

    assert torch.compile(lambda x: x + slow(), backend="graphkiln")(torch.ones(1)) == 2
    assert "\rgraphkiln: tracing the Python code, " in terminal.getvalue()
    assert terminal.getvalue().endswith(" \r")
