"""PyTorch's operators: their classes, schemas, kernels and decompositions, and the higher-order ones."""

import torch

from graphkiln.compat.probes import getter, probe

with probe():
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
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
    from torch._higher_order_ops.cond import cond_op
with probe():
    from torch._higher_order_ops.effects import with_effects
with probe():
    from torch._higher_order_ops.map import map_impl
with probe():
    from torch._higher_order_ops.scan import scan_op
with probe():
    from torch._higher_order_ops.while_loop import while_loop_op, while_loop_stack_output_op

# Run-time assertions, which also tell PyTorch's symbolic shapes what it may assume.
with probe():
    check = torch._check
with probe():
    check_index = torch._check_index
