"""Refuses to build a graph of a compiled backward pass.

AOTAutograd's own refusal waits in a node that `torch.autograd.grad` may skip, and a term of the gradient is then lost.
"""

import sys
from types import FrameType

import torch

from graphkiln.compat import aot_autograd
from graphkiln.frontends.torch.aten.fallbacks import SecondDerivative

_FRAMES_SEARCHED = 12


def refuse_create_graph() -> None:
    """Call it from a backward function."""
    frame: FrameType | None = sys._getframe(1)
    creates_graph, double_backward = torch.is_grad_enabled(), aot_autograd.DOUBLE_BACKWARD_NAME
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        creates_graph |= frame.f_code.co_name == double_backward
        frame = frame.f_back
    if creates_graph:
        raise SecondDerivative(
            "create_graph=True cannot pass through torch.compile, which has no second derivatives. "
            "Give the uncompiled model to graphkiln.train_step, which compiles them."
        )
