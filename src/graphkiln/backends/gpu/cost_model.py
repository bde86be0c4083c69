"""The GPU's cost model: what fuses into a contraction, where reductions split, and what a library does better."""

from dataclasses import dataclass

from graphkiln.backends.gpu.codegen.memory_bound import fits_in_registers, rows_per_block
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.passes.cloning import cheaper_to_clone
from graphkiln.fusion.candidates import Candidate
from graphkiln.fusion.clusters import Cluster, Preferences
from graphkiln.fusion.roots import choose_roots
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.effects import ASSIGN, LOAD
from graphkiln.ir.ops.maps import ADD, CAST, COPY
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE, CONTRACT, roles_of, row_length
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.reductions import THIN, Cuts, is_thin

_LARGEST_EPILOGUE = 64  # nodes
_MOST_EPILOGUE_STREAMS = 4


def _narrows_early(node: Node) -> bool:
    """A product is stored as narrow as it ends up, and float64 arithmetic on scalars is not left to every thread."""
    if node.op is not CAST or node.dtype.itemsize >= node.inputs[0].dtype.itemsize:
        return False
    source = without_reshapes(node.inputs[0])
    terms = source.inputs if source.op is ADD else [source]
    is_scalar = not node.rank and source.dtype is DType.F64 and source.op is not PARAMETER
    return is_scalar or any(without_reshapes(term).op is CONTRACT for term in terms)


class GpuPreferences(Preferences):
    def roots(self, graph: Graph) -> set[Node]:
        preferred = set(filter(_narrows_early, graph.nodes))
        return choose_roots(graph, preferred, cheaper_to_clone(graph, preferred))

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
        # A tile of a product leaves few registers, and few blocks to hide the wait for memory.
        members = *cluster.candidates[1:], candidate
        streams = {read for member in members for read in member.reads if read.numel == cluster.extent}
        updates = candidate.root.op is ASSIGN or any(stream.op is LOAD for stream in streams)
        is_light = len(streams - cluster.held.keys()) <= _MOST_EPILOGUE_STREAMS and cluster.size <= _LARGEST_EPILOGUE
        return is_light and not updates


def prefers_library(contraction: Node, dtype: DType, gpu: Gpu) -> bool:
    roles = roles_of(contraction)
    rows, columns, depth = (hint_of(roles.extent(letters)) for letters in roles[1:4])
    if dtype is DType.F64:  # A generated product sums in float32.
        return not is_thin(roles)
    return min(rows, columns, depth) > THIN and rows * columns * depth >= (1 << 31 if dtype.is_half else 1 << 28)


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
