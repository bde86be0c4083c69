"""Rewrites Dynamo's graph before autograd: inlines checkpoints, and puts in graphkiln's custom ops."""

import copy
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy

from graphkiln.compat.dispatch import FakeTensor
from graphkiln.compat.operators import HigherOrderOperator
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.torch.aten import custom_ops, recurrent_ops
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.aten.layouts import is_addressable
from graphkiln.frontends.torch.aten.naming import name_nodes
from graphkiln.frontends.torch.lowerings.registry import FIRST_GRAPH_STREAM
from graphkiln.frontends.torch.tracing import corrections
from graphkiln.frontends.torch.tracing.fake_inputs import example_size
from graphkiln.frontends.torch.tracing.single_ops import run_alone

# Higher-order ops that mean no more than a call of their first argument.
_PLAIN_CALLS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
# A prepared graph may run eagerly, and its random bits must then match the compiled graph's.
custom_ops.register_kernels(lambda op, *args: run_alone(op, args, {}))


def prepare(module: fx.GraphModule, marks_checkpoints: bool = False) -> fx.GraphModule:
    """A copy in which checkpointed regions are inlined, and dropout and attention are graphkiln's ops.

    It takes and gives the same values, and still runs eagerly. `module` only gains names for its nodes.
    A checkpoint's nodes are tagged for AOTAutograd's partitioner; `marks_checkpoints` also marks its edges for ours.
    """
    name_nodes(module)
    graph = fx.Graph()
    graph.output(_copy_inlined(module, graph, {}, marks_checkpoints))
    for node, original in zip(graph.find_nodes(op="output"), module.graph.find_nodes(op="output"), strict=True):
        node.meta = copy.copy(original.meta)
    corrections.correct(graph)
    rewriter = _Rewriter(graph)
    for node in list(graph.nodes):
        if node.op == "call_function":
            rewriter.rewrite(node)
    prepared = fx.GraphModule(module, graph)
    prepared.meta.update(module.meta)
    return prepared


def _copy_inlined(
    module: fx.GraphModule, graph: fx.Graph, values: dict[fx.Node, Any], marks: bool, prefix: str = ""
) -> Any:
    """Copies nodes into `graph`, and returns the outputs. `values` holds the placeholders of a nested graph."""
    for node in module.graph.nodes:
        if node.op == "output":
            return fx.node.map_arg(node.args[0], values.__getitem__)
        if node in values or _is_inlined_body(node):
            continue
        if _is_plain_call(node):
            name = node.args[0].target
            body: Any = module.get_submodule(name)
            arguments = fx.node.map_arg(node.args[1:], values.__getitem__)
            inner = dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True))
            earlier = len(graph.nodes)
            values[node] = _copy_inlined(body, graph, inner, marks, f"{prefix}{name}.")
            if "checkpoint" in node.target.name():
                _tag_checkpoint(graph, earlier, (arguments, values[node]) if marks else ())
        elif node.target is operator.getitem and isinstance(values.get(node.args[0]), tuple | list):
            values[node] = values[node.args[0]][node.args[1]]
        else:
            values[node] = graph.node_copy(node, values.__getitem__)
            if node.op in ("get_attr", "call_module"):
                values[node].target = prefix + node.target


def _tag_checkpoint(graph: fx.Graph, first: int, edges: Sequence[Any]) -> None:
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - first):
        node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": first}
    for is_output, nodes in enumerate(edges):
        for node in tree_leaves(nodes):
            if _plain_example(node) is not None:
                graph.call_function(custom_ops.MARK_CHECKPOINT, (node, bool(is_output)))


