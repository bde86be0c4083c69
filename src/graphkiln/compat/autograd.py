"""The private state of PyTorch's autograd engine, of forward-mode differentiation and of `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from graphkiln.compat.probes import probe, require

with probe():
    # Pass False. It gives None where no `saved_tensors_hooks` block is open.
    saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
with probe():
    enable_saved_tensors_hooks = torch._C._autograd._saved_tensors_hooks_enable
with probe():
    are_transforms_active = torch._C._are_functorch_transforms_active
with probe():
    exit_dual_level = torch._C._exit_dual_level
with probe():
    next_sequence_number = torch._C._autograd._get_sequence_nr
with probe():
    _current_node = torch._C._current_autograd_node

    def running_sequence_number() -> int | None:
        """The sequence number of the node whose backward function is running, if one is."""
        return None if (node := _current_node()) is None else int(require(node, "_sequence_nr")())


def is_forward_mode_active() -> bool:
    return bool(require(forward_ad, "_current_level") >= 0)


def transform_exit(name: str) -> Callable[[], Any]:
    """The function that leaves a `torch.func` transform, given the name of the one that enters it."""
    leave: Callable[[], Any] = require(require(torch._C, "_functorch"), name.replace("increment", "decrement"))
    return leave
