"""A model for inference, from any frontend: a graph with its weights, inputs and outputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphkiln.frontends.errors import ModelError
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.symbolic import Size, hint_of

_ONNX_NAMES = {DType.F32: "float", DType.F64: "double"}


class Port(NamedTuple):
    """An input or output as its model declares it. A size is a number, a name, or None if it has neither."""

    name: str
    dtype: DType
    shape: list[int | str | None] | None  # None if not even the rank is declared

    @property
    def type(self) -> str:
        """As ONNX Runtime writes it."""
        return f"tensor({_ONNX_NAMES.get(self.dtype, self.dtype.value)})"

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.dtype.value}[{', '.join(sizes)}]"


class OptionalPort(Port):
    """An input that a call may leave out."""

    @property
    def type(self) -> str:
        return f"optional({super().type})"


class Interface(NamedTuple):
    """A model's declared inputs, outputs and metadata."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: dict[str, str]


class Condition(NamedTuple):
    """A guard on symbolic sizes: the graph is valid only where `slack` is not negative."""

    slack: Size
    reason: str


class Premise(NamedTuple):
    """A guard on an input of one integer or bool: the graph is valid only if it lies in a range, or outside it."""

    position: int
    low: int
    high: int
    is_inside: bool

    def holds(self, value: int) -> bool:
        return (self.low <= value <= self.high) == self.is_inside


@dataclass(frozen=True, eq=False)
class Model:
    """The graph's parameters are the inputs, then a random seed if it draws numbers, then the weights."""

    graph: Graph
    interface: Interface
    weights: tuple[Array, ...]
    conditions: tuple[Condition, ...]
    pinned: Mapping[int, Array] = field(default_factory=dict)  # inputs whose values are built in, by position
    host: HostHandler | None = None
    # Makes the graphs for sizes at which this one does not hold. They are seldom needed, so they are made on demand.
    fallbacks: Callable[[], Iterable["Model"]] = tuple
    precision: str | None = None  # that its weights have been narrowed to
    premises: tuple[Premise, ...] = ()
    is_seeded: bool = False  # Each session draws the same sequence of random numbers.
    # The first values of its state. That is its last inputs, and its last outputs are their values for the next call.
    states: tuple[Array, ...] = ()
    optional: tuple[Port, ...] = ()  # inputs that a call may leave out, which the interface does not list
    variants: Callable[[], Iterable["Model"]] = tuple  # Each takes some of those after the other inputs.

    def taking(self, names: Collection[str]) -> "Model":
        wanted = {*names, *(port.name for port in self.interface.inputs)}
        for variant in self.variants():
            if {port.name for port in variant.interface.inputs} == wanted:
                return variant
        raise ModelError(f"The file has no graph that takes the inputs {sorted(names)}.")

    def refusal(self, arrays: Sequence[Array]) -> str | None:
        """Why the values of these inputs do not suit the graph, if they do not."""
        changed = [position for position, value in self.pinned.items() if value.tobytes() != arrays[position].tobytes()]
        changed += [premise.position for premise in self.premises if not premise.holds(arrays[premise.position].item())]
        return (
            f"Input {self.interface.inputs[changed[0]].name!r} has another value than was compiled for."
            if changed
            else None
        )

    @property
    def deciding_inputs(self) -> set[int]:
        """The positions of the inputs whose values the graph depends on."""
        return {*self.pinned, *(premise.position for premise in self.premises)}

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.graph.parameters[: len(self.interface.inputs)]

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs that a caller gets."""
        return self.graph.outputs[: len(self.graph.outputs) - len(self.states)]

    @property
    def weight_nodes(self) -> tuple[Node, ...]:
        return self.graph.parameters[len(self.graph.parameters) - len(self.weights) :]

    @property
    def takes_seed(self) -> bool:
        return len(self.inputs) + len(self.weights) < len(self.graph.parameters)


def blank_state(node: Node) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), node.dtype.numpy), [hint_of(size) for size in node.shape])


def is_blank(state: Array) -> bool:
    return not any(state.strides) and not any(state.flat[:1].tobytes())


def typical_size(axis: int) -> int:
    """The hint for a free size of which no example is known. The first axis is usually a batch."""
    return 128 if axis else 4
