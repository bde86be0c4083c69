"""Cuts the ops that build sparse gradients off the end of a backward graph, so that the rest can be compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graphkiln.frontends.torch.aten.fx_graphs import example_of


def _is_sparse(node: fx.Node) -> bool:
    return getattr(example_of(node), "layout", torch.strided) is not torch.strided


def split_sparse_end(module: fx.GraphModule) -> tuple[fx.GraphModule, Callable[[Sequence[Any]], Any] | None]:
    """The dense part, and a function that makes the graph's results from that part's, unless it is all dense."""
    late: dict[fx.Node, None] = {}
    for node in module.graph.nodes:
        if node.op == "output" or _is_sparse(node) or any(operand in late for operand in node.all_input_nodes):
            late[node] = None
    if len(late) == 1 or any(node.op != "output" and node.op != "call_function" for node in late):
        return module, None
    handed = list(dict.fromkeys(operand for node in late for operand in node.all_input_nodes if operand not in late))
    dense, end = fx.Graph(), fx.Graph()
    early_copies: dict[fx.Node, fx.Node] = {}
    late_copies = {node: end.placeholder(node.name) for node in handed}
    for node in module.graph.nodes:
        graph, copies = (end, late_copies) if node in late else (dense, early_copies)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    dense.output([early_copies[node] for node in handed])
    finish = fx.GraphModule(module, end)
    return fx.GraphModule(module, dense), lambda values: finish(*values)
