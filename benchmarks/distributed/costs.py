"""The cost model of docs/benchmarks/distributed.md, for a step whose optimizer is not sharded."""

from typing import NamedTuple

import torch

from benchmarks.workloads import Workload
from graphkiln.training.distributed.whole_graph import SMALLEST_SPARSE_BYTES


class Link(NamedTuple):
    latency: float  # seconds for one message
    bandwidth: float  # bytes a second that one rank sends
    memory_bandwidth: float


class Table(NamedTuple):
    rows: int
    row_bytes: int
    lookups: int  # by one rank in one step


class Model(NamedTuple):
    other_bytes: int
    tables: list[Table]

    @staticmethod
    def of(workload: Workload) -> "Model":
        tables = []

        def note(module: torch.nn.Embedding, inputs: tuple[torch.Tensor], _: object) -> None:
            if module.weight.nbytes >= SMALLEST_SPARSE_BYTES:
                tables.append(Table(len(module.weight), module.weight[0].nbytes, inputs[0].numel()))

        for module in workload.model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.register_forward_hook(note)
        with torch.no_grad():
            workload.model(*workload.inputs)
        total = sum(parameter.nbytes for parameter in workload.model.parameters())
        return Model(total - sum(table.rows * table.row_bytes for table in tables), tables)


def added_seconds(model: Model, link: Link, ranks: int, collectives: int) -> tuple[float, float]:
    """What a step spends on storing gradients and reading them back, and on exchanging them."""
    sparse = [table for table in model.tables if ranks * table.lookups <= table.rows]
    dense = model.other_bytes + sum(table.rows * table.row_bytes for table in model.tables if table not in sparse)
    rows = sum(table.lookups * (table.row_bytes + 8) for table in sparse)
    sent = 2 * (ranks - 1) / ranks * dense + (ranks - 1) * rows
    messages = (2 * ranks - 1) * collectives + 2
    return 2 * (dense + ranks * rows) / link.memory_bandwidth, messages * link.latency + sent / link.bandwidth
