"""Chunk loops: nodes of a straight-line graph that run once for each chunk of rows. The trip count may be symbolic.

A loop is identified by its index, a symbol whose `limit` is the number of chunks. Its body is every node whose sizes
depend on that index, and their users, up to the `CHUNKS` nodes through which results leave. No size grows with the
index, so the first chunk's buffers serve all chunks. Unlike control flow, such a loop does not split its graph into
basic blocks.
"""

import functools
from collections.abc import Callable, Iterable

from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.graph import Graph, Kind, Node, Op
from graphkiln.ir.symbolic import Size, Symbol, evaluate, of_atom, substitute, symbols_of
from graphkiln.ir.types import TOKEN, Tensor

_PREFIX = "#chunk"

# Runs no code: each chunk's operand is made at `offset` in one buffer of `length` elements. `number` tells
# apart the results of one loop.
CHUNKS = Op("chunks", Kind.STATE, lambda part, index, number, offset, length: Tensor(part.dtype, (length,)), None)
# What the previous chunk left in the buffer of that result. For the first chunk it holds anything.
PREVIOUS = Op("previous", Kind.SOURCE, lambda index, number, type: type, None)


def chunk_index(number: int, count: Size) -> Size:
    return of_atom(Symbol(f"{_PREFIX}{number}", limit=count, hint=0))


def is_chunk_index(symbol: Symbol) -> bool:
    return symbol.name.startswith(_PREFIX)


def index_among(symbols: Iterable[Symbol]) -> Symbol | None:
    return next(filter(is_chunk_index, symbols), None)


@functools.lru_cache(maxsize=4096)
def in_first_chunk(size: Size) -> Size:
    return substitute(size, dict.fromkeys(filter(is_chunk_index, symbols_of(size)), 0))


def loop_of(result: Node) -> Symbol:
    (index,) = symbols_of(result.attrs["index"])
    return index


def chunk_count(index: Symbol) -> Size:
    assert index.limit is not None
    return index.limit


def in_chunk(size: Callable[[Size], int], chunk: int) -> Callable[[Size], int]:
    """Extends an evaluator of sizes to those inside a loop."""

    def value(wanted: Size) -> int:
        if not chunk:  # Most loops have one chunk, and `size` remembers what the layers have in common.
            return size(in_first_chunk(wanted))
        if not index_among(symbols := symbols_of(wanted)):
            return size(wanted)
        return int(evaluate(wanted, {x.name: chunk if is_chunk_index(x) else size(of_atom(x)) for x in symbols}))

    return value


def chunk_loops(graph: Graph) -> dict[Node, Symbol]:
    """The index of each node that is in a loop, in the graph's order. All of a loop comes before its results."""
    loops: dict[Node, Symbol] = {}
    for node in graph.nodes if any(node.op is CHUNKS for node in graph.nodes) else ():
        if node.op is not CHUNKS and node.type != TOKEN:
            inherited = next((loops[operand] for operand in node.inputs if operand in loops), None)
            if index := inherited or index_among(symbols_in(tuple(node.attrs.values()))):
                loops[node] = index
    return loops
