"""Loop tiling at graph level: computes a subgraph in chunks of rows, so that a huge intermediate never exists whole.

The main cases are attention's scores, and a projection onto a vocabulary with its cross-entropy and both gradients.
Sums over the rows, such as the weight's gradient, become accumulators; results that keep their rows are concatenated. A
small constant number of chunks is unrolled. Otherwise the chunk size is fixed and the trip count is symbolic, so that
memory does not depend on the sizes that came first.
"""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from graphkiln.ir import Graph, Node, located, ops
from graphkiln.ir.library.attention import MOST_SCORES
from graphkiln.ir.ops.chunks import CHUNKS, PREVIOUS, chunk_index
from graphkiln.ir.ops.maps import EXP
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE, roles_of
from graphkiln.ir.ops.target_ops import narrowest_type
from graphkiln.ir.ops.views import flatten, with_axis
from graphkiln.ir.symbolic import Shape, Size, at_most, ceil_divide, divides, hint_of, maximum, minimum, product
from graphkiln.passes.chunking.rows import Axes, operand_rows
from graphkiln.passes.chunking.subgraphs import FEWEST_ROWS, Seed, Subgraph, SubgraphFinder
from graphkiln.passes.lifetimes import typical_bytes
from graphkiln.passes.slices import narrow_mask

_FEWEST_CLASSES = 2048
_WIDENING = 4  # Up to this many columns for each term of the sum, a result is no larger than a layer's others.
_EXTREME_WIDENING = 32  # No hidden layer is this wide.


