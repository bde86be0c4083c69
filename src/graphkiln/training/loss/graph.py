"""One graph that Dynamo captured, traced together with its backward pass."""

import copy
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from graphkiln.compat.dispatch import autocast_disabled
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, example_of
from graphkiln.frontends.torch.aten.naming import input_names, source_of
from graphkiln.frontends.torch.capture.checkpoints import repeat_writes
from graphkiln.frontends.torch.capture.prepare import prepare
from graphkiln.frontends.torch.tracing.executable import picker
from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.trace import Unsupported, cached_import, examples_of, import_function, run_graph
from graphkiln.frontends.torch.tracing.trace_cache import Symbols, graph_key, symbols_of
from graphkiln.ir.locations import captured, line_of


def mark_loss(loss: torch.Tensor) -> None:
    """Names the loss in Dynamo's graph, whose outputs are not in the user's order."""


torch.compiler.allow_in_graph(mark_loss)


class Backward(NamedTuple):
    """A trace whose results are the graph's outputs, then gradients."""

    imported: Imported
    name: Hashable  # equal for equal traces
    output_count: int
    gradients: dict[int, int]  # from the position of each input that gets a gradient, to its result's


def _is_new_leaf(node: fx.Node) -> bool:
    example = example_of(node)
    return node.op != "placeholder" and getattr(example, "requires_grad", False) and example.is_leaf


class NotTraced(Exception):
    """A graph that was loaded has no trace for this call in the cache, and only Dynamo's own graph can be traced."""


class Outline(NamedTuple):
    """What is needed of a graph to find its traces in the cache."""

    key: str | None
    names: list[str]
    output_count: int
    differentiated: list[int]
    lines: list[str]
    recompiles: list[Fallback]  # why Dynamo captured it, if it is not the first
    symbols: Symbols | None = None  # known from the first call on


class LossGraph:
    """The graph of a loss function, and its joint forward and backward traces for the inputs seen so far."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self._output_count = outline, outline.output_count
        self._backwards: list[Backward] = []
        self._untrained: tuple[int, ...] = ()
        self.refusal: str | None = None
        self.recompiles = list(outline.recompiles)  # that have not been reported
        self.trained_inputs = picker([])  # Those that get a gradient, known after the first trace.
        for line in outline.lines:
            captured(line)

    def giving_gradients(self, positions: tuple[int, ...]) -> "LossGraph":
        """A copy in which the gradients of these inputs are further outputs, and update nothing."""
        variant = copy.copy(self)
        variant._untrained, variant._backwards = positions, []
        variant._output_count += len(positions)
        return variant

    def backward_for(self, inputs: Sequence[Any], divisor: int) -> Backward:
        """Traces the gradients of the loss over `divisor`, unless an earlier trace holds for these inputs."""
        if self.refusal:
            raise Unsupported(self.refusal)
        for known in self._backwards:
            if known.imported.signature.sizes_for(inputs) is not None:
                return known
        try:
            self._backwards.append(self._backward(inputs, divisor))
        except Unsupported as error:
            self.refusal = str(error)
            raise
        self.trained_inputs = picker(sorted({i for backward in self._backwards for i in backward.gradients}))
        return self._backwards[-1]

    def symbols(self, inputs: Sequence[Any]) -> Symbols:
        return self.outline.symbols or {}

    def _backward(self, inputs: Sequence[Any], divisor: int) -> Backward:
        positions = [position for position in self.outline.differentiated if position not in self._untrained]
        # The optimizer's state has fixed sizes, so whatever may be a parameter needs them too.
        symbols = {slot: symbol for slot, symbol in self.symbols(inputs).items() if slot.position not in positions}
        key = self.outline.key and repr((self.outline.key, divisor, self._untrained))
        trace = functools.partial(self._trace, inputs, positions, divisor)
        imported = cached_import(key, self.outline.names, inputs, symbols, trace)
        numbered = enumerate(positions, self._output_count)
        gradients = {position: number for number, position in numbered if imported.results[number].value is not None}
        # With a key, equal traces come from the cache as one object.
        return Backward(imported, imported.graph if key else imported.to_json(), self._output_count, gradients)

    def _trace(self, inputs: Sequence[Any], positions: list[int], divisor: int) -> Imported:
        raise NotTraced


class CapturedGraph(LossGraph):
    """One that Dynamo has made in this process."""

    def __init__(self, module: fx.GraphModule, recompiles: list[Fallback]) -> None:
        (marker,) = module.graph.find_nodes(op="call_function", target=mark_loss)
        output = module.graph.output_node()
        outputs: Any = output.args[0]
        output.args = ((*outputs, *marker.args),)
        module.graph.erase_node(marker)
        repeat_writes(module)
        self._module, self._examples = prepare(module, marks_checkpoints=True), examples_of(module)
        differentiated = [i for i, example in enumerate(self._examples) if getattr(example, "requires_grad", False)]
        lines = sorted(set(filter(None, (line_of(source_of(node)) for node in all_nodes(self._module)))))
        key, names = graph_key(self._module, "train_step"), input_names(self._module)
        super().__init__(Outline(key, names, len(outputs), differentiated, lines, recompiles))
        if any(map(_is_new_leaf, outputs)):
            self.refusal = "the loss function keeps or returns a tensor that it has told to require a gradient"

    def symbols(self, inputs: Sequence[Any]) -> Symbols:
        return symbols_of(inputs, self._examples)

    def _trace(self, inputs: Sequence[Any], positions: list[int], divisor: int) -> Imported:
        def with_gradients(*values: Any) -> list[Any]:
            *outputs, loss = run_graph(self._module, *values)
            loss = loss / divisor if divisor > 1 else loss
            wanted = [values[i] for i in (*self._untrained, *positions)]
            with autocast_disabled():  # The caller's covers the forward pass alone.
                return [*outputs, *torch.autograd.grad(loss, wanted, allow_unused=True)]

        examples = list(self._examples)
        for position in positions:
            examples[position] = inputs[position]
        return import_function(with_gradients, inputs, examples, self.outline.names)
