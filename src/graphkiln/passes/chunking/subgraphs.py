"""Finds the subgraph that must run chunk by chunk, so that a contraction's result is never materialised whole."""

import functools
from typing import NamedTuple

from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.graph import reachable
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.maps import CAST
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.views import RESHAPE
from graphkiln.ir.symbolic import Size, at_most, product
from graphkiln.passes.chunking.rows import Axes, follow_rows, same_axis
from graphkiln.passes.lifetimes import LONG_GAP, Clock

FEWEST_ROWS = 96  # of a chunk, since each packs the other operand again


class Seed(NamedTuple):
    """A contraction whose result may be chunked, and the axis that holds its rows. Only one operand has that axis."""

    node: Node
    axis: int

    @staticmethod
    def of(node: Node) -> "Seed | None":
        if node.op is not CONTRACT:
            return None
        left, right, result = (node.attrs[term] for term in ("left", "right", "result"))
        axes = [axis for axis, letter in enumerate(result[:-1]) if (letter in left) != (letter in right)]
        long = [axis for axis in axes if not at_most(node.shape[axis], FEWEST_ROWS)]
        return Seed(node, long[-1]) if long else None

    @property
    def rows(self) -> Size:
        return self.node.shape[self.axis]

    @property
    def columns(self) -> Size:
        return product(self.node.shape[self.axis + 1 :])

    @property
    def is_quadratic(self) -> bool:
        """Whether it pairs the rows of two operands, and both can grow."""
        attrs = self.node.attrs
        sides = {attrs["result"][axis] in attrs["left"] for axis in (self.axis, -1)}
        return len(sides) == 2 and not any(isinstance(self.node.shape[axis], int) for axis in (self.axis, -1))

    @property
    def is_batched(self) -> bool:
        attrs = self.node.attrs
        return any(letter in attrs["left"] and letter in attrs["right"] for letter in attrs["result"])


class Subgraph(NamedTuple):
    """The nodes that are computed together for each chunk. `family` holds the values that are as large as the seed."""

    seed: Seed
    family: set[Node]
    members: dict[Node, tuple[int | None, Axes]]  # in order, with their rows and their operands'

    @property
    def sums(self) -> list[Node]:
        return [node for node, (axis, _) in self.members.items() if axis is None]

    @property
    def span(self) -> range:
        """Of serial numbers."""
        return range(next(iter(self.members)).serial, next(reversed(self.members)).serial + 1)


def _keeps_elements(node: Node) -> bool:
    return (node.op.kind is Kind.MAP and node.op is not CHECK) or node.op is RESHAPE


class SubgraphFinder:
    """Grows subgraphs from the seeds of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._products: set[Node] = set()  # contractions, and what is made from one element by element
        for node in graph.nodes:
            if node.op is CONTRACT or (_keeps_elements(node) and not self._products.isdisjoint(node.inputs)):
                self._products.add(node)

    @functools.cached_property
    def _times(self) -> dict[Node, int]:
        return Clock(self.graph).times

    def family(self, seed: Seed) -> set[Node]:
        """The values of the seed's size that are linked to it element by element."""

        def linked(node: Node) -> list[Node]:
            neighbours = *filter(_keeps_elements, self.graph.users[node]), *node.inputs * _keeps_elements(node)
            return [other for other in neighbours if other in self._products and other.numel == node.numel]

        return set(reachable([seed.node], linked))

    def subgraphs(self, seed: Seed, family: set[Node]) -> list[Subgraph]:
        """They hold every use of the family, or there are none. Scores are made again for uses that come much later."""
        axes = {node: axis for node in family if (axis := same_axis(node, seed.node, seed.axis)) is not None}
        if len(axes) < len(family) or not family.isdisjoint(self.graph.outputs):
            return []
        groups: list[list[Node]] = []
        for node in sorted(family.union(*map(self.graph.users.__getitem__, family)), key=lambda node: node.serial):
            if not groups or (seed.is_batched and self._times[node] - self._times[groups[-1][-1]] >= LONG_GAP):
                groups.append([])
            groups[-1].append(node)
        found = [self._members(group, axes) for group in groups]
        return [Subgraph(seed, family, members) for members in found] if all(found) else []

    def _members(self, group: list[Node], family_axes: dict[Node, int]) -> dict[Node, tuple[int | None, Axes]]:
        members: dict[Node, tuple[int | None, Axes]] = {}
        known, sums = dict(family_axes), set[Node]()
        for node in self._with_all_between(group):
            if not (found := follow_rows(node, known)) or not sums.isdisjoint(node.inputs):
                return {}
            axis, _ = members[node] = found
            if axis is None:
                sums.add(node)
            else:
                known[node] = axis
        # A result that is only rounded next is rounded chunk by chunk.
        for node in known.keys() & members.keys():
            users = self.graph.users[node]
            if len(users) == 1 and users[0].op is CAST and users[0].dtype.is_half:
                members[users[0]] = known[node], [known[node]]
        return dict(sorted(members.items(), key=lambda member: member[0].serial))

    def _with_all_between(self, group: list[Node]) -> list[Node]:
        nodes = self.graph.nodes[self._positions[group[0]] : self._positions[group[-1]] + 1]
        below, above = set(group), set(group)
        for node in nodes:
            if not below.isdisjoint(node.inputs):
                below.add(node)
        for node in reversed(nodes):
            if node in above:
                above.update(node.inputs)
        return [node for node in nodes if node in below and node in above]
