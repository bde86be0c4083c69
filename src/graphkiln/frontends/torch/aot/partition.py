"""Splits AOTAutograd's joint graph into forward and backward by a minimum cut, and picks the saved tensors' layouts."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from graphkiln.compat import aot_autograd
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.lowerings import is_view

aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def partition(
    joint: fx.GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    targets = set()
    for node in joint.graph.nodes:
        targets.add(node.target)
        if _draws(node):
            node.meta.pop("recompute", None)  # Saving a draw is how a checkpoint gets the same numbers.
    merged = aot_autograd.without_common_subexpressions(joint.graph)
    if _count_separate(merged) == _count_separate(joint.graph):
        joint.graph = merged
    forward, backward = aot_autograd.min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    if aten.convolution.default in targets and not any("as_strided" in str(target) for target in targets):
        _save_channels_last(forward, backward, num_fwd_outputs)
    return forward, backward


def _storage_owner(node: Any) -> Hashable:
    """The examples' own storages do not show what was merged."""
    while True:
        is_part = node.target is operator.getitem
        maker = node.args[0] if is_part else node
        if not is_view(maker.target):
            return maker, node.args[1] if is_part else 0
        node = maker.args[0]


def _draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _count_separate(graph: fx.Graph) -> tuple[int, int]:
    """The results' storages and the random draws, which must not be merged even where their ops are equal."""
    return len(set(map(_storage_owner, graph.output_node().all_input_nodes))), sum(map(_draws, graph.nodes))


def _in_format(graph: fx.Graph, node: fx.Node, memory_format: torch.memory_format) -> fx.Node:
    with graph.inserting_before(graph.output_node()):
        return graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})


def _save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    """Saved activations are private, so they keep the layout that convolutions work in."""
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    outputs: list[Any] = list(forward.graph.output_node().args[0])  # type: ignore[arg-type]
    for position, node in enumerate(outputs[first_saved:], first_saved):
        example = example_of(node)
        if node.op != "placeholder" and node.name in readers and getattr(example, "ndim", 0) in _CHANNELS_LAST:
            memory_format = _CHANNELS_LAST[example.ndim]
            outputs[position] = _in_format(forward.graph, node, memory_format)
            readers[node.name].meta["val"] = torch.empty_like(example, memory_format=memory_format)
    forward.graph.output_node().args = (tuple(outputs),)
    for node in backward.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    gradients: list[Any] = list(backward.graph.output_node().args[0])  # type: ignore[arg-type]
    for position, node in enumerate(gradients):
        if node and example_of(node).ndim in _CHANNELS_LAST and example_of(node).is_contiguous():
            gradients[position] = _in_format(backward.graph, node, torch.contiguous_format)
    backward.graph.output_node().args = (tuple(gradients),)
    forward.recompile()
    backward.recompile()
