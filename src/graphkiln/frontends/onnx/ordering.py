"""Topological sorting of nodes. ONNX asks for that order, but ONNX Runtime does not, so some files lack it."""

import heapq
from collections.abc import Iterator, Sequence

from graphkiln.frontends.onnx.source import Block, Operation


def names_read(operation: Operation) -> Iterator[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    yield from filter(None, operation.inputs)
    for block in operation.attributes.values():
        if isinstance(block, Block):
            own = {*block.inputs, *block.initializers, *(name for inner in block.operations for name in inner.outputs)}
            used = *(name for inner in block.operations for name in names_read(inner)), *block.outputs
            yield from (name for name in used if name not in own)


def in_execution_order(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """A sorted graph keeps its order. The nodes of a cycle come last, where importing them names the missing input."""
    producers = {name: number for number, operation in enumerate(operations) for name in operation.outputs}
    waits = [{producers[name] for name in names_read(operation) if name in producers} for operation in operations]
    users: list[list[int]] = [[] for _ in operations]
    for number, needed in enumerate(waits):
        for producer in needed:
            users[producer].append(number)
    ready, order = [number for number, needed in enumerate(waits) if not needed], []
    while ready:
        order.append(number := heapq.heappop(ready))
        for user in users[number]:
            waits[user].remove(number)
            if not waits[user]:
                heapq.heappush(ready, user)
    return tuple(operations[number] for number in (*order, *(stuck for stuck, needed in enumerate(waits) if needed)))
