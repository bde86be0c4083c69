"""The GPU's cost model: what fuses into a contraction, where reductions split, and what a library does better."""

from dataclasses import dataclass

from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule, main_node
from graphkiln.backends.gpu.codegen.memory_bound import fits_in_registers
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.passes.cloning import cheaper_to_clone
from graphkiln.backends.gpu.schedules import epilogue_bytes, epilogue_cost, rows_per_block, tile_count
from graphkiln.fusion.candidates import Candidate
from graphkiln.fusion.clusters import Cluster, Preferences
from graphkiln.fusion.roots import choose_roots
from graphkiln.ir import DType, Graph, Kind, Node, Tensor
from graphkiln.ir.ops.effects import ASSIGN, LOAD
from graphkiln.ir.ops.maps import ADD, CAST, COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE, CONTRACT, roles_of, row_length
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.ops.target_ops import flops_of, narrowest_type
from graphkiln.ir.ops.views import CONCAT, GATHER, PLACE, REMAP, RESHAPE, TRANSPOSE, without_reshapes
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.lifetimes import data_inputs
from graphkiln.passes.reductions import THIN, Cuts, is_thin

_LARGEST_EPILOGUE = 96  # nodes
_MOST_EPILOGUE_STREAMS = 4
_UPDATED_FOR_EACH_MULTIPROCESSOR = 2 * 128 * 128  # With two tiles, one's update overlaps the other's product.
# An H100's rates. Only their ratios matter here, and those are similar on other cards.
LAUNCH_SECONDS, BYTES_PER_SECOND, _INSTRUCTIONS_PER_SECOND = 2e-6, 2.7e12, 2.5e13
_LIBRARY_FLOPS, GENERATED_FLOPS = 6.8e14, 5.8e14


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


def _multiply_adds(contraction: Node) -> int:
    roles = roles_of(contraction)
    return hint_of(contraction.numel * roles.extent(roles.summed))


def suits_library(contraction: Node) -> bool:
    """A smaller product gains more from overlapping its neighbours, which only generated kernels do."""
    is_large = _multiply_adds(contraction) >= (1 << 29 if narrowest_type(contraction.inputs).is_half else 1 << 26)
    return is_large and not is_thin(roles_of(contraction))


def needs_library(contraction: Node, gpu: Gpu) -> bool:
    """Whatever its epilogue. A generated product sums in float32, and splits a long sum only through memory."""
    if contraction.dtype is DType.F64:
        return not is_thin(roles_of(contraction))
    is_long = _multiply_adds(contraction) >= (1 << 31 if narrowest_type(contraction.inputs).is_half else 1 << 28)
    return is_long and suits_library(contraction) and hint_of(contraction.numel) < 64 * 128 * gpu.multiprocessors


def prefers_library_attention(query: Node, key: Node, dtype: DType, gpu: Gpu) -> bool:
    """cuDNN's Hopper kernels pay for copying their results once heads are wide and sequences long.

    It plans each shape anew, and sums its gradients atomically.
    """
    is_long = all(isinstance(size, int) for size in query.shape) and hint_of(query.shape[2]) >= 2048
    suits_card = gpu.capability in (90, 100) and not gpu.deterministic
    return suits_card and dtype.is_half and is_long and query.shape[2:] == key.shape[2:] and query.shape[3] == 128


def kernel_seconds(body: Graph) -> float:
    """A rough time at typical sizes."""
    nbytes = sum(hint_of(x.type.nbytes) for x in (*body.parameters, *body.outputs) if isinstance(x.type, Tensor))
    main = main_node(body)
    flops = 0 if not main else 2 * _multiply_adds(main) if main.op is CONTRACT else hint_of(flops_of(main))
    return LAUNCH_SECONDS + max(nbytes / BYTES_PER_SECOND, flops / GENERATED_FLOPS)


def epilogue_seconds(product: Product) -> float:
    """As a kernel of its own, after a library's product, which can add a bias."""
    nbytes, cost, count = epilogue_bytes(product), epilogue_cost(product), hint_of(product.node.numel)
    if len(product.body.outputs) == 1 and nbytes == product.dtype.itemsize and cost <= 2:
        return 0
    moved = (nbytes + product.dtype.itemsize * (len(product.body.outputs) == 1)) / BYTES_PER_SECOND
    return LAUNCH_SECONDS + count * max(moved, cost / _INSTRUCTIONS_PER_SECOND)


def prefers_library(product: Product, schedule: Schedule, gpu: Gpu) -> bool:
    """Whether a library's product and a separate epilogue beat one generated kernel."""
    flops = 2 * _multiply_adds(product.node)
    if not product.dtype.is_half:
        return flops >= 1 << 29
    tiles = tile_count(product, schedule)
    idle = -(-tiles // gpu.multiprocessors) * gpu.multiprocessors / max(tiles, 1)
    generated = flops / GENERATED_FLOPS * idle + 0.4 * epilogue_seconds(product)
    return flops >= 1 << 32 and flops / _LIBRARY_FLOPS + epilogue_seconds(product) < generated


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
