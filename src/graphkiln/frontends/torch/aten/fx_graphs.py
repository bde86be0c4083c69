"""Queries on the FX graphs that Dynamo and AOTAutograd make."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx


def example_of(node: fx.Node) -> Any:
    """The fake value that Dynamo or AOTAutograd gave a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def examples_of(module: fx.GraphModule) -> list[Any]:
    return [example_of(node) for node in module.graph.find_nodes(op="placeholder")]


def all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of nested graphs."""
    return (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)


def op_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def body_of(node: fx.Node) -> fx.GraphModule | None:
    """The branch or loop body that a node names."""
    found = operator.attrgetter(str(node.target))(node.graph.owning_module) if node.op == "get_attr" else None
    return found if isinstance(found, fx.GraphModule) else None
