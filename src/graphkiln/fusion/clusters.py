"""Greedy producer-consumer and sibling fusion: merges candidates into clusters, each of which becomes one kernel."""

from dataclasses import dataclass, field
from operator import attrgetter

from graphkiln.fusion.candidates import Access, Candidate, make_candidate
from graphkiln.fusion.roots import choose_roots, free_to_clone, is_whole
from graphkiln.fusion.topological_order import Order, Ordered
from graphkiln.ir import Graph, Kind, Node
from graphkiln.ir.ops.chunks import CHUNKS, chunk_loops, loop_of
from graphkiln.ir.ops.collectives import VOTE, is_call
from graphkiln.ir.ops.effects import ASSIGN, CHECK, HOST, LOAD
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, CONTRACT, SEGMENT_REDUCE, roles_of, row_length
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.symbolic import Size, Symbol, hint_of, product
from graphkiln.passes.lifetimes import LONG_GAP, Clock, is_large
from graphkiln.passes.reductions import NARROW_ROW

_LARGEST_CLUSTER = 224  # nodes; more would spill registers and slow compilation
_MOST_READERS = 8  # A value with more readers is shared machinery, and joining it only makes kernels differ.
_MOST_SLICES = 16  # More streams than this evict each other.


@dataclass(eq=False)
class Cluster(Ordered):
    """Candidates that share one loop nest over `extent` positions. A reduction splits them into rows of `width`."""

    extent: Size = 0
    time: int = 0  # of its first candidate, in contractions
    loop: Symbol | None = None  # the index of the chunk loop that it is in
    width: Size | None = None
    block: int | None = None
    contraction: Node | None = None
    stitched: bool = False  # has reductions along rows, and so several passes over each row
    writes_state: bool = False
    closed: bool = False
    size: int = 0
    candidates: list[Candidate] = field(default_factory=list)
    held: dict[Node, Access] = field(default_factory=dict)  # the only way in which members may read each root

    @property
    def reads(self) -> set[Node]:
        return {value for candidate in self.candidates for value in candidate.reads}

    def scale_for(self, candidate: Candidate) -> Size | None:
        """How many of the loop's positions one of the candidate's covers, or None if its loop does not fit."""
        root = candidate.root
        if self.closed or _starts_cluster(root) or self.size + len(candidate.tree) > _LARGEST_CLUSTER:
            return None
        if (root.op is CHECK) != (self.candidates[0].root.op is CHECK):
            return None  # Alone, checks of inputs run first, and the commit delays nothing.
        if root.op is ASSIGN and self.stitched:
            return None  # A later pass over the row might need the old value.
        if candidate.extent == self.extent:
            return 1 if self._takes_shape_of(root) else None
        is_plain = root.op.kind in (Kind.MAP, Kind.VIEW)
        fits_rows = self.stitched and self.width is not None and candidate.extent * self.width == self.extent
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

    def add(self, candidate: Candidate, scale: Size) -> None:
        root = candidate.root
        self.candidates.append(candidate)
        self.size += len(candidate.tree)
        self.held[root] = scale
        self.writes_state |= root.op is ASSIGN
        if (width := row_length(root)) is not None:
            self.stitched, self.width, self.held[root] = True, width, width
        elif root.op is BLOCK_REDUCE:
            self.width, self.block, self.held[root] = root.shape[1], root.attrs["block"], None
        elif root.op is CONTRACT:
            self.contraction = root
        # Narrow segments run one lane at a time, which must not slow their users down.
        narrow = root.op is SEGMENT_REDUCE and hint_of(product(root.shape[1:])) < NARROW_ROW
        self.closed |= narrow or root.op is HOST or is_whole(root) or root.op.kind is Kind.SCAN


