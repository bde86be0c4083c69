"""Checkpointed regions that mean more than a call: eager runs them a second time, and so repeats their writes."""

import inspect
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from graphkiln.frontends.torch.fx_graphs import all_nodes, body_of, example_of, examples_of, op_name
from graphkiln.frontends.torch.refusals import written_tensors

# Their kernels update statistics without saying so. Each has its flag for doing that.
_NORMS: dict[Any, str] = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}


def is_checkpoint(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and "checkpoint" in node.target.name()


def _updates_statistics(node: fx.Node) -> bool:
    if (flag := _NORMS.get(node.target)) and callable(node.target):
        given = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        given.apply_defaults()
        return given.arguments["running_mean"] is not None and bool(given.arguments[flag])
    name = op_name(node)
    return "fused_moving_avg" in name or (name.endswith(("batch_norm", "instance_norm")) and True in node.args)


def _writes_outside(body: fx.GraphModule) -> bool:
    outside = [x for x in examples_of(body) if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    storages = {x.untyped_storage() for x in outside}
    calls = [node for node in all_nodes(body) if node.op.startswith("call")]
    written = {tensor.untyped_storage() for node in calls for tensor in written_tensors(node)}
    return not storages.isdisjoint(written) or any(map(_updates_statistics, calls))


def _is_recomputed(node: fx.Node) -> bool:
    return any(getattr(result, "requires_grad", False) for result in example_of(node) or ())


def unfaithful_checkpoints(module: fx.GraphModule) -> dict[fx.Node, str]:
    regions = {node: body_of(node.all_input_nodes[0]) for node in filter(is_checkpoint, all_nodes(module))}
    return {
        node: "a checkpointed region writes to a tensor, and its recomputation must do so again"
        for node, body in regions.items()
        if body and _is_recomputed(node) and _writes_outside(body)
    }