class Chunking(NamedTuple):
    """A target's limits on the size and number of chunks. The defaults suit a CPU."""

    nbytes: int = 16 << 20
    fewest_rows: int = 256  # Each chunk reads the weights again.
    most: int = 16  # that are written out
    outweighs_gradient: int = 0  # A chunk is this many times a weight's float32 gradient, which it reads and writes.

    def _fewest_rows(self, seed: Seed) -> int:
        roles, itemsize = roles_of(seed.node), narrowest_type(seed.node.inputs).itemsize
        rows = self.outweighs_gradient * hint_of(roles.extent(roles.summed)) * 4 // itemsize
        return max(self.fewest_rows, 1 << max(rows - 1, 0).bit_length())

    def height(self, seed: Seed) -> Size:
        """The rows of one chunk. It never depends on the number of threads, since it orders the sums."""
        if seed.is_batched:
            return maximum(FEWEST_ROWS, MOST_SCORES // maximum(seed.columns, 1))
        row_bytes = product(with_axis(seed.node.shape, seed.axis, 1)) * seed.node.dtype.itemsize
        return maximum(self._fewest_rows(seed), self.nbytes // maximum(row_bytes, 1))

    def typical_count(self, seed: Seed) -> int:
        if seed.is_batched:
            return hint_of(ceil_divide(seed.rows, self.height(seed)))
        return min(round(typical_bytes(seed.node) / self.nbytes), hint_of(seed.rows) // self._fewest_rows(seed))

    def loops(self, seed: Seed) -> bool:
        if at_most(seed.rows, self.height(seed)):
            return False
        return seed.is_batched or not isinstance(seed.node.numel, int) or self.typical_count(seed) > self.most


_FOR_CPU = Chunking()


def _chunk(subgraph: Subgraph, new: dict[Node, Node], start: Size, count: Size) -> dict[Node, Node]:
    """Each member's part. Masks, and whatever else is as wide as the seed, are also made one chunk at a time."""
    seed = subgraph.seed.node
    steps = {(node, axis): axes for node, (axis, axes) in subgraph.members.items()}
    pending = list(steps)
    parts: dict[tuple[Node, int | None], Node] = {}

    def cut_through(node: Node, axis: int) -> Axes | None:
        if node.op in (CONTRACT, REDUCE):
            return operand_rows(node, axis) if node in subgraph.family else None
        is_wide = node.numel == seed.numel or (axis < node.rank - 1 and node.shape[-1] == seed.shape[-1])
        return operand_rows(node, axis) if is_wide else None

    def narrowed(node: Node, axis: int) -> Node:
        return (narrow_mask if node.shape == seed.shape else ops.narrow)(node, axis, start, count)

    for user, user_axis in pending:
        for node, axis in zip(user.inputs, steps[user, user_axis], strict=True):
            if axis is not None and (node, axis) not in steps and (axes := cut_through(node, axis)):
                steps[node, axis] = axes
                pending.append((node, axis))
    for node, axis in sorted(steps, key=lambda step: step[0].serial):
        with located(node.source):
            operands = [
                new[x] if rows is None else parts.get((x, rows)) or narrowed(new[x], rows)
                for x, rows in zip(node.inputs, steps[node, axis], strict=True)
            ]
            shape = {"shape": with_axis(node.shape, axis, count)} if axis is not None and "shape" in node.attrs else {}
            part = parts[node, axis] = node.op(*operands, **{**node.attrs, **shape})
            if axis is None:
                new[node] = new[node] + part if node in new else part
    return {node: parts[node, axis] for node, (axis, _) in subgraph.members.items()}


def _write_out(subgraph: Subgraph, new: dict[Node, Node], count: int) -> None:
    edges = [subgraph.seed.rows * number // count for number in range(count + 1)]
    _concatenate(
        subgraph, new, [_chunk(subgraph, new, start, stop - start) for start, stop in itertools.pairwise(edges)]
    )


def _concatenate(subgraph: Subgraph, new: dict[Node, Node], chunks: list[dict[Node, Node]]) -> None:
    for node, (axis, _) in subgraph.members.items():
        if axis is not None:
            whole = ops.concat([chunk[node] for chunk in chunks], axis)
            new[node] = ops.narrow(whole, axis, 0, node.shape[axis])  # Equal sizes can differ in form.


def _loop(subgraph: Subgraph, new: dict[Node, Node], height: Size, loop_number: int) -> None:
    rows = subgraph.seed.rows
    if subgraph.seed.is_batched or not subgraph.sums:
        _loop_over(subgraph, new, rows, height, loop_number)
        return
    # The last chunk follows the loop, so that a weight's update fuses with its gradient and a short call stores none.
    looped = maximum(rows - 1, 0) // height * height
    _loop_over(subgraph, new, looped, height, loop_number)
    earlier = {node: new[node] for node in subgraph.members}
    _concatenate(subgraph, new, [earlier, _chunk(subgraph, new, looped, maximum(rows - looped, 0))])


def _loop_over(subgraph: Subgraph, new: dict[Node, Node], rows: Size, height: Size, loop_number: int) -> None:
    """The leading rows. Unless they make whole chunks, one runs even for no rows, which sets the sums."""
    is_whole = divides(height, rows)
    count = rows // height if is_whole else maximum(ceil_divide(rows, height), 1)
    index = chunk_index(loop_number, count)
    numbers = {node: number for number, node in enumerate(subgraph.members)}

    def count_from(start: Size) -> Size:
        return height if is_whole else minimum(height, rows - start)

    def in_order(chunks: Node, shape: Shape, axis: int) -> Node:
        """Chunks lie end to end, so one chunk alone is laid out as the whole would be."""

        def position(*at: Size) -> list[Size]:
            start = at[axis] // height * height
            within = flatten(with_axis(at, axis, at[axis] - start), with_axis(shape, axis, count_from(start)))
            return [start * product(with_axis(shape, axis, 1)) + within]

        return ops.reshape(chunks, shape) if product(shape[:axis]) == 1 else ops.remap(chunks, shape, position)

    for node in subgraph.sums:
        with located(node.source):
            previous = PREVIOUS(index=index, number=numbers[node], type=node.type)
            new[node] = ops.select(ops.size_value(index).equals(0), 0, previous)
    parts = _chunk(subgraph, new, index * height, count_from(index * height))
    results = {}
    for node, (axis, _) in subgraph.members.items():
        join = functools.partial(CHUNKS, index=index, number=numbers[node])
        if axis is None:
            results[node] = join(new[node], offset=0, length=node.numel * (minimum(count, 1) if is_whole else 1))
        else:
            row = product(with_axis(node.shape, axis, 1))
            results[node] = join(parts[node], offset=index * height * row, length=rows * row)
    for node, (axis, _) in subgraph.members.items():
        with located(node.source):
            if axis is None:  # If no chunk ran, it is all padding.
                new[node] = ops.reshape(ops.pad(results[node], [0], [node.numel - results[node].numel]), node.shape)
            else:
                new[node] = in_order(results[node], with_axis(node.shape, axis, rows), axis)


def _chunked(
    graph: Graph, subgraphs: list[Subgraph], chunks: Chunking, loop_numbers: Iterator[int]
) -> tuple[Graph, dict[Node, Node]]:
    """The subgraphs' spans do not overlap. Also gives the copy of each node."""
    new = {node: node for node in graph.parameters}
    members = {node for subgraph in subgraphs for node in subgraph.members}
    ends = {next(reversed(subgraph.members)): subgraph for subgraph in subgraphs}
    followers: list[Node] = []  # They wait for the end of the subgraph that they depend on.
    for node in graph.nodes:
        if subgraph := ends.get(node):
            if chunks.loops(subgraph.seed):
                _loop(subgraph, new, chunks.height(subgraph.seed), next(loop_numbers))
            else:
                _write_out(subgraph, new, min(chunks.typical_count(subgraph.seed), chunks.most))
            for follower in followers:
                new[follower] = follower.with_inputs([new[operand] for operand in follower.inputs])
            followers = []
        elif node not in members and node not in new:
            if all(operand in new for operand in node.inputs):
                new[node] = node.with_inputs([new[operand] for operand in node.inputs])
            else:
                followers.append(node)
    return graph.with_results(new), new


def _outgrows_its_operands(graph: Graph, seed: Seed, family: set[Node]) -> bool:
    """Whatever the typical sizes are, as attention's scores, a vocabulary's logits and pairwise distances do."""
    roles = roles_of(seed.node)
    depth, users = roles.extent(roles.summed), (user for node in family for user in graph.users[node])
    is_softmax = any(node.op is EXP for node in family) and (
        seed.is_batched or any(user.attrs.get("combiner") == "max" for user in users)
    )
    if not isinstance(seed.columns, int):
        return is_softmax or (seed.is_quadratic and isinstance(depth, int))
    is_wide = seed.columns > (_WIDENING if is_softmax else _EXTREME_WIDENING) * hint_of(depth)
    return is_wide and (is_softmax if seed.is_batched else seed.columns >= _FEWEST_CLASSES)


def _is_widening(seed: Seed) -> bool:
    return not seed.is_batched and typical_bytes(seed.node) > sum(map(typical_bytes, seed.node.inputs))


def _saves_memory(subgraph: Subgraph, chunks: Chunking) -> bool:
    whole, count = typical_bytes(subgraph.seed.node), min(chunks.typical_count(subgraph.seed), chunks.most)
    return count > 1 and whole // count + sum(map(typical_bytes, subgraph.sums)) < 0.8 * whole


def _subgraphs(graph: Graph, nodes: Collection[Node], chunks: Chunking) -> Iterator[list[Subgraph]]:
    """Those of each seed that outgrows its operands, and of the largest other candidate, which sets the peak."""
    seeds = [x for x in map(Seed.of, nodes) if x and (chunks.loops(x) or chunks.typical_count(x) > 1)]
    if not seeds:
        return
    large = (seed for seed in seeds if _is_widening(seed) and chunks.typical_count(seed) > 1)
    largest = max(large, key=lambda seed: typical_bytes(seed.node), default=None)
    finder, seen = SubgraphFinder(graph), set[Node]()
    for seed in sorted(seeds, key=lambda seed: seed != largest):
        if seed.node not in seen:
            seen |= (family := finder.family(seed))
            outgrows = _outgrows_its_operands(graph, seed, family)
            subgraphs = finder.subgraphs(seed, family) if outgrows or seed == largest else []
            can_grow = outgrows and chunks.loops(seed)
            if subgraphs and (can_grow or all(_saves_memory(subgraph, chunks) for subgraph in subgraphs)):
                yield subgraphs


def chunk_huge_intermediates(graph: Graph, chunks: Chunking = _FOR_CPU) -> Graph:
    """Subgraphs that interleave with others, as two heads of one loss do, wait for a further round."""
    candidates, loop_numbers = graph.nodes, itertools.count()
    while True:
        chosen, waiting, taken = list[Subgraph](), list[Node](), set[int]()
        for subgraphs in _subgraphs(graph, candidates, chunks):
            serials = {serial for subgraph in subgraphs for serial in subgraph.span}
            if taken.isdisjoint(serials):
                chosen += subgraphs
                taken |= serials
            else:
                waiting.append(subgraphs[0].seed.node)
        if not chosen:
            return graph
        graph, new = _chunked(graph, chosen, chunks, loop_numbers)
        candidates = [new[node] for node in waiting if new[node] in graph.users]
