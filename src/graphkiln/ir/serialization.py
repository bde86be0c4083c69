"""Serialises graphs, and the values in their attributes, to JSON and back."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import OPS, Graph, Node, located
from graphkiln.ir.ops.sources import Blob
from graphkiln.ir.symbolic import Atom, Binary, Expr, Size, Symbol
from graphkiln.ir.types import TOKEN, Ref, Tensor, Token


def to_json(value: Any, sources: bool = True) -> str:
    """Encodes a graph, or nested tuples and dicts of graphs, sizes, types and plain values. Lists become tuples."""
    encoder = _Encoder(sources)
    root = encoder.value(value)
    lists = {"sizes": encoder.sizes, "sources": list(encoder.sources), "graphs": encoder.graphs}
    return json.dumps({**lists, "root": root}, separators=(",", ":"))


def from_json(text: str, hints: Mapping[str, int] | None = None) -> Any:
    """`hints` replaces the typical values of symbols."""
    document = json.loads(text)
    decoder = _Decoder(hints or {}, document["sources"])
    for terms in document["sizes"]:
        decoder.add_size(terms)
    for graph in document["graphs"]:
        decoder.add_graph(graph)
    return decoder.value(document["root"])


class _Encoder:
    """Graphs, sources and symbolic sizes are listed once each, inner ones first, and referred to by number."""

    def __init__(self, sources: bool) -> None:
        self.sizes: list[Any] = []
        self.graphs: list[Any] = []
        self.sources: dict[str | None, int] = {None: 0}
        self._numbers: dict[Expr | Graph, int] = {}
        self._keeps_sources = sources

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, int | str):
            return value
        match value:
            case tuple() | list():
                return [element if type(element) is int else self.value(element) for element in value]
            case float():
                return {"float": repr(value)}
            case DType():
                return {"dtype": value.value}
            case Tensor():
                return {"tensor": [value.dtype.value, *self.value(value.shape)]}
            case Ref():
                return {"ref": self.value(value.tensor)}
            case Token():
                return {"token": None}
            case Blob():
                return {"blob": base64.b64encode(value.data).decode()}
            case dict():
                return {"dict": {name: self.value(entry) for name, entry in value.items()}}
            case Expr():
                if value not in self._numbers:
                    self.sizes.append([[factor, *map(self._atom, atoms)] for atoms, factor in value.terms])
                    self._numbers[value] = len(self.sizes) - 1
                return {"size": self._numbers[value]}
            case Graph():
                if value not in self._numbers:
                    self.graphs.append(self._graph(value))
                    self._numbers[value] = len(self.graphs) - 1
                return {"graph": self._numbers[value]}
        raise TypeError(f"{value!r} has no JSON form")

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return {"symbol": [atom.name, atom.low, self.value(atom.limit), atom.hint]}
        return {atom.function: self.value((atom.left, atom.right))}

    def _graph(self, graph: Graph) -> Any:
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        nodes = [
            [
                node.op.name,
                [numbers[operand] for operand in node.inputs],
                {name: self.value(attribute) for name, attribute in node.attrs.items()},
                self.sources.setdefault(node.source, len(self.sources)) if self._keeps_sources else 0,
            ]
            for node in graph.nodes
        ]
        ends = {name: [numbers[node] for node in getattr(graph, name)] for name in _ENDS}
        return {"nodes": nodes, **ends}


_ENDS = ("parameters", "outputs", "effects")


class _Decoder:
    """Rebuilds what `_Encoder` wrote."""

    def __init__(self, hints: Mapping[str, int], sources: list[str | None]) -> None:
        self._hints, self._sources = hints, sources
        self._sizes: list[Size] = []
        self._graphs: list[Graph] = []

    def add_size(self, terms: Any) -> None:
        """It was written in its normal form."""
        self._sizes.append(Expr(tuple((tuple(map(self._atom, atoms)), factor) for factor, *atoms in terms)))

    def _atom(self, atom: Any) -> Atom:
        ((tag, content),) = atom.items()
        if tag != "symbol":
            return Binary(tag, *self.value(content))
        name, low, limit, hint = self.value(content)
        return Symbol(name, low, limit, self._hints.get(name, hint))

    def add_graph(self, graph: Any) -> None:
        nodes: list[Node] = []
        for op, inputs, attrs, source in graph["nodes"]:
            with located(self._sources[source]):
                decoded = {name: self.value(attribute) for name, attribute in attrs.items()}
                nodes.append(OPS[op](*(nodes[number] for number in inputs), **decoded))
        self._graphs.append(Graph(*([nodes[number] for number in graph[name]] for name in _ENDS)))

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple([element if type(element) is int else self.value(element) for element in value])
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        match tag:
            case "float":
                return float(content)
            case "dtype":
                return DType(content)
            case "tensor":
                return Tensor(DType(content[0]), self.value(content[1:]))
            case "ref":
                return Ref(self.value(content))
            case "token":
                return TOKEN
            case "blob":
                return Blob(base64.b64decode(content))
            case "dict":
                return {name: self.value(entry) for name, entry in content.items()}
            case "size":
                return self._sizes[content]
            case "graph":
                return self._graphs[content]
        raise ValueError(f"{tag!r} names no kind of value")