class Preferences:
    """A target's profitability heuristics for fusion. Legality is decided here, for all targets."""

    def roots(self, graph: Graph) -> set[Node]:
        return choose_roots(graph, (), free_to_clone(graph))

    def admits(self, cluster: Cluster, candidate: Candidate) -> bool:
        return True

    def shares_reads(self, cluster: Cluster, candidate: Candidate) -> bool:
        """Whether a map should join a cluster that reads one of its operands in a way that fusion cannot follow."""
        return not (cluster.contraction or cluster.stitched)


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
    """Places each candidate, in topological order, in the first cluster that it can legally join, or in a new one."""

    def __init__(self, graph: Graph, preferences: Preferences) -> None:
        self._admits, self._shares_reads = preferences.admits, preferences.shares_reads
        roots = preferences.roots(graph)
        copies = {node.inputs[0]: loop_of(node) for node in graph.nodes if node.op is CHUNKS}
        self._loops = chunk_loops(graph) | copies
        self.candidates = [make_candidate(root, roots) for root in _loops_together(graph, roots, self._loops)]
        self._loop_reads: dict[Symbol, dict[Node, None]] = {index: {} for index in copies.values()}
        self._loop_clusters: dict[Symbol, list[Cluster]] = {index: [] for index in copies.values()}
        self.clusters: list[Cluster] = []
        self._order = Order()
        self._homes: dict[Node, Cluster] = {}
        self._readers: dict[Node, list[Candidate]] = {}
        for candidate in self.candidates:
            for value in candidate.reads:
                self._readers.setdefault(value, []).append(candidate)
            if index := self._loops.get(candidate.root):
                self._loop_reads[index] |= {value: None for value in candidate.reads if self._loops.get(value) != index}
        self._loads = {node.inputs[0]: node for node in reversed(graph.nodes) if node.op is LOAD}  # each ref's first
        self._clock = Clock(graph)
        self._last_host: list[Cluster] = []
        self._fallible: dict[Cluster, None] = {}
        self._commit: Cluster | None = None
        self._has_voted = False  # Once ranks have, the commit waits for no later host op.

    def place(self, candidate: Candidate) -> None:
        self._merge_producers(candidate)
        needs = self._needs(candidate)
        for cluster in self._clusters_to_try(candidate):
            scale = self._scale_in(cluster, candidate)
            if (
                scale is not None
                and self._is_local(candidate, cluster, scale)
                and self._order.add_needs(cluster, needs)
            ):
                break
        else:
            index = self._loops.get(candidate.root)
            time = self._clock.times[candidate.root] + self._clock.gaps.get(candidate.root, 0)
            cluster, scale = Cluster(extent=candidate.extent, time=time, loop=index), 1
            if index:
                self._loop_clusters[index].append(cluster)
            self._order.append(cluster, needs)
            self.clusters.append(cluster)
        cluster.add(candidate, scale)
        self._homes[candidate.root] = cluster
        if candidate.root.op is CHECK or (candidate.root.op is HOST and not self._has_voted):
            self._fallible[cluster], self._commit = None, None
        if candidate.root.op is HOST:
            self._last_host = [cluster]
            self._has_voted |= is_call(candidate.root, VOTE)

    def _scale_in(self, cluster: Cluster, candidate: Candidate) -> Size | None:
        scale = cluster.scale_for(candidate) if cluster.loop == self._loops.get(candidate.root) else None
        return scale if scale is not None and self._admits(cluster, candidate) else None

    def _merge_producers(self, candidate: Candidate) -> None:
        """A candidate joins only one cluster, so its producers merge first, where the later one is a plain map."""
        streamed = [self._homes[v] for v, accesses in candidate.reads.items() if v in self._homes and accesses == {1}]
        if len(producers := sorted(dict.fromkeys(streamed), key=lambda cluster: cluster.position)) < 2:
            return
        *_, early, late = producers
        is_plain = all(
            member.root.op.kind in (Kind.MAP, Kind.VIEW) and member.root.op is not CHECK for member in late.candidates
        )
        if not is_plain or early.size + late.size > _LARGEST_CLUSTER or self._is_too_early(late.candidates[0], early):
            return
        fits = all(self._scale_in(early, part) == 1 and self._is_local(part, early, 1) for part in late.candidates)
        if fits and self._order.add_needs(early, late.needs):
            for moved in late.candidates:
                early.add(moved, 1)
                self._homes[moved.root] = early
            late.candidates, late.needs, late.held = [], {early: None}, {}

    def _old_value_readers(self, candidate: Candidate) -> list[tuple[Candidate, set[Access]]]:
        old = self._loads.get(candidate.root.inputs[0]) if candidate.root.op is ASSIGN else None
        return [(x, x.reads[old]) for x in self._readers.get(old, ()) if x is not candidate] if old else []

    def _needs(self, candidate: Candidate) -> list[Cluster]:
        """A chunk loop runs as one: it starts after all that it reads, and ends before anything that needs a part."""
        index = self._loops.get(candidate.root)
        reads = [*candidate.reads, *(self._loop_reads[index] if index else ())]
        producers = (value.inputs[0] if value.op is ITEM else value for value in reads)
        needs = [self._homes[producer] for producer in producers if producer in self._homes]
        if candidate.root.op is HOST:
            needs += self._fallible if is_call(candidate.root, VOTE) else self._last_host
        if candidate.root.op is ASSIGN:
            if not self._commit:
                self._commit = Cluster()
                self._order.append(self._commit, self._fallible)
                self.clusters.append(self._commit)
            needs += [
                self._commit,
                *(self._homes[reader.root] for reader, _ in self._old_value_readers(candidate)),
            ]
        other_loops = dict.fromkeys(need.loop for need in needs if need.loop and need.loop != index)
        return needs + [cluster for loop in other_loops for cluster in self._loop_clusters[loop]]

    def _clusters_to_try(self, candidate: Candidate) -> list[Cluster]:
        """Producers' clusters, latest first; then those that already stream one of the candidate's operands."""
        producers, siblings = [], []
        for value, accesses in candidate.reads.items():
            readers = self._readers[value]
            if value.op is ASSIGN or (len(readers) > _MOST_READERS and value.numel == 1):
                continue
            if value in self._homes and None not in accesses:
                producers.append(self._homes[value])
            if accesses == {1} and value.numel != 1 and len(readers) <= _MOST_READERS:
                streaming = (reader.root for reader in readers if reader.reads[value] == {1})
                siblings += [self._homes[root] for root in streaming if root in self._homes]
            elif (
                is_large(value) and len(readers) <= 4 * _MOST_SLICES and candidate.root.op.kind in (Kind.MAP, Kind.VIEW)
            ):
                slicing = (self._homes[reader.root] for reader in readers if reader.root in self._homes)
                siblings += [
                    cluster
                    for cluster in slicing
                    if self._shares_reads(cluster, candidate) and len(cluster.candidates) < _MOST_SLICES
                ]
        by_lateness = (sorted(found, key=attrgetter("position"), reverse=True) for found in (producers, siblings))
        return [cluster for found in by_lateness for cluster in found if not self._is_too_early(candidate, cluster)]

    def _is_too_early(self, candidate: Candidate, cluster: Cluster) -> bool:
        """Computing a value long before its use would keep it alive all that time."""
        gap = self._clock.times[candidate.root] - cluster.time
        return gap >= LONG_GAP and candidate.root in self._clock.urgent and candidate.root.op is not COPY

    def _is_local(self, candidate: Candidate, cluster: Cluster, scale: Size) -> bool:
        """Whether the candidate shares data with the cluster only at the position that the loop is at."""
        for value, accesses in candidate.reads.items():
            if value in cluster.held:
                held = cluster.held[value]
                if any(access is None or access * scale != held for access in accesses):
                    return False
        overwritten = self._old_value_readers(candidate)
        return all(accesses == {1} for reader, accesses in overwritten if self._homes[reader.root] is cluster)


def form_clusters(graph: Graph, preferences: Preferences) -> list[Cluster]:
    """The clusters in an order that can run. One with no candidates only passes on its needs."""
    clustering = _Clustering(graph, preferences)
    for candidate in clustering.candidates:
        clustering.place(candidate)
    return sorted(clustering.clusters, key=lambda cluster: cluster.position)