def _is_plain_call(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in _PLAIN_CALLS


def _is_inlined_body(node: fx.Node) -> bool:
    return bool(node.users) and all(_is_plain_call(user) and user.args[0] is node for user in node.users)


def _plain_example(value: Any) -> torch.Tensor | None:
    example = example_of(value) if isinstance(value, fx.Node) else None
    is_plain = type(example) is FakeTensor and is_addressable(example)
    return example if is_plain else None


class _Rewriter:
    """Replaces dropout, attention and recurrent layers by graphkiln's custom ops."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._seed: fx.Node | None = None
        self._streams: Iterator[int] = itertools.count(FIRST_GRAPH_STREAM)
        # Code that picks an attention kernel, as second derivatives need, gets the one that it picked.
        self._may_replace_attention = torch.backends.cuda.flash_sdp_enabled() and not any(
            "sdp" in getattr(node.target, "__name__", "") for node in graph.nodes
        )

    def rewrite(self, node: fx.Node) -> None:
        if node.target in recurrent_ops.KINDS and _plain_example(node.args[0]) is not None:
            if isinstance(node.args[3], bool) and not node.kwargs:  # A packed sequence has other arguments.
                node.args, node.target = (recurrent_ops.KINDS[node.target], *node.args), recurrent_ops.run_network
            return
        if node.target in (functional.dropout, torch.dropout):
            replace: Any = self._dropout
        elif node.target is functional.scaled_dot_product_attention and self._may_replace_attention:
            replace = self._attention
        else:
            return
        self._node, example = node, _plain_example(node)
        if example is not None and example.is_floating_point():
            with self._graph.inserting_before(node):
                replacement = replace(example, *node.args, **node.kwargs)
            if replacement:
                node.replace_all_uses_with(replacement)
                self._graph.erase_node(node)

    def _call(self, target: Any, *args: Any) -> fx.Node:
        node = self._graph.call_function(target, args)
        node.meta = {name: value for name, value in self._node.meta.items() if name != "example_value"}
        return node

    def _result(self, target: Any, *args: Any) -> fx.Node:
        node = self._call(target, *args)
        node.meta = copy.copy(self._node.meta)
        return node

    def _draw(self) -> tuple[fx.Node, int]:
        self._seed = self._seed or self._call(custom_ops.SEED)
        return self._seed, next(self._streams)

    def _dropout(
        self, _: Any, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True
    ) -> fx.Node | None:
        if training is False or train is False or p == 0:
            same: fx.Node = input  # Eager gives the tensor itself, and PyTorch's tracing a copy.
            return same
        if training is not True or train is not True or inplace or not (isinstance(p, float) and 0 < p < 1):
            return None
        return self._result(custom_ops.DROPOUT, input, p, *self._draw())

    def _attention(
        self,
        example: torch.Tensor,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: Any = 0.0,
        is_causal: Any = False,
        scale: Any = None,
        enable_gqa: Any = False,
    ) -> fx.Node | None:
        tensors = [operand for operand in (query, key, value, attn_mask) if operand is not None]
        examples: list[Any] = [_plain_example(operand) for operand in tensors]
        if (
            any(isinstance(option, fx.Node) for option in (dropout_p, is_causal, scale, enable_gqa))
            or any(fake is None for fake in examples)
            or not 0 <= dropout_p < 1
            or not _is_standard_attention(*examples[:3])
            or (attn_mask is not None and (is_causal or examples[3].requires_grad))
        ):
            return None
        # Under autocast, the stock op converts its floating-point operands to the result's dtype.
        is_converted = any(fake.dtype != example.dtype for fake in examples[:3])
        autocast = is_converted or torch.is_autocast_enabled(example.device.type)
        converted = [
            self._call(torch.ops.aten.to.dtype, node, example.dtype)
            if fake.dtype not in (example.dtype, torch.bool) and (node is not attn_mask or autocast)
            else node
            for node, fake in zip(tensors, examples, strict=True)
        ]
        seed, stream = self._draw() if dropout_p else (None, 0)
        strides = [example_size(stride, 0) for stride in example.stride()]
        order = sorted(range(4), key=lambda axis: -strides[axis])
        options = scale and float(scale), bool(is_causal), float(dropout_p), stream, order
        results = self._call(custom_ops.ATTENTION, *(*converted, None)[:4], seed, *options)
        return self._result(operator.getitem, results, 0)


def _is_standard_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether the operands have four axes, and none is empty or broadcast along the batch."""
    q, k, v = ([example_size(size, 0) for size in fake.shape] for fake in (query, key, value))
    return (
        len(q) == len(k) == len(v) == 4 and 0 not in q + k + v and q[0] == k[0] and k[:3] == v[:3] and q[1] % k[1] == 0
    )
