"""The private parts of `torch.distributed` that collectives need."""

import torch
import torch.distributed as dist

from graphkiln.compat.probes import probe, require

with probe():
    resolve = require(dist.distributed_c10d, "_resolve_process_group")
with probe():
    device_type_for_objects = dist.distributed_c10d._get_object_coll_device
with probe():
    all_gather_into = require(dist.ProcessGroup, "_allgather_base")


def timeout_seconds(group: dist.ProcessGroup, device: torch.device) -> float:
    return float(require(group, "_get_backend")(device).options._timeout.total_seconds())
