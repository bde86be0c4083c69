"""Private facts about tensors and their storages. Each name is a native function, so steady calls may use it."""

from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat.probes import getter, probe, require

with probe():
    # The number of writes in place, which views share. Inference tensors have none.
    version_of: Callable[[torch.Tensor], int] = getter(torch.Tensor, "_version")
with probe():
    increment_versions = torch._C._increment_version
with probe():
    # Both identify a storage, whatever address its data has now. The first takes a tensor and the second a storage.
    storage_address: Callable[[torch.Tensor], int] = require(torch._C, "_storage_address")
with probe():
    storage_id: Callable[[Any], int] = getter(torch.UntypedStorage, "_cdata")
with probe():
    is_zero_tensor = torch.Tensor._is_zerotensor
with probe():
    is_view = torch.Tensor._is_view
with probe():
    sparse_indices = torch.Tensor._indices
with probe():
    foreach_copy = torch._foreach_copy_
with probe():
    from torch._prims_common import suggest_memory_format
with probe():
    from torch._prims_common import is_non_overlapping_and_dense_or_false
