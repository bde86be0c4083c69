"""What a sweep can say of one case."""

import warnings
from typing import NamedTuple

import torch

from conformance.comparing import Mismatch

COMPILED, FALLBACK = "compiled", "fallback"  # The result is eager's.
REFUSED = "refused"  # with the type of exception that eager raises
NOT_CAPTURED = "not captured"  # PyTorch's tracer raises before graphkiln gets a graph.
SKIPPED = "skipped"  # Eager cannot run it.
FAULTS = WRONG, CRASHED = "wrong", "crashed"


class Verdict(NamedTuple):
    status: str
    detail: str = ""


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def verdict_of(judge, case):
    with warnings.catch_warnings(action="ignore"):
        try:
            return judge(case)
        except Mismatch as error:
            return Verdict(WRONG, str(error))
        except Exception as error:
            return Verdict(CRASHED, summary(error))
        finally:
            torch._dynamo.reset()
