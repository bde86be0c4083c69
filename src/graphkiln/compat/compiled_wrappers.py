"""Looks inside the wrappers that `torch.compile` puts around modules and functions."""

from typing import Any

import torch

from graphkiln.compat.probes import probe, require

with probe():
    require(torch.compiler.disable(torch.nn.Identity()), "_orig_mod")

    def unwrapped_name(name: str) -> str:
        """The name of a wrapper's parameter or buffer in the module that it wraps."""
        return name.removeprefix("_orig_mod.")


with probe():
    require(torch.compiler.disable(lambda: None), "_torchdynamo_orig_callable")

    def wrapped_function(wrapper: Any) -> Any:
        """None if it wraps no function."""
        return getattr(wrapper, "_torchdynamo_orig_callable", None)
