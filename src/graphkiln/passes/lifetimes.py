"""Approximate liveness analysis before fusion, which finds what the forward pass keeps for the backward pass."""

import functools
from collections.abc import Callable

from graphkiln.ir import Graph, Kind, Node, Tensor
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.ops.chunks import CHUNKS, chunk_count, loop_of
from graphkiln.ir.ops.maps import RECOMPUTE
from graphkiln.ir.symbolic import Size, evaluate, hint_of, symbols_of

LONG_GAP = 8  # in contractions; a residual connection spans fewer, and the way to the backward pass more
_SMALLEST_BYTES = 1 << 16
_LONG_SEQUENCE = 1024


def data_inputs(node: Node) -> tuple[Node, ...]:
    if node.op is RECOMPUTE:
        return node.inputs[:1]
    return tuple(operand for operand in node.inputs if isinstance(operand.type, Tensor))


def typical_bytes(node: Node) -> int:
    return hint_of(node.type.nbytes) if isinstance(node.type, Tensor) else 0


def long_sizes(graph: Graph) -> Callable[[Size], int]:
    """Typical sizes for saving memory. Lengths that chunks cut count as long, since a short one may have come first."""
    counts = (chunk_count(loop_of(node)) for node in graph.nodes if node.op is CHUNKS)
    if not (lengths := symbols_in(tuple(counts))):
        return hint_of

    @functools.cache
    def value(size: Size) -> int:
        values = {x.name: max(x.hint, _LONG_SEQUENCE) if x in lengths else x.hint for x in symbols_of(size)}
        return int(evaluate(size, values))

    return value


def is_large(node: Node, size: Callable[[Size], int] = hint_of) -> bool:
    return isinstance(node.type, Tensor) and size(node.type.nbytes) >= _SMALLEST_BYTES


class Clock:
    """Measures time in contractions: `times` counts those before each node. The first after the loss is a long gap.

    `urgent` holds the nodes that feed a contraction. Any other, such as an optimizer's update, is scheduled as early as
    possible, so its uses extend no live range.
    """

    def __init__(self, graph: Graph) -> None:
        self.times: dict[Node, int] = {}
        self.gaps: dict[Node, int] = {}  # the time beyond one step that a contraction takes
        losses = {output for output in graph.outputs if not output.rank}
        now, step = 0, 1
        for node in graph.nodes:
            self.times[node] = now
            if node in losses:
                losses, step = set(), LONG_GAP
            elif node.op.kind is Kind.CONTRACT:
                self.gaps[node], now, step = step - 1, now + step, 1
        self.urgent: set[Node] = set()
        self._last_use = dict(self.times)
        for node in reversed(graph.nodes):
            if node.op.kind is Kind.CONTRACT or node in self.urgent:
                self.urgent.add(node)
                # Using a view uses what it shows.
                needed = self._last_use[node] if node.op.source_index else self.times[node]
                for operand in data_inputs(node):
                    self.urgent.add(operand)
                    self._last_use[operand] = max(self._last_use[operand], needed)

    def lives_long(self, node: Node) -> bool:
        return self._last_use[node] - self.times[node] >= LONG_GAP
