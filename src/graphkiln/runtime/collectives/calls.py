"""The handler of the host steps that start collectives, wait for them, and agree on a step's success."""

import functools
import json
import threading
from collections.abc import Sequence
from typing import Any

import torch

from graphkiln.ir.ops.collectives import SETTLE, START, VOTE
from graphkiln.runtime.collectives import rounds, transfers

_under_way = threading.local()  # what waits for each ticket of the program that this thread runs


@functools.lru_cache(maxsize=4096)
def _parsed(call: str) -> tuple[str, Any]:
    kind, _, arguments = call.partition(" ")
    return kind, arguments and json.loads(arguments)


def run_call(
    call: str, operands: Sequence[torch.Tensor], sizes: Sequence[int], results: Sequence[torch.Tensor]
) -> None:
    kind, arguments = _parsed(call)
    waits = vars(_under_way)
    if kind == START:
        ticket, op, group, detail = arguments
        source, *counts = operands
        target = results[0] if results else source
        waits[ticket] = rounds.start(transfers.Transfer(op, group, source, target, detail, sizes, *counts))
    elif kind == VOTE:
        rounds.round_on(*arguments).vote()
    elif kind == SETTLE:
        waits.clear()
        transfers.settle()
    else:
        waits.pop(*arguments)()
