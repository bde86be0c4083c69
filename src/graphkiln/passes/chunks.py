"""Tiles a region along its rows, so that a huge intermediate exists only one chunk at a time.

The main case is a projection onto a vocabulary, with its cross-entropy and both gradients. Sums over the rows, such
as the weight's gradient, become accumulators; results that keep their rows are concatenated.
"""

from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Graph, Kind, Node, Tensor, located, ops
from graphkiln.ir.ops.maps import CAST
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE
from graphkiln.ir.ops.views import BROADCAST, RESHAPE
from graphkiln.ir.symbolic import Size, hint_of
from graphkiln.passes.lifetimes import typical_bytes


class Chunking(NamedTuple):
    """The defaults suit a CPU."""

    nbytes: int = 16 << 20
    fewest_rows: int = 256  # Each chunk reads the weights again.
    most: int = 16


_FOR_CPU = Chunking()


def _keeps_rows(node: Node, rows: Size) -> bool:
    """Whether each row of the result needs only the same row of any operand that has rows."""
    if not isinstance(node.type, Tensor) or node.shape[:1] != (rows,):
        return False
    if node.op is CONTRACT:
        return all(node.attrs[side].find(node.attrs["result"][0]) <= 0 for side in ("left", "right"))
    if node.op is REDUCE:
        return 0 not in node.attrs["axes"]
    if node.op is RESHAPE:
        return node.inputs[0].shape[:1] == (rows,)
    return node.op is BROADCAST or (node.op.kind is Kind.MAP and any(each.rank for each in node.inputs))


def _sums_rows(node: Node) -> bool:
    if node.op is CONTRACT:
        return bool(node.attrs["left"][:1] == node.attrs["right"][:1] not in node.attrs["result"])
    return node.op is REDUCE and node.attrs["combiner"] == "add" and 0 in node.attrs["axes"]


def _operands_with_rows(node: Node, rows: Size) -> list[bool]:
    if node.op is CONTRACT and _keeps_rows(node, rows):
        return [node.attrs["result"][0] in node.attrs[side] for side in ("left", "right")]
    return [each.shape[:1] == (rows,) for each in node.inputs]


@dataclass
class _Region:
    rows: Size
    nodes: list[Node]
    sums: set[Node]  # those of its nodes that add up over the rows
    followers: set[Node]  # everything outside that depends on it


def _huge_family(graph: Graph, seed: Node) -> set[Node]:
    family, pending = {seed}, [seed]
    while pending:
        node = pending.pop()
        for other in (*graph.users[node], *(() if node.op is CONTRACT else node.inputs)):
            if other not in family and _keeps_rows(other, seed.shape[0]) and other.numel == seed.numel:
                family.add(other)
                pending.append(other)
    return family


def _only_rounded(users: list[Node], rows: Size) -> bool:
    return len(users) == 1 and users[0].op is CAST and users[0].dtype.is_half and _keeps_rows(users[0], rows)


def _region_around(graph: Graph, seed: Node) -> _Region | None:
    rows, family = seed.shape[0], _huge_family(graph, seed)
    members = family.union(*(graph.users[node] for node in family))
    # A result that is only rounded next is rounded chunk by chunk.
    members.update(
        users[0]
        for each in list(members)
        if _keeps_rows(each, rows) and _only_rounded(users := graph.users[each], rows)
    )
    below, above = set(members), set(members)
    for node in graph.nodes:
        if not below.isdisjoint(node.inputs):
            below.add(node)
    for node in reversed(graph.nodes):
        if node in above:
            above.update(node.inputs)
    members = below & above
    sums = {node for node in members if not _keeps_rows(node, rows)}
    if not family.isdisjoint(graph.outputs) or not all(map(_sums_rows, sums)):
        return None
    for node in members:
        for operand, has_rows in zip(node.inputs, _operands_with_rows(node, rows), strict=True):
            if operand in sums or (operand in members and not has_rows):
                return None
    return _Region(rows, sorted(members, key=lambda node: node.serial), sums, below - members)


def _chunk(region: _Region, new: dict[Node, Node], start: Size, count: Size) -> dict[Node, Node]:
    chunk: dict[Node, Node] = {}
    for node in region.nodes:
        with located(node.source):
            operands = [
                chunk.get(each) or (ops.narrow(new[each], 0, start, count) if has_rows else new[each])
                for each, has_rows in zip(node.inputs, _operands_with_rows(node, region.rows), strict=True)
            ]
            shape = {"shape": (count, *node.shape[1:])} if "shape" in node.attrs else {}
            chunk[node] = node.op(*operands, **{**node.attrs, **shape})
            if node in region.sums:
                new[node] = new[node] + chunk[node] if node in new else chunk[node]
    return chunk


def _chunked(graph: Graph, region: _Region, count: int) -> Graph:
    new = {node: node for node in graph.parameters}

    def copy(nodes: list[Node]) -> None:
        for node in nodes:
            if node not in new:
                new[node] = node.with_inputs([new[each] for each in node.inputs])

    later = region.followers.union(region.nodes)
    copy([node for node in graph.nodes if node.serial < region.nodes[-1].serial and node not in later])
    edges = [region.rows * number // count for number in range(count + 1)]
    chunks = [_chunk(region, new, edges[number], edges[number + 1] - edges[number]) for number in range(count)]
    for node in region.nodes:
        if node not in region.sums:
            new[node] = ops.concat([chunk[node] for chunk in chunks], 0)
    copy(graph.nodes)
    return Graph(graph.parameters, [new[each] for each in graph.outputs], [new[each] for each in graph.effects])


def _chunk_count(seed: Node, chunks: Chunking) -> int:
    if seed.op is not CONTRACT or not seed.rank or not _keeps_rows(seed, seed.shape[0]):
        return 1
    is_widening = typical_bytes(seed) > sum(map(typical_bytes, seed.inputs)) and not all(
        _operands_with_rows(seed, seed.shape[0])
    )
    return (
        min(round(typical_bytes(seed) / chunks.nbytes), hint_of(seed.shape[0]) // chunks.fewest_rows, chunks.most)
        * is_widening
    )


def chunk_huge_intermediates(graph: Graph, chunks: Chunking = _FOR_CPU) -> Graph:
    """Tries only the largest candidate, which sets the peak."""
    seed = max((node for node in graph.nodes if _chunk_count(node, chunks) > 1), key=typical_bytes, default=None)
    if not seed or not (region := _region_around(graph, seed)):
        return graph
    count = _chunk_count(seed, chunks)
    needed = typical_bytes(seed) // count + sum(map(typical_bytes, region.sums))
    return _chunked(graph, region, count) if needed < 0.8 * typical_bytes(seed) else graph
