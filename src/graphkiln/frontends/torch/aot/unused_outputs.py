"""Backward passes that reach only some of a graph's results.

AOTAutograd gives the others a gradient of zeros. Parameters that only they depend on would get zeros in place of None,
or NaN where a zero meets an infinity. Here those gradients stay absent, and the backward graph is pruned to suit.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx

from graphkiln.compat import symbolic_shapes
from graphkiln.compat.dynamo import compile_lock
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, body_of, example_of, op_name

aten = torch.ops.aten
Backward = Callable[[list[Any]], Any]


def _tied(*gradients: Any) -> list[Any]:
    """The same values, each of which now depends on all."""
    tensors = [value for value in gradients if isinstance(value, torch.Tensor) and value.is_floating_point()]
    zero = functools.reduce(operator.add, (tensor.reshape(-1)[:0].sum() for tensor in tensors))
    return [value + zero.to(value.dtype) if any(value is x for x in tensors) else value for value in gradients]


def tie_custom_gradients(module: fx.GraphModule) -> None:
    """A custom backward runs whole if any of its results has a gradient, so no part of it may be pruned alone."""
    for node in all_nodes(module):
        if op_name(node) == "autograd_function_apply":
            forward, backward = cast(Any, map(body_of, node.all_input_nodes[:2]))
            graph, count = backward.graph, len(tree_leaves(forward.graph.output_node().args[0][0]))
            inputs = graph.find_nodes(op="placeholder")
            if count < 2:
                continue
            with graph.inserting_before(inputs[-1].next):
                tied = graph.call_function(_tied)
                for number, gradient in enumerate(inputs[:count]):
                    gradient.replace_all_uses_with(graph.call_function(operator.getitem, (tied, number)))
            tied.args = tuple(inputs[:count])
            backward.recompile()


def pruned_on_demand(backward: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Backward]) -> Backward:
    """Compiles a form of the graph for each set of absent gradients that a call brings."""
    nodes = backward.graph.find_nodes(op="placeholder")
    tangents = [position for position, node in enumerate(nodes) if str(node.target).startswith("tangents_")]
    result_count, whole = len(backward.graph.output_node().args[0]), compile_graph(backward)  # type: ignore[arg-type]

    @functools.cache
    def pruned(absent: tuple[int, ...]) -> Backward:
        with compile_lock:
            return compile_graph(_pruned(backward, {nodes[i] for i in tangents}, {nodes[i] for i in absent}))

    def run(inputs: list[Any]) -> Any:
        for position in tangents:
            if inputs[position] is None:
                break
        else:
            return whole(inputs)
        absent = tuple(position for position in tangents if inputs[position] is None)
        if len(absent) == len(tangents):
            return [None] * result_count
        return pruned(absent)([value for position, value in enumerate(inputs) if position not in absent])

    return run


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return str((a.dtype, a.shape, a.stride())) == str((b.dtype, b.shape, b.stride()))


class _Pruner:
    """Builds a pruned backward graph. As in autograd, an op that gets some gradients gets zeros for the rest."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        self._symbols: dict[Any, fx.Proxy] = {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)

    def copy(self, node: fx.Node) -> None:
        self.copies[node] = self.graph.node_copy(node, self._operand)
        if node.op == "placeholder" and isinstance(size := example_of(node), torch.SymInt):
            self._symbols[size.node.expr] = fx.Proxy(self.copies[node], self._tracer)

    def size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        return symbolic_shapes.interpret(size.node.expr, self._symbols).node

    def _operand(self, node: fx.Node) -> Any:
        if node in self.copies:
            return self.copies[node]
        like = example_of(node)
        layout = [list(map(self.size, sizes)) for sizes in (like.shape, like.stride())]
        empty = self.graph.call_function(
            aten.empty_strided.default, (*layout,), {"dtype": like.dtype, "device": like.device}
        )
        return self.graph.call_function(aten.zeros_like.default, (empty,))


def _pruned(backward: fx.GraphModule, gradients: set[fx.Node], missing: set[fx.Node]) -> fx.GraphModule:
    """The sets start with all the incoming gradients, and with those that the new graph does not take."""
    pruner = _Pruner()
    copies = pruner.copies
    for node in backward.graph.nodes:
        incoming = [operand for operand in node.all_input_nodes if operand in gradients]
        present = [operand for operand in incoming if operand not in missing]
        is_size = isinstance(example_of(node), torch.SymInt)
        if incoming and not is_size:
            gradients.add(node)
        if node.op == "output":
            pruner.graph.output(fx.node.map_arg(node.args[0], copies.get))
        elif incoming and not present and is_size:
            copies[node] = pruner.size(example_of(node))
        elif node in missing or (incoming and not present):
            missing.add(node)
        elif (
            node.target is aten.add.Tensor
            and len(present) < len(incoming)
            and not node.kwargs
            and _is_alike(example_of(node), example_of(present[0]))
        ):
            copies[node] = copies[present[0]]
        else:
            pruner.copy(node)
    pruner.graph.eliminate_dead_code()
    return fx.GraphModule(backward, pruner.graph)
