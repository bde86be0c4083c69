"""Refuses to build a graph of a compiled backward pass.

AOTAutograd's own refusal waits in a node that `torch.autograd.grad` may skip, and a term of the gradient is then lost.
"""

import sys
from types import FrameType

import torch

_FRAMES_SEARCHED = 12


class SecondDerivative(RuntimeError):
    pass


def refuse_create_graph() -> None:
    """Call it from a backward function."""
    frame: FrameType | None = sys._getframe(1)
    creates_graph = torch.is_grad_enabled()
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        creates_graph |= frame.f_code.co_name == "_double_backward"  # It switches grad mode off again.
        frame = frame.f_back
    if creates_graph:
        raise SecondDerivative(
            "create_graph=True cannot pass through torch.compile, which has no second derivatives. "
            "Give the uncompiled model to graphkiln.train_step, which compiles them."
        )
