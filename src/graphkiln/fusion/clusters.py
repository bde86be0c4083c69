"""Gathers units into clusters, each of which one loop nest can compute."""

from dataclasses import dataclass, field

from graphkiln.fusion.candidates import Access, Unit, make_unit
from graphkiln.fusion.order import Order, Ordered
from graphkiln.fusion.roots import choose_roots, free_to_clone, is_whole
from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.chunks import CHUNKS, chunk_loops, loop_of
from graphkiln.ir.ops.collectives import VOTE, is_call
from graphkiln.ir.ops.effects import ASSIGN, CHECK, HOST, LOAD
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, CONTRACT, SEGMENT_REDUCE, roles_of, row_length
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.symbolic import Size, Symbol, hint_of, product
from graphkiln.passes.lifetimes import LONG_GAP, Clock, is_large

_LARGEST_CLUSTER = 224  # nodes; more would spill registers and slow compilation
_MOST_READERS = 8  # A value with more readers is shared machinery, and joining it only makes kernels differ.
_MOST_SLICES = 16  # More streams than this evict each other.
_NARROW_ROW = 8


@dataclass(eq=False)
class Cluster(Ordered):
    """A loop over `extent` positions, seen as rows of `width` once any member cares."""

    extent: Size = 0
    time: int = 0  # of its first unit, in contractions
    loop: Symbol | None = None  # the index of the chunk loop that it is in
    width: Size | None = None
    block: int | None = None
    contraction: Node | None = None
    stitched: bool = False  # has reductions along rows, and so several passes over each row
    writes_state: bool = False
    closed: bool = False
    size: int = 0
    units: list[Unit] = field(default_factory=list)
    held: dict[Node, Access] = field(default_factory=dict)  # the only way in which members may read each root

    def scale_for(self, unit: Unit) -> Size | None:
        """How many of the loop's positions one of the unit's covers, or None if its loop does not fit."""
        root = unit.root
        if self.closed or _starts_cluster(root) or self.size + len(unit.tree) > _LARGEST_CLUSTER:
            return None
        if (root.op is CHECK) != (self.units[0].root.op is CHECK):
            return None  # Alone, checks of inputs run first, and the commit delays nothing.
        if root.op is ASSIGN and self.stitched:
            return None  # A later pass over the row might need the old value.
        if unit.extent == self.extent:
            return 1 if self._takes_shape_of(root) else None
        is_plain = root.op.kind in (Kind.MAP, Kind.VIEW)
        fits_rows = self.stitched and self.width is not None and unit.extent * self.width == self.extent
        return self.width if is_plain and fits_rows else None

    def _takes_shape_of(self, root: Node) -> bool:
        if (width := row_length(root)) is not None:
            return not self.contraction and not self.writes_state and self.width in (None, width)
        if root.op is BLOCK_REDUCE:
            width = root.shape[1]
            fits = self.width in (None, width) and self.block in (None, root.attrs["block"])
            return fits and (not self.contraction or _plain_matrix_width(self.contraction) == width)
        has_inner_loop = root.op.kind is Kind.REDUCE
        return not (has_inner_loop and (self.contraction or self.stitched))

    def add(self, unit: Unit, scale: Size) -> None:
        root = unit.root
        self.units.append(unit)
        self.size += len(unit.tree)
        self.held[root] = scale
        self.writes_state |= root.op is ASSIGN
        if (width := row_length(root)) is not None:
            self.stitched, self.width, self.held[root] = True, width, width
        elif root.op is BLOCK_REDUCE:
            self.width, self.block, self.held[root] = root.shape[1], root.attrs["block"], None
        elif root.op is CONTRACT:
            self.contraction = root
        # Narrow segments run one lane at a time, which must not slow their users down.
        narrow = root.op is SEGMENT_REDUCE and hint_of(product(root.shape[1:])) < _NARROW_ROW
        self.closed |= narrow or root.op is HOST or is_whole(root) or root.op.kind is Kind.SCAN


class Preferences:
    """A target's say in fusion, beyond what is legal."""

    def roots(self, graph: Graph) -> set[Node]:
        return choose_roots(graph, (), free_to_clone(graph))

    def admits(self, cluster: Cluster, unit: Unit) -> bool:
        return True


