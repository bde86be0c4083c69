"""One graph that Dynamo captured, traced together with its backward pass."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from graphkiln.compat.dispatch import autocast_disabled
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.aten.naming import input_names
from graphkiln.frontends.torch.capture.checkpoints import repeat_writes
from graphkiln.frontends.torch.capture.prepare import prepare
from graphkiln.frontends.torch.tracing.executable import picker
from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.trace import Unsupported, examples_of, graph_key, run_graph, trace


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


class LossGraph:
    """The FX graph of a loss function, and its joint forward and backward traces for the inputs seen so far."""

    def __init__(self, module: fx.GraphModule) -> None:
        (marker,) = module.graph.find_nodes(op="call_function", target=mark_loss)
        output = module.graph.output_node()
        outputs: Any = output.args[0]
        output.args = ((*outputs, *marker.args),)
        module.graph.erase_node(marker)
        repeat_writes(module)
        self._module, self._examples = prepare(module, marks_checkpoints=True), examples_of(module)
        self._output_count = len(outputs)
        self._backwards: list[Backward] = []
        self.differentiated = [
            i for i, example in enumerate(self._examples) if getattr(example, "requires_grad", False)
        ]
        self._untrained: tuple[int, ...] = ()
        self.refusal: str | None = None
        if any(map(_is_new_leaf, outputs)):
            self.refusal = "the loss function keeps or returns a tensor that it has told to require a gradient"
        self.recompiles: list[Fallback] = []  # why Dynamo captured it, if it is not the first
        self.trained_inputs = picker([])  # Those that get a gradient, known after the first trace.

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
            self._backwards.append(self._trace(inputs, divisor))
        except Unsupported as error:
            self.refusal = str(error)
            raise
        self.trained_inputs = picker(sorted({i for backward in self._backwards for i in backward.gradients}))
        return self._backwards[-1]

    def _trace(self, inputs: Sequence[Any], divisor: int) -> Backward:
        positions = [position for position in self.differentiated if position not in self._untrained]

        def with_gradients(*values: Any) -> list[Any]:
            *outputs, loss = run_graph(self._module, *values)
            loss = loss / divisor if divisor > 1 else loss
            wanted = [values[i] for i in (*self._untrained, *positions)]
            with autocast_disabled():  # The caller's covers the forward pass alone.
                return [*outputs, *torch.autograd.grad(loss, wanted, allow_unused=True)]

        # The optimizer's state has fixed sizes, so whatever may be a parameter needs them too.
        examples = list(self._examples)
        for position in positions:
            examples[position] = inputs[position]
        key = graph_key(self._module, "train_step", divisor, self._untrained)
        traced = trace(with_gradients, inputs, examples, key=key, names=input_names(self._module))
        numbered = enumerate(positions, self._output_count)
        gradients = {position: number for number, position in numbered if traced.results[number] is not None}
        # With a key, equal traces come from the cache as one object.
        name = traced.imported.graph if key else traced.to_json()
        return Backward(traced.imported, name, self._output_count, gradients)
