"""PyTorch's dispatcher: its modes and keys, and fake tensors, which have metadata and no data."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from graphkiln.compat.probes import probe, require

with probe():
    from torch.utils._python_dispatch import TorchDispatchMode

    class BareDispatchMode(TorchDispatchMode):
        """For use where Dynamo is off already. It saves the wrapper that turns Dynamo off at every op."""

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False


with probe():
    from torch.utils._python_dispatch import _disable_current_modes as modes_disabled
with probe():
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
with probe():
    from torch.overrides import _get_current_function_mode_stack as function_modes
with probe():
    from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
with probe():
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
with probe():
    dispatch_keys_preserved = torch._C._PreserveDispatchKeyGuard
with probe():
    autocast_disabled = torch._C._DisableAutocast
with probe():
    functions_disabled = torch._C.DisableTorchFunction


def wrap_fake_dispatch(mode: Any, replacement: Callable[..., Any]) -> None:
    """From now on, this fake mode runs each op as `replacement(stock, op, types, args, kwargs)`."""
    vars(mode)["dispatch"] = functools.partial(replacement, require(mode, "dispatch"))
