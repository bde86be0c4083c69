"""Keeps eager's strides for the graph outputs that in-place ops have written to."""

from collections import Counter

import torch
from torch import fx

from graphkiln.compat import tensors
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.tracing.eager_strides import axis_order


def keep_output_strides(module: fx.GraphModule) -> None:
    """AOTAutograd replaces an in-place op by one with a contiguous result, so such an output is copied back."""
    graph, output = module.graph, module.graph.output_node()
    ends = {node: example_of(node) for node in (*graph.find_nodes(op="placeholder"), *output.all_input_nodes)}
    strided = {node: x for node, x in ends.items() if isinstance(x, torch.Tensor) and x.layout is torch.strided}
    owners = Counter(id(x.untyped_storage()) for x in strided.values())
    for node, x in strided.items():
        is_own = node.op != "placeholder" and owners[id(x.untyped_storage())] == 1 and not tensors.is_view(x)
        if is_own and not x.is_inference() and tensors.version_of(x) and axis_order(x) != list(range(x.ndim)):
            with graph.inserting_before(output):
                place = graph.call_method("size", (node,)), axis_order(x)
                empty = graph.call_function(torch.empty_permuted, place, {"dtype": x.dtype, "device": x.device})
                copy = graph.call_method("copy_", (empty, node))
            output.replace_input_with(node, copy)
            module.recompile()
