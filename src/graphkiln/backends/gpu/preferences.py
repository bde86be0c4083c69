"""The GPU's heuristics for fusion, and for splitting long reductions."""

from dataclasses import dataclass

from graphkiln.backends.gpu.codegen.memory_bound import fits_in_registers
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.passes.cloning import cheaper_to_clone
from graphkiln.backends.gpu.schedules import rows_per_block
from graphkiln.fusion.candidates import Candidate
from graphkiln.fusion.clusters import Cluster, Preferences
from graphkiln.fusion.roots import choose_roots
from graphkiln.ir import DType, Graph, Kind, Node
from graphkiln.ir.ops.effects import ASSIGN, LOAD
from graphkiln.ir.ops.maps import ADD, CAST, COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE, CONTRACT, row_length
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, REMAP, RESHAPE, TRANSPOSE, without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.lifetimes import data_inputs
from graphkiln.passes.reductions import THIN, Cuts

_LARGEST_EPILOGUE = 96  # nodes
_MOST_EPILOGUE_STREAMS = 4
_UPDATED_FOR_EACH_MULTIPROCESSOR = 2 * 128 * 128  # With two tiles, one's update overlaps the other's product.


def _narrows_early(node: Node, gpu: Gpu) -> bool:
    """A product is stored as narrow as it ends up, and slow or scalar float64 work is not left to every thread."""
    if node.op is not CAST or node.dtype.itemsize >= node.inputs[0].dtype.itemsize:
        return False
    source = without_reshapes(node.inputs[0])
    terms = source.inputs if source.op is ADD else [source]
    is_slow = source.dtype is DType.F64 and source.op is not PARAMETER and not (node.rank and gpu.has_fast_float64)
    return is_slow or any(without_reshapes(term).op is CONTRACT for term in terms)


def _stitchable(graph: Graph, stored: set[Node]) -> set[Node]:
    """The maps that lead to a reduction along rows, back to the `stored` values that its kernel reads anyway."""
    found = set[Node]()
    for node in reversed(graph.nodes):
        is_map = node in found and node not in stored and (node.op.kind is Kind.MAP or node.op is RESHAPE)
        if is_map or row_length(node) is not None:
            extent = node.numel if is_map else node.inputs[0].numel
            found.update(operand for operand in data_inputs(node) if operand.numel == extent)
    return found


class GpuPreferences(Preferences):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stitchable = gpu, set[Node]()

    def roots(self, graph: Graph) -> set[Node]:
        preferred = {node for node in graph.nodes if _narrows_early(node, self._gpu)}
        self._stitchable = _stitchable(graph, preferred)
        return choose_roots(graph, preferred, cheaper_to_clone(graph, preferred))

    def shares_reads(self, cluster: Cluster, candidate: Candidate) -> bool:
        """A recomputed activation then costs only its store."""
        is_recomputed = any(node.op is RECOMPUTE for node in candidate.tree)
        is_aligned = not any(node.op in (TRANSPOSE, REMAP, GATHER, PLACE, CONCAT) for node in candidate.tree)
        return (is_recomputed and is_aligned) or super().shares_reads(cluster, candidate)

    def admits(self, cluster: Cluster, candidate: Candidate) -> bool:
        if candidate.root.op is COPY and all(read.op in (LOAD, PARAMETER) for read in candidate.reads):
            return False  # A weight is rearranged just before each use, or it would be in memory twice.
        sums_rows = cluster.stitched or row_length(candidate.root) is not None
        if sums_rows and (cluster.block is not None or candidate.root.op is BLOCK_REDUCE):
            return cluster.width is not None and fits_in_registers(cluster.width, beside_column_sums=True)
        if not cluster.contraction:
            return True
        if candidate.root.op is BLOCK_REDUCE and candidate.root.attrs["block"] != ALL_ROWS:
            return False
        if not _narrows_early(candidate.root, self._gpu) and self._stitchable.intersection(
            candidate.reads, cluster.held
        ):
            return False
        # A tile of a product leaves few registers, and few blocks to hide the wait for memory.
        members = *cluster.candidates[1:], candidate
        streams = {read for member in members for read in member.reads if read.numel == cluster.extent}
        updates = candidate.root.op is ASSIGN or any(stream.op is LOAD for stream in streams)
        is_light = len(streams - cluster.held.keys()) <= _MOST_EPILOGUE_STREAMS and cluster.size <= _LARGEST_EPILOGUE
        return is_light and (
            not updates or hint_of(cluster.extent) >= _UPDATED_FOR_EACH_MULTIPROCESSOR * self._gpu.multiprocessors
        )


@dataclass(frozen=True)
class GpuCuts(Cuts):
    gpu: Gpu

    def splits_rows(self, rows: int, length: int) -> bool:
        return length > 16384 and rows < self.gpu.multiprocessors // 2

    def turns_rows(self, rows: int, length: int) -> bool:
        return False  # A tile holds several rows.

    def rows_side_by_side(self, rows: int, columns: int) -> int:
        return 1

    def scatters_in_order(self, width: int) -> bool:
        return False

    def column_block(self, rows: int, columns: int, node: Node) -> int | None:
        is_atomic = node.attrs["combiner"] == "add" and node.dtype.is_float and not self.gpu.deterministic
        if is_atomic:
            return ALL_ROWS if rows > 16 else None
        return rows_per_block(rows, columns, self.gpu) if rows > 1024 else None

    def depth_parts(self, batch: int, rows: int, columns: int, depth: int) -> list[int]:
        blocks = batch * -(-rows // 64) * -(-columns // 64)
        most = min(self.gpu.multiprocessors * 3 // 2 // max(blocks, 1), depth // 256)
        return list(range(most, 1, -1)) if min(rows, columns) > THIN else []  # A sum has its own ways to split.