def _starts_cluster(root: Node) -> bool:
    return root.op.kind in (Kind.CONTRACT, Kind.SCAN, Kind.SCATTER, Kind.OPAQUE)


def _plain_matrix_width(contraction: Node) -> Size | None:
    roles = roles_of(contraction)
    return roles.extent(roles.columns) if contraction.attrs["result"] == roles.rows + roles.columns else None


def _loops_together(graph: Graph, roots: set[Node], loops: dict[Node, Symbol]) -> list[Node]:
    """The roots in order, except that each chunk loop, and all that needs it, waits for the loop's last node."""
    ends = {loops[node]: node.serial for node in graph.nodes if node in loops}
    times: dict[Node, int] = {}
    for node in graph.nodes:
        times[node] = ends[loops[node]] if node in loops else max([node.serial, *map(times.__getitem__, node.inputs)])
    return sorted(roots, key=lambda root: (times[root], root not in loops, root.serial))


class _Clustering:
    def __init__(self, graph: Graph, preferences: Preferences) -> None:
        self._admits = preferences.admits
        roots = preferences.roots(graph)
        copies = {node.inputs[0]: loop_of(node) for node in graph.nodes if node.op is CHUNKS}
        self._loops = chunk_loops(graph) | copies
        self.units = [make_unit(root, roots) for root in _loops_together(graph, roots, self._loops)]
        self._loop_reads: dict[Symbol, dict[Node, None]] = {index: {} for index in copies.values()}
        self._loop_clusters: dict[Symbol, list[Cluster]] = {index: [] for index in copies.values()}
        self.clusters: list[Cluster] = []
        self._order = Order()
        self._homes: dict[Node, Cluster] = {}
        self._readers: dict[Node, list[Unit]] = {}
        for unit in self.units:
            for value in unit.reads:
                self._readers.setdefault(value, []).append(unit)
            if index := self._loops.get(unit.root):
                self._loop_reads[index] |= {value: None for value in unit.reads if self._loops.get(value) != index}
        self._loads = {node.inputs[0]: node for node in graph.nodes if node.op is LOAD}
        self._clock = Clock(graph)
        self._last_host: list[Cluster] = []
        self._fallible: dict[Cluster, None] = {}
        self._commit: Cluster | None = None
        self._has_voted = False  # Once ranks have, the commit waits for no later host op.

    def place(self, unit: Unit) -> None:
        self._merge_producers(unit)
        needs = self._needs(unit)
        for cluster in self._candidates(unit):
            scale = self._scale_in(cluster, unit)
            if scale is not None and self._is_local(unit, cluster, scale) and self._order.add_needs(cluster, needs):
                break
        else:
            index = self._loops.get(unit.root)
            cluster, scale = Cluster(extent=unit.extent, time=self._clock.times[unit.root], loop=index), 1
            if index:
                self._loop_clusters[index].append(cluster)
            self._order.append(cluster, needs)
            self.clusters.append(cluster)
        cluster.add(unit, scale)
        self._homes[unit.root] = cluster
        if unit.root.op is CHECK or (unit.root.op is HOST and not self._has_voted):
            self._fallible[cluster] = None
        if unit.root.op is HOST:
            self._last_host = [cluster]
            self._has_voted |= is_call(unit.root, VOTE)

    def _scale_in(self, cluster: Cluster, unit: Unit) -> Size | None:
        scale = cluster.scale_for(unit) if cluster.loop == self._loops.get(unit.root) else None
        return scale if scale is not None and self._admits(cluster, unit) else None

    def _merge_producers(self, unit: Unit) -> None:
        """A unit joins only one cluster, so first a plain map that feeds it moves into an earlier one that does."""
        streamed = [self._homes[v] for v, accesses in unit.reads.items() if v in self._homes and accesses == {1}]
        if len(producers := sorted(dict.fromkeys(streamed), key=lambda each: each.position)) < 2:
            return
        *_, early, late = producers
        is_plain = all(each.root.op.kind in (Kind.MAP, Kind.VIEW) and each.root.op is not CHECK for each in late.units)
        if not is_plain or early.size + late.size > _LARGEST_CLUSTER or self._is_too_early(late.units[0], early):
            return
        fits = all(self._scale_in(early, each) == 1 and self._is_local(each, early, 1) for each in late.units)
        if fits and self._order.add_needs(early, late.needs):
            for each in late.units:
                early.add(each, 1)
                self._homes[each.root] = early
            late.units, late.needs, late.held = [], {early: None}, {}

    def _old_value_readers(self, unit: Unit) -> list[tuple[Unit, set[Access]]]:
        old = self._loads.get(unit.root.inputs[0]) if unit.root.op is ASSIGN else None
        return [(reader, reader.reads[old]) for reader in self._readers.get(old, ())] if old else []

    def _needs(self, unit: Unit) -> list[Cluster]:
        """A chunk loop runs as one: it starts after all that it reads, and ends before anything that needs a part."""
        index = self._loops.get(unit.root)
        reads = [*unit.reads, *(self._loop_reads[index] if index else ())]
        producers = (value.inputs[0] if value.op is ITEM else value for value in reads)
        needs = [self._homes[each] for each in producers if each in self._homes]
        if unit.root.op is HOST:
            needs += self._fallible if is_call(unit.root, VOTE) else self._last_host
        if unit.root.op is ASSIGN:
            if not self._commit:
                self._commit = Cluster()
                self._order.append(self._commit, self._fallible)
                self.clusters.append(self._commit)
            needs += [
                self._commit,
                *(self._homes[reader.root] for reader, _ in self._old_value_readers(unit)),
            ]
        other_loops = dict.fromkeys(need.loop for need in needs if need.loop and need.loop != index)
        return needs + [cluster for loop in other_loops for cluster in self._loop_clusters[loop]]

    def _candidates(self, unit: Unit) -> list[Cluster]:
        """Producers' clusters, latest first; then those that already stream one of the unit's operands."""
        producers, siblings = [], []
        for value, accesses in unit.reads.items():
            readers = self._readers[value]
            if len(readers) > _MOST_READERS and value.numel == 1:
                continue
            if value in self._homes and None not in accesses:
                producers.append(self._homes[value])
            if accesses == {1} and value.numel != 1 and len(readers) <= _MOST_READERS:
                streaming = (each.root for each in readers if each.reads[value] == {1})
                siblings += [self._homes[root] for root in streaming if root in self._homes]
            elif is_large(value) and len(readers) <= 4 * _MOST_SLICES and unit.root.op.kind in (Kind.MAP, Kind.VIEW):
                slicing = (self._homes[each.root] for each in readers if each.root in self._homes)
                siblings += [
                    each
                    for each in slicing
                    if not (each.contraction or each.stitched) and len(each.units) < _MOST_SLICES
                ]
        by_lateness = (sorted(found, key=lambda each: each.position, reverse=True) for found in (producers, siblings))
        return [cluster for found in by_lateness for cluster in found if not self._is_too_early(unit, cluster)]

    def _is_too_early(self, unit: Unit, cluster: Cluster) -> bool:
        """Computing a value long before its use would keep it alive all that time."""
        gap = self._clock.times[unit.root] - cluster.time
        return gap >= LONG_GAP and unit.root in self._clock.urgent and unit.root.op is not COPY

    def _is_local(self, unit: Unit, cluster: Cluster, scale: Size) -> bool:
        """Whether the unit shares data with the cluster only at the position that the loop is at."""
        for value, accesses in unit.reads.items():
            if value in cluster.held:
                held = cluster.held[value]
                if any(access is None or access * scale != held for access in accesses):
                    return False
        overwritten = self._old_value_readers(unit)
        return all(accesses == {1} for reader, accesses in overwritten if self._homes[reader.root] is cluster)


def form_clusters(graph: Graph, preferences: Preferences) -> list[Cluster]:
    """The clusters in an order that can run. One with no units only passes on its needs."""
    clustering = _Clustering(graph, preferences)
    for unit in clustering.units:
        clustering.place(unit)
    return sorted(clustering.clusters, key=lambda cluster: cluster.position)
