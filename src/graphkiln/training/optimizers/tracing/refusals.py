"""Ends the trace of an optimizer that does what no program can."""

import traceback
from collections.abc import Iterable
from typing import NoReturn

from graphkiln.frontends.torch.aten.naming import innermost_user_line


class Untraceable(BaseException):
    """The optimizer's own handlers must not catch it. `why` continues a sentence about the optimizer."""

    def __init__(self, why: str, source: str | None = None) -> None:
        self.why, self.source = why, source


def line_in(frames: Iterable[traceback.FrameSummary]) -> str | None:
    return innermost_user_line("".join(f'File "{frame.filename}", line {frame.lineno}' for frame in frames))


def refuse(why: str) -> NoReturn:
    raise Untraceable(why, line_in(traceback.extract_stack()))
