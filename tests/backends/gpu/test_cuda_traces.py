"""Some ops give other results for CUDA tensors. Stand-ins for those can be traced with no GPU."""

import torch
from torch._subclasses import FakeTensorMode

from graphkiln.frontends.torch.lowerings import LOWERINGS
from graphkiln.frontends.torch.lowerings.registry import Context
from graphkiln.ir import DType, Tensor, ops


def test_log_sigmoid_keeps_an_empty_buffer():
    op, context = torch.ops.aten.log_sigmoid_forward.default, Context()
    with FakeTensorMode():
        shapes = [tuple(each.shape) for each in op(torch.empty(5, device="cuda"))]
    context.begin([Tensor(DType.F32, shape) for shape in shapes])
    results = LOWERINGS[op](context, ops.parameter("x", Tensor(DType.F32, (5,))))
    assert [each.shape for each in results] == shapes == [(5,), (0,)]
