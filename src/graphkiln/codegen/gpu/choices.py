"""The GPU's cost model: what fuses into a contraction, where reductions split, and what a library does better."""

from dataclasses import dataclass

from graphkiln.codegen.gpu.device import Gpu
from graphkiln.codegen.gpu.streaming import rows_per_block
from graphkiln.fusion.clusters import Cluster
from graphkiln.fusion.units import Unit
from graphkiln.ir import DType, Node
from graphkiln.ir.ops.effects import ASSIGN
from graphkiln.ir.ops.reductions import ALL_ROWS, BLOCK_REDUCE, roles_of
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.symbolic import hint_of
from graphkiln.passes.reductions import Cuts

_LARGEST_EPILOGUE = 64  # nodes
_MOST_EPILOGUE_STREAMS = 4


def admits(cluster: Cluster, unit: Unit) -> bool:
    if not cluster.contraction:
        return True
    if unit.root.op is BLOCK_REDUCE:
        return bool(unit.root.attrs["block"] == ALL_ROWS)
    # A tile of a product leaves few registers, and few blocks to hide the wait for memory.
    streams = {x for each in (*cluster.units[1:], unit) for x in each.reads if x.numel == cluster.extent}
    is_light = len(streams - cluster.held.keys()) <= _MOST_EPILOGUE_STREAMS
    return unit.root.op is not ASSIGN and is_light and not _feeds_only_state(unit) and cluster.size <= _LARGEST_EPILOGUE


def _feeds_only_state(unit: Unit) -> bool:
    """Whether it is part of an optimizer's update, which reads the hyperparameters."""
    return any(x.op is PARAMETER and x.dtype is DType.F64 and not x.rank for x in unit.reads)


def prefers_library(contraction: Node, dtype: DType, gpu: Gpu) -> bool:
    roles = roles_of(contraction)
    rows, columns, depth = (hint_of(roles.extent(each)) for each in roles[1:4])
    if min(rows, columns, depth) <= 2:
        return False
    return dtype is DType.F64 or ((dtype.is_half or gpu.allows_tf32) and rows * columns * depth >= 1 << 31)


@dataclass(frozen=True)
class GpuCuts(Cuts):
    gpu: Gpu

    def splits_rows(self, rows: int, length: int) -> bool:
        return length > 16384 and rows < self.gpu.multiprocessors // 2

    def column_block(self, rows: int, columns: int, node: Node) -> int | None:
        is_atomic = node.attrs["combiner"] == "add" and node.dtype.is_float and not self.gpu.deterministic
        if is_atomic:
            return ALL_ROWS if rows > 16 else None
        return rows_per_block(rows, columns, self.gpu) if rows > 1024 else None

    def depth_parts(self, batch: int, rows: int, columns: int, depth: int) -> list[int]:
        blocks = batch * -(-rows // 64) * -(-columns // 64)
        most = min(self.gpu.multiprocessors * 3 // 2 // max(blocks, 1), depth // 256)
        return list(range(most, 1, -1))
