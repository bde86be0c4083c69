"""Finds the loss in what a loss function returns, and detaches the result."""

from collections.abc import Mapping
from typing import Any

import torch

from graphkiln.compat.pytrees import tree_is_leaf, tree_leaves, tree_map_only


def loss_of(result: Any) -> torch.Tensor:
    """The result itself, its `loss` field or its first item."""
    loss = result
    if isinstance(result, Mapping):
        loss = result["loss"] if "loss" in result else next(iter(result.values()), None)
    elif not isinstance(result, torch.Tensor) and hasattr(result, "loss"):
        loss = result.loss
    elif isinstance(result, (tuple, list)) and len(result) > 0:
        loss = result[0]
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            f"the loss is of type {type(loss).__name__}: loss_fn must return a tensor, "
            "or a tuple, dict or model output whose first item or `loss` field is one"
        )
    if loss.numel() != 1:
        raise RuntimeError(
            f"the loss must have one element, but its shape is {list(loss.shape)}: "
            "reduce it, or give the model its labels"
        )
    if not loss.requires_grad:
        raise RuntimeError(
            "the loss does not require grad: it is detached, every parameter is frozen, or grad mode is off"
        )
    return loss


def detached(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result.detach() if result.requires_grad else result
    if tree_is_leaf(result):
        for name, value in getattr(result, "__dict__", {}).items():  # A dataclass, say.
            if isinstance(value, torch.Tensor):
                vars(result)[name] = detached(value)
        return result
    if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in tree_leaves(result)):
        return tree_map_only(torch.Tensor, detached, result)
    return result
