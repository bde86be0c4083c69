"""The fusion driver: rewrites a graph of primitives as a graph of kernels, in execution order."""

from collections import Counter
from collections.abc import Mapping

from graphkiln.fusion.bodies import Bodies
from graphkiln.fusion.clusters import Cluster, Preferences, form_clusters
from graphkiln.fusion.roots import with_own_buffers
from graphkiln.fusion.schedule import schedule
from graphkiln.fusion.tile_groups import form_tile_groups
from graphkiln.fusion.topological_order import Ordered
from graphkiln.ir import Graph, Kind, Node, Tensor, ops
from graphkiln.ir.ops.chunks import CHUNKS
from graphkiln.ir.ops.effects import ASSIGN, CHECK, HOST, LOAD
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.views import JOIN, RESHAPE, without_reshapes
from graphkiln.ir.symbolic import of_atom
from graphkiln.passes.lifetimes import data_inputs

_LOOP_COSTS = {Kind.CONTRACT: 1 << 20, Kind.REDUCE: 4}  # beside the vector instructions for each element


def fuse(graph: Graph, threads: int, preferences: Preferences | None = None) -> Graph:
    """Besides kernels, the result holds only host ops, sources, reshapes and state ops.

    A kernel's token names everything that it must follow. An assign takes a kernel output that nothing else
    uses, and the kernel may store it straight into the ref.
    """
    graph = with_own_buffers(graph)
    clusters = form_clusters(graph, preferences or Preferences())
    fused = _KernelGraph(graph, clusters)
    for number, group in enumerate(schedule(form_tile_groups(clusters, threads))):
        region = (number, group.tiles) if len(group.clusters) > 1 else None
        placement = {"region": region, "splits_rows": bool(region) and group.splits_rows()}
        for cluster in group.clusters:
            fused.add(cluster, placement)
    return Graph(graph.parameters, [fused.value(output) for output in graph.outputs], fused.effects)


def contraction_kernels(graph: Graph, preferences: Preferences) -> list[Node]:
    """The kernel that each contraction in turn would be in, so that a target can choose for it knowing its epilogue."""
    graph = with_own_buffers(graph)
    clusters = form_clusters(graph, preferences)
    fused = _KernelGraph(graph, clusters)
    for cluster in clusters:
        fused.add(cluster, {})
    homes = {cluster.contraction: cluster for cluster in clusters}
    return [fused.finished[homes[node]] for node in graph.nodes if node.op is CONTRACT]


def _sources(nodes: set[Node]) -> tuple[str, ...]:
    """The one that costs most comes first. Those that only give a view count if there are no others."""
    costs = Counter[str]()
    for node in nodes:
        if node.source and node.inputs:
            costs[node.source] += int(node.op.cost) + _LOOP_COSTS.get(node.op.kind, 0) + (not node.op.source_index)
    return tuple(sorted(+costs or costs, key=lambda source: (-costs[source], source)))


class _KernelGraph:
    """The fused graph while it is built. Each cluster adds a kernel or a host op, with a token for its dependencies."""

    def __init__(self, graph: Graph, clusters: list[Cluster]) -> None:
        self.effects: list[Node] = []
        self._start = ops.update_state()
        self._bodies = Bodies()
        self._values = {node: node for node in graph.parameters}
        self.finished: dict[Ordered, Node] = {}
        self._stored = {without_reshapes(output) for output in graph.outputs}
        self._stored.update(*(cluster.reads.difference(cluster.held) for cluster in clusters))
        self._check_ranks = {node: rank for rank, node in enumerate(n for n in graph.nodes if n.op is CHECK)}

    def value(self, node: Node) -> Node:
        if node not in self._values:
            if node.op is LOAD:
                self._values[node] = LOAD(node.inputs[0], self._values.get(node.inputs[1], self._start))
            else:
                assert node.op in (RESHAPE, ITEM, JOIN, CHUNKS) or not node.inputs, f"no kernel computes {node}"
                self._values[node] = node.with_inputs([self.value(operand) for operand in node.inputs])
        return self._values[node]

    def add(self, cluster: Cluster, placement: Mapping[str, object]) -> None:
        if not cluster.candidates:
            return
        token = self._token_before(cluster)
        if (first := cluster.candidates[0].root).op is HOST:
            host = first.with_inputs([token, *map(self.value, data_inputs(first))])
            self.finished[cluster] = self._values[first] = host
            self.effects.append(ops.item(host, 0))
        else:
            self.finished[cluster] = self._add_kernel(cluster, token, placement)

    def _token_before(self, cluster: Ordered) -> Node:
        for need in cluster.needs:
            if need not in self.finished:  # It has no kernel of its own.
                self.finished[need] = self._token_before(need)
        return ops.update_state(*(self.finished[need] for need in cluster.needs))

    def _add_kernel(self, cluster: Cluster, token: Node, placement: Mapping[str, object]) -> Node:
        roots = [candidate.root for candidate in cluster.candidates]
        kept = [root for root in roots if root in self._stored or not isinstance(root.type, Tensor)]
        inside = {node for candidate in cluster.candidates for node in candidate.tree if node.op is not ASSIGN}
        outputs = [without_reshapes(root.inputs[1]) if root.op is ASSIGN else root for root in kept]
        body, arguments, sizes = self._bodies.instance(inside, outputs)
        kernel = KERNEL(
            token,
            *map(self.value, arguments),
            body=body,
            sizes=sizes,
            **placement,
            loop=of_atom(cluster.loop) if cluster.loop else 0,
            check_ranks=tuple(self._check_ranks[root] for root in kept if root.op is CHECK),
            result_sources=tuple(
                root.source for root in outputs for _ in range(len(root.type) if isinstance(root.type, tuple) else 1)
            ),
            sources=_sources(inside),
        )
        for position, root in enumerate(kept):
            result = ops.item(kernel, position)
            if root.op is ASSIGN:
                self.effects.append(ASSIGN(root.inputs[0], ops.reshape(result, root.inputs[1].shape), token))
                self._values[root] = self.effects[-1]
            elif root.op is CHECK:
                self.effects.append(result)
            else:
                self._values[root] = kernel if isinstance(root.type, tuple) else result
        return kernel
