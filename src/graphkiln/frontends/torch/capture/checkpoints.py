"""Activation checkpointing of regions with side effects. Eager recomputes a region, and so repeats its writes."""

import functools
import inspect
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from graphkiln.compat.dispatch import TorchDispatchMode
from graphkiln.compat.operators import HigherOrderOperator
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, body_of, example_of, examples_of, op_name
from graphkiln.frontends.torch.aten.fx_interpreter import run_graph
from graphkiln.frontends.torch.tracing.eager_checks import written_tensors

_WRITES = "a checkpointed region writes to a tensor, and its recomputation must do so again"
# Their kernels update statistics without saying so. Each has its flag for doing that.
_NORMS: dict[Any, str] = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}


def _is_checkpoint(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and "checkpoint" in node.target.name()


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
    return any(getattr(result, "requires_grad", False) for result in tree_leaves(example_of(node)))


def has_recomputation(module: fx.GraphModule) -> bool:
    return any(map(_is_recomputed, filter(_is_checkpoint, all_nodes(module))))


def _is_reentrant(node: fx.Node) -> bool:
    return node.kwargs.get("use_reentrant") is not False


def _drops_gradients(node: fx.Node) -> bool:
    """Dynamo adds a region's weights to its arguments. Eager goes by the others, and gives no gradient without one."""
    operands = (example_of(operand) for operand in node.all_input_nodes[1:])
    trained = (x for x in operands if getattr(x, "requires_grad", False))
    return _is_reentrant(node) and all(isinstance(x, torch.nn.Parameter) for x in trained)


def _repeats_writes(node: fx.Node) -> bool:
    body = body_of(node.all_input_nodes[0]) if _is_checkpoint(node) else None
    return body is not None and _is_recomputed(node) and _writes_outside(body)


def unfaithful_checkpoints(module: fx.GraphModule, is_whole_step: bool) -> dict[fx.Node, str]:
    """A whole step repeats the writes itself, through `recomputed`, unless the region lies inside another."""
    reasons = {}
    for node in filter(_is_checkpoint, all_nodes(module)):
        if _is_recomputed(node) and _drops_gradients(node):
            reasons[node] = "a reentrant checkpoint gives no gradients, since none of its arguments takes one"
        elif not (is_whole_step and node.graph is module.graph) and _repeats_writes(node):
            reasons[node] = _WRITES
    return reasons


class _NoRandomNumbers(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"{_WRITES}, with the same random numbers")
        return op(*args, **(kwargs or {}))


def recomputed(body: fx.GraphModule, stops_early: bool, *inputs: Any) -> Any:
    """Under a trace of the backward pass, PyTorch's own checkpoint runs the region again just as far as in eager."""
    with set_checkpoint_early_stop(stops_early), _NoRandomNumbers():  # type: ignore[no-untyped-call]
        # As arguments, the tensors that it writes would fail autograd's check for changes.
        return checkpoint(functools.partial(run_graph, body, *inputs), use_reentrant=False, preserve_rng_state=False)


def repeat_writes(module: fx.GraphModule) -> None:
    """For a graph that is traced together with its backward pass."""
    for node in filter(_repeats_writes, module.graph.nodes):
        stops_early = not _is_reentrant(node) and node.kwargs.get("early_stop", True)
        node.target, node.args, node.kwargs = recomputed, (node.args[0], stops_early, *node.args[1:]), {}
