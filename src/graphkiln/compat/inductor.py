"""The one op of Inductor's that Dynamo puts in the graphs of any backend."""

from contextlib import suppress

FUSED_MULTIPLY_ADD = ""  # An op that is not defined is in no graph, and needs no lowering.
with suppress(ImportError):
    import torch._inductor.inductor_prims

    FUSED_MULTIPLY_ADD = "prims.fma" if hasattr(torch.ops.prims, "fma") else ""
