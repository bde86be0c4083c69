"""An ONNX model as plain data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphkiln.frontends.model import Interface, Port
from graphkiln.ir.interpreter import Array

FunctionName = tuple[str, str, str]  # domain, name and overload


class Reference(NamedTuple):
    """An attribute that takes its value from the call of the enclosing function."""

    name: str


class Operation(NamedTuple):
    """An ONNX node. An optional input or output that is left out has an empty name."""

    domain: str
    kind: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def function_name(self) -> FunctionName:
        return self.domain, self.kind, self.overload

    def __str__(self) -> str:
        return f"{self.kind} {self.name or next(iter(self.outputs), '')!r:.80}"


class Block(NamedTuple):
    """A graph or a function's body."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    initializers: dict[str, Array]


class LocalFunction(NamedTuple):
    """An ONNX function: a model-local one, or the body that defines a standard op."""

    body: Block
    defaults: dict[str, Any]
    opsets: dict[str, int]


class Source(NamedTuple):
    """A whole model, before any op is lowered."""

    main: Block
    interface: Interface
    opsets: dict[str, int]
    functions: dict[FunctionName, LocalFunction]
    optional: tuple[
        Port, ...
    ] = ()  # inputs that a call may leave out: optionals, and initializers that it may override
    about: Mapping[str, Any] = {}  # the producer's name and the like
