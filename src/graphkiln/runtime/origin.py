"""What a program was compiled from, so that diagnostics can compile it again in another way."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphkiln.ir import Graph
from graphkiln.ir.interpreter import Array
from graphkiln.ir.serialization import from_json


class Timing(NamedTuple):
    stage: str
    seconds: float


class Origin(NamedTuple):
    description: bytes  # the graph's JSON, compressed, since its nodes would take a hundred times the memory
    target: Any
    memory_budget: int | None
    is_rewritten: bool
    timings: tuple[Timing, ...]  # of the compilation that made the plan, in whichever process
    was_cached: bool
    # A session's program takes `folded` addresses of its own first, in place of the graph's weights.
    weights: Mapping[int, Array] = {}  # by the number of the parameter
    folded: int = 0
    key: str = ""  # of its plan in the cache

    def graph(self) -> Graph:
        graph: Graph = from_json(zlib.decompress(self.description).decode())
        return graph


def compressed(description: str) -> bytes:
    return zlib.compress(description.encode(), 1)
