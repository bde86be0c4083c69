"""Tiles chains of kernels along a shared batch axis, so that the values between them stay in cache.

Attention's scores are the main case: each thread takes one head at a time through every kernel that touches them.
"""

import sys
from dataclasses import dataclass, field

from graphkiln.fusion.candidates import Candidate, make_candidate
from graphkiln.fusion.clusters import Cluster
from graphkiln.fusion.topological_order import Order, Ordered
from graphkiln.ir import Node
from graphkiln.ir.ops.maps import CAST, RECOMPUTE
from graphkiln.ir.ops.reductions import roles_of
from graphkiln.ir.ops.views import RESHAPE
from graphkiln.ir.symbolic import Size, Symbol, at_most, divides
from graphkiln.passes.lifetimes import LONG_GAP

UNTILED = sys.maxsize  # threads, for a target whose kernels each fill the machine


@dataclass(eq=False)
class TileGroup(Ordered):
    """Kernels that run together, tile by tile. Tile `t` of each reads only slice `t` of the group's own values."""

    tiles: Size | None = None
    loop: Symbol | None = None
    clusters: list[Cluster] = field(default_factory=list)
    values: set[Node] = field(default_factory=set)

    @property
    def reads(self) -> set[Node]:
        return {value for cluster in self.clusters for value in cluster.reads}

    def splits_rows(self) -> bool:
        """Whether any of a tile's rows need only the same rows of the group's values, as attention's queries do."""
        products = [cluster for cluster in self.clusters if cluster.contraction]
        heights = {_separable_rows(cluster.candidates[0], self.values) for cluster in products}
        if self.tiles is None or len(heights) != 1 or (rows := heights.pop()) is None:
            return False
        return all(
            not cluster.block and (cluster.contraction or divides(self.tiles * rows, cluster.extent // cluster.width))
            for cluster in self.clusters
            if cluster.width is not None
        )


def _batch_of(cluster: Cluster) -> Size | None:
    if not cluster.contraction or cluster.writes_state:
        return None
    roles = roles_of(cluster.contraction)
    return roles.extent(roles.batch) if roles.batch else None


def _batch_leads(contraction: Node, side: str) -> bool:
    return bool(contraction.attrs[side].startswith(roles_of(contraction).batch))


def _writes_slices(cluster: Cluster) -> bool:
    return not cluster.contraction or _batch_leads(cluster.contraction, "result")


def _as_stored(operand: Node, contraction: Candidate) -> Node:
    while operand in contraction.tree and operand.op in (RESHAPE, CAST):
        operand = operand.inputs[0]
    return operand


def _operands_read_slices(contraction: Candidate, values: set[Node]) -> bool:
    """Whether `values` reach the contraction only as whole operands with the batch in front."""
    for side, given in zip(("left", "right"), contraction.root.inputs, strict=True):
        if (operand := _as_stored(given, contraction)) in contraction.tree:
            if not values.isdisjoint(make_candidate(operand, set(contraction.reads)).reads):
                return False
        elif operand in values and not _batch_leads(contraction.root, side):
            return False
    return True


def _separable_rows(contraction: Candidate, values: set[Node]) -> Size | None:
    """How many rows it has, if they follow the batch in its result, and in any operand that is among `values`."""
    node, roles = contraction.root, roles_of(contraction.root)
    terms = [node.attrs["result"]]
    for side, operand in zip(("left", "right"), node.inputs, strict=False):
        terms += [node.attrs[side]] * (_as_stored(operand, contraction) in values)
    leads = roles.rows and all(term.startswith(roles.batch + roles.rows) for term in terms)
    return roles.extent(roles.rows) if leads else None


def _is_recomputed(cluster: Cluster) -> bool:
    """Such a contraction is meant to run late, not beside the one that it repeats."""
    return bool(cluster.contraction) and any(node.op is RECOMPUTE for node in cluster.candidates[0].tree)


def _can_join(cluster: Cluster, group: TileGroup) -> bool:
    if group.tiles is None or cluster.loop != group.loop:
        return False
    if _is_recomputed(cluster) > _is_recomputed(group.clusters[0]):
        return False
    if cluster.time - group.clusters[-1].time >= LONG_GAP:
        return False  # Joining would pull whatever it needs, rebuilt values too, into the forward pass.
    if cluster.contraction:
        if _batch_of(cluster) != group.tiles or not _operands_read_slices(cluster.candidates[0], group.values):
            return False
    elif (
        not cluster.stitched
        or cluster.width is None
        or cluster.block
        or not divides(group.tiles, cluster.extent // cluster.width)
    ):
        return False
    if any(not _writes_slices(member) and not cluster.reads.isdisjoint(member.held) for member in group.clusters):
        return False
    reads = [
        candidate.reads[value]
        for candidate in cluster.candidates
        if candidate.root is not cluster.contraction
        for value in group.values.intersection(candidate.reads)
    ]
    return not reads or (_writes_slices(cluster) and all(None not in accesses for accesses in reads))


def form_tile_groups(clusters: list[Cluster], threads: int) -> list[TileGroup]:
    """Every cluster lands in one group, most of them alone. The groups come in an order that can run.

    A group needs a tile for each of `threads`. A call with more threads cuts the tiles' rows, or shares each kernel.
    """
    order = Order()
    groups: list[TileGroup] = []
    homes: dict[Ordered, TileGroup] = {}
    for cluster in clusters:
        needs = list(dict.fromkeys(homes[need] for need in cluster.needs))
        if not cluster.candidates and len(needs) == 1:
            homes[cluster] = needs[0]
            continue
        for group in sorted(needs, key=lambda group: group.position, reverse=True):
            if _can_join(cluster, group) and order.add_needs(group, needs):
                break
        else:
            tiles = _batch_of(cluster)
            is_tiled = threads != UNTILED and tiles is not None and not at_most(tiles, threads - 1)
            group = TileGroup(tiles=tiles if is_tiled else None, loop=cluster.loop)
            order.append(group, needs)
            groups.append(group)
        group.clusters.append(cluster)
        group.values.update(cluster.held)
        homes[cluster] = group
    return sorted(groups, key=lambda group: group.position)
