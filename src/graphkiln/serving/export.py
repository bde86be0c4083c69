"""`graphkiln.export`: turns a PyTorch module into a session."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from graphkiln.frontends.model import Model
from graphkiln.frontends.torch.export import exported_model
from graphkiln.runtime.files import spilled
from graphkiln.serving.precision import at_precision, require_known
from graphkiln.serving.session import Session


def export(
    model: Callable[..., Any], example_inputs: Any, dynamic_shapes: Any = None, *, precision: str | None = None
) -> Session:
    """Compiles a model for inference, on a snapshot of its weights. Once saved, the session needs no PyTorch.

    Args:
        model: A module, usually in `eval` mode, or a function.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. Each tensor among them becomes
            an input of the session, and anything else is fixed.
        dynamic_shapes: The sizes that may differ between calls, as for `torch.export.export`.
        precision: "bfloat16", "int8" or "int4", as for `Session`.
    """
    require_known(precision)
    exported = exported_model(model, example_inputs, dynamic_shapes)
    return Session.of(at_precision(_on_disk(exported) if precision else exported, precision))


def _on_disk(model: Model) -> Model:
    """Wide weights are kept only for `check`, so the system may drop them from memory."""
    models = [model, *model.fallbacks()]
    weights = {id(weight): weight for graph in models for weight in graph.weights}
    moved = dict(zip(weights, spilled(list(weights.values())), strict=True))
    usual, *others = (
        replace(x, weights=tuple(moved[id(weight)] for weight in x.weights), fallbacks=tuple) for x in models
    )
    return replace(usual, fallbacks=functools.partial(tuple, others))
