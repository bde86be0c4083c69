"""The helpers that a generated reproducer script imports."""

from math import inf, nan

import torch

from fuzzing.inputs import Input, Number
from fuzzing.oracle import check
from fuzzing.program import Program, Statement

__all__ = ["Input", "Number", "inf", "nan", "replay", "torch"]


def replay(inputs, body, outputs, **settings):
    verdict = check(Program(tuple(inputs), (Statement(body.strip()),), tuple(outputs), **settings))
    print(verdict.outcome, verdict.detail)
    raise SystemExit(verdict.is_failure)
