"""The patches under which Dynamo captures a loss function as one graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.compat import dynamo
from graphkiln.compat.symbolic_shapes import arithmetic_remembered
from graphkiln.frontends.torch.aten.recurrent_ops import lengths_kept_symbolic
from graphkiln.frontends.torch.capture import raising_branches, sequential_scan


@contextmanager
def whole_step_patches() -> Iterator[None]:
    with (
        lengths_kept_symbolic(),
        arithmetic_remembered(),
        dynamo.patch_instruction_step(raising_branches.step),
        dynamo.patch_inlining(sequential_scan.inline_call),
    ):
        yield
