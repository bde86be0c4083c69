"""PyTorch's operators: their classes, schemas, kernels and decompositions, and the higher-order ones."""

from typing import Any

import torch

from graphkiln.compat.probes import TORCH_VERSION, getter, probe

with probe():
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
with probe():
    from torch._C import _dispatch_get_all_op_names
    from torch._ops import _OpNamespace as OpNamespace

    def op_names_in(namespace: Any) -> set[str]:
        """Those that are registered. The namespace's own attributes are only those that have been looked up."""
        prefix = f"{namespace.name}::"
        return {op[len(prefix) :].partition(".")[0] for op in _dispatch_get_all_op_names() if op.startswith(prefix)}


with probe():
    schema_of = getter(torch.ops.aten.add.Tensor, "_schema")
with probe():
    overload_name = getter(torch.ops.aten.add.Tensor, "_overloadname")
with probe():
    from torch._C import _dispatch_has_kernel as has_kernel
    from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel_for_key
with probe():
    from torch.library import _impls as python_registrations
with probe():
    from torch._decomp import decomposition_table
with probe():
    from torch._decomp.decompositions import upsample_compute_output_size

with probe():
    from torch._higher_order_ops.associative_scan import associative_scan
    from torch._higher_order_ops.scan import scan

with probe():
    target_name = torch.fx.Node._pretty_print_target
functional_collectives = torch.ops._c10d_functional  # Some builds of PyTorch leave it empty.


def _higher_order(name: str) -> Any:
    """An op that PyTorch lacks is in no graph, so it gets a key that matches nothing. Unknown ones run eagerly."""
    return getattr(torch.ops.higher_order, name, object())


cond_op, scan_op, map_impl = map(_higher_order, ("cond", "scan", "map_impl"))
while_loop_op, while_loop_stack_output_op = map(_higher_order, ("while_loop", "while_loop_stack_output"))
function_apply = _higher_order("autograd_function_apply")
with_effects, print_op = map(_higher_order, ("with_effects", "print"))

# How the kernels differ between releases.
GROUP_NORM_REFUSES_GAPS = TORCH_VERSION < "2.14"
CLAMP_IGNORES_WIDE_BOUNDS = TORCH_VERSION >= "2.15"

# Run-time assertions, which also tell PyTorch's symbolic shapes what it may assume.
with probe():
    from torch import _check as check
with probe():
    from torch import _check_index as check_index
