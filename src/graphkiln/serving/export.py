"""`graphkiln.export`: turns a PyTorch module into a session."""

from collections.abc import Callable
from typing import Any

from graphkiln.frontends.torch.export import exported_model
from graphkiln.serving.precision import at_precision, require_known
from graphkiln.serving.session import Session
from graphkiln.serving.sources import on_disk


def export(
    model: Callable[..., Any], example_inputs: Any, dynamic_shapes: Any = None, *, precision: str | None = None
) -> Session:
    """Compiles a model for inference, on a snapshot of its weights. Once saved, the session needs no PyTorch.

    Buffers that the model changes become the session's state. See `Session.new_state`.

    Args:
        model: A module, usually in `eval` mode, or a function.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Each tensor among them becomes
            an input of the session, and anything else is fixed.
        dynamic_shapes: The sizes that may differ between calls, as for `torch.export.export`.
        precision: "bfloat16", "int8" or "int4", as for `Session`.
    """
    require_known(precision)
    return Session.of(at_precision(on_disk(exported_model(model, example_inputs, dynamic_shapes)), precision))
