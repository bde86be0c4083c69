"""Removes the author's directory paths from a model that is about to be saved or pickled."""

import dataclasses
import functools
from typing import Any

from graphkiln.frontends.model import Condition, Interface, Model
from graphkiln.ir import Graph, Node
from graphkiln.ir.locations import portable, without_folders
from graphkiln.ir.ops.effects import CHECK


def portable_interface(interface: Interface) -> Interface:
    return interface._replace(metadata={key: without_folders(text) for key, text in interface.metadata.items()})


def portable_model(model: Model) -> Model:
    portable_source = functools.cache(portable)

    @functools.cache  # A region that several nodes share stays shared.
    def portable_graph(graph: Graph) -> Graph:
        copies: dict[Node, Node] = {}
        for node in graph.nodes:
            attrs = {name: portable_attribute(value) for name, value in node.attrs.items()}
            if node.op is CHECK:
                attrs["message"] = without_folders(attrs["message"])
            inputs = tuple(copies[operand] for operand in node.inputs)
            copies[node] = Node(node.op, inputs, attrs, node.type, node.source and portable_source(node.source))
        return Graph(*([copies[node] for node in ends] for ends in (graph.parameters, graph.outputs, graph.effects)))

    def portable_attribute(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(portable_attribute, value))
        return portable_graph(value) if isinstance(value, Graph) else value

    return dataclasses.replace(
        model,
        graph=portable_graph(model.graph),
        interface=portable_interface(model.interface),
        conditions=tuple(Condition(slack, without_folders(reason)) for slack, reason in model.conditions),
        fallbacks=lambda: map(portable_model, model.fallbacks()),
        variants=lambda: map(portable_model, model.variants()),
    )
