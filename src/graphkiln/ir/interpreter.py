"""Runs a graph with NumPy. This is the IR's meaning, and what every pass and target is tested against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.ir.attributes import map_sizes
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops.effects import ASSIGN, CHECK, CHECK_ERRORS, HOST, LOAD
from graphkiln.ir.ops.regions import COMPOSITE, bound_symbols
from graphkiln.ir.symbolic import Expr, Size, evaluate, substitute
from graphkiln.ir.types import Tensor

Array = np.ndarray[Any, Any]
# Runs a host op: (call, operands, sizes, results to fill).
HostHandler = Callable[[str, Sequence[Array], Sequence[int], Sequence[Array]], None]


def interpret(
    graph: Graph,
    arguments: Sequence[Any],
    sizes: Mapping[str, int] | None = None,
    host: HostHandler | None = None,
) -> list[Any]:
    """An array given for a ref is changed in place. `sizes` holds the symbols' values by name."""
    if len(arguments) != len(graph.parameters):
        raise TypeError(f"the graph takes {len(graph.parameters)} inputs, not {len(arguments)}")
    values = dict(zip(graph.parameters, arguments, strict=True))
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                values[node] = run_node(node, [values[each] for each in node.inputs], sizes or {}, host)
    return [values[node] for node in graph.outputs]


def run_node(node: Node, inputs: list[Any], sizes: Mapping[str, int], host: HostHandler | None = None) -> Any:
    def resolve(size: Expr) -> Size:
        return substitute(size, {each: sizes[each.name] for each in size.symbols if each.name in sizes})

    if body := node.attrs.get("body"):
        inner = {each.name: evaluate(size, sizes) for each, size in bound_symbols(node.attrs.get("sizes", ())).items()}
        return tuple(interpret(body, inputs if node.op is COMPOSITE else inputs[1:], {**sizes, **inner}, host))
    attrs = {name: map_sizes(value, resolve) for name, value in node.attrs.items()}
    if node.op.reference:
        result = node.op.reference(*inputs, **attrs)
        return np.asarray(result) if isinstance(node.type, Tensor) else result
    if node.op is LOAD:
        return inputs[0].copy()
    if node.op is ASSIGN:
        inputs[0][...] = inputs[1]
    elif node.op is CHECK and not inputs[0].all():
        raise CHECK_ERRORS[attrs["error"]](attrs["message"])
    elif node.op is HOST:
        assert host, "the graph has host ops, but no handler was given"
        results = [np.empty(each.shape, each.dtype.numpy) for each in attrs["results"]]
        host(attrs["call"], [each.copy() for each in inputs[1:]], attrs["sizes"], results)
        return (None, *results)
    return None
