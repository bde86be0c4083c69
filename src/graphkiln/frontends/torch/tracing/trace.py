"""Imports a PyTorch function as IR, lets the caller extend the graph, and compiles it.

traced = trace(lambda *fakes: run_graph(module, *fakes), inputs, examples_of(module), writes=[0])
rate = ops.parameter("rate", Tensor(DType.F32, ()))
traced.assign(0, traced.value(0) - rate * traced.results[1])
executable = traced.finish(returned=[0], extra_parameters=[rate])
(loss,) = executable(inputs, [rate_tensor.data_ptr()])
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from graphkiln.compat.autograd import are_transforms_active
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.dynamo import compile_lock
from graphkiln.compiler.progress import showing
from graphkiln.frontends.torch.aten.fallbacks import Unsupported, as_unsupported
from graphkiln.frontends.torch.aten.fx_graphs import examples_of
from graphkiln.frontends.torch.aten.fx_interpreter import run_graph
from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.tracing import trace_cache
from graphkiln.frontends.torch.tracing.aliases import Alias
from graphkiln.frontends.torch.tracing.executable import Executable, Home
from graphkiln.frontends.torch.tracing.expressions import Translator
from graphkiln.frontends.torch.tracing.fake_inputs import FakeInputs
from graphkiln.frontends.torch.tracing.importer import Imported, Result, import_recording
from graphkiln.frontends.torch.tracing.recording import record
from graphkiln.frontends.torch.tracing.signature import Signature
from graphkiln.frontends.torch.tracing.trace_cache import graph_key
from graphkiln.ir import DType, Graph, Node, Ref, ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.ops.control import late_symbols
from graphkiln.ir.symbolic import maximum, of_atom

__all__ = [
    "Executable",
    "Trace",
    "Unsupported",
    "cached_import",
    "examples_of",
    "graph_key",
    "import_function",
    "run_graph",
    "trace",
]

Traceable = Callable[..., Sequence[Any]]


@collector_paused()
def trace(
    function: Traceable,
    inputs: Sequence[Any],
    examples: Sequence[Any],
    writes: Collection[int] = (),
    key: str | None = None,
    names: Sequence[str] = (),
) -> "Trace":
    """Traces `function(*inputs)` under the caller's grad mode and autocast state, or raises `Unsupported`.

    `function` returns a flat list of tensors, ints and None, and may call `torch.autograd.grad`.
    `examples` are fake values for the inputs, and tell which sizes are symbolic.
    `writes` holds the positions of the inputs that the caller may `assign`.
    `key` names the function in the cache, as `graph_key` does. Without one, nothing is cached.
    `names` are the inputs', for diagnostics.
    """
    make = partial(import_function, function, inputs, examples, names)
    return Trace(cached_import(key, names, inputs, trace_cache.symbols_of(inputs, examples), make), writes)


@collector_paused()
def cached_import(
    key: str | None,
    names: Sequence[str],
    inputs: Sequence[Any],
    symbols: trace_cache.Symbols,
    make: Callable[[], Imported],
) -> Imported:
    if are_transforms_active():
        raise Unsupported("a torch.func transform is active")
    return trace_cache.cached(key and repr((key, names)), inputs, symbols, make)


class _LimitedInputs(FakeInputs):
    def signature(self, translator: Translator) -> Signature:
        signature = super().signature(translator)
        if translator.limits:
            signature = signature._replace(guards=(*translator.limits, *signature.guards))
            if signature.sizes_for(self._inputs) is None:
                raise Unsupported(
                    "a size that comes from a float or a division is out of the range of its symbolic form"
                )
        return signature


@showing("tracing the ops")
def import_function(
    function: Traceable, inputs: Sequence[Any], examples: Sequence[Any], names: Sequence[str]
) -> Imported:
    def attempt(specialised: bool) -> Imported:
        with compile_lock:  # Dispatch modes save and restore process-wide flags, so traces must not interleave.
            fakes = _LimitedInputs(inputs, examples, specialised)
            return import_recording(record(function, fakes), fakes, names)

    try:
        return attempt(specialised=False)
    except Exception:
        try:
            return attempt(specialised=True)
        except Unsupported:
            raise
        except Exception as error:
            raise as_unsupported(error) from error


class Trace:
    """A graph under construction. Inputs are named by their position in the call.

    `parameters` holds each tensor input's memory, as a `Ref` if it is written.
    `results` holds the function's results: nodes of their logical shapes, sizes and None.
    """

    def __init__(self, imported: Imported, writes: Collection[int] = ()) -> None:
        self.imported = imported
        self.effects = ops.Effects()
        self.parameters: dict[int, Node] = {}
        self._inputs: dict[int, Alias] = {}
        graph, written = imported.graph, {*writes, *dict(imported.mutations)}
        memories: list[Node] = []
        for position, layout in enumerate(imported.signature.layouts):
            if layout:
                physical, name = layout.physical, graph.parameters[len(memories)].attrs["name"]
                node = ops.parameter(name, Ref(physical) if position in written else physical)
                memories.append(self.effects.load(node) if position in written else node)
                self.parameters[position], self._inputs[position] = node, Alias.over(memories[-1], layout)
        self._seed = graph.parameters[-1]
        ends = Graph(graph.parameters, [*graph.outputs, *graph.effects]).inlined([*memories, self._seed])
        self._values, self._tokens = ends[: len(graph.outputs)], ends[len(graph.outputs) :]
        for position, output in imported.mutations:
            self._inputs[position].root.write(self._values[output])
        self.results: list[Any] = [
            result.value if result.kind == "constant" else self._values[result.value] for result in imported.results
        ]

    def to_json(self) -> str:
        """The trace as it was imported, without what the caller has added."""
        return self.imported.to_json()

    @staticmethod
    def from_json(text: str, writes: Collection[int] = ()) -> "Trace":
        return Trace(Imported.from_json(text), writes)

    def value(self, position: int) -> Node:
        """An input's logical value, after the function and any `assign` so far."""
        return self._inputs[position].read()

    def assign(self, position: int, value: Node) -> None:
        """Gives an input a new logical value. Its memory is written once, at the end."""
        if not isinstance(self.parameters[position].type, Ref):
            raise ValueError(f"input {position} was not listed in `writes`")
        if self._inputs[position].layout.is_conjugate:
            raise Unsupported("a conjugate view is written to")
        self._inputs[position].write(value)

    def finish(
        self,
        returned: Sequence[int] | None = None,
        extra_parameters: Sequence[Node] = (),
        extra_outputs: Sequence[Node] = (),
        memory_budget: int | None = None,
        target: str | None = None,
    ) -> Executable:
        """Compiles the graph. Call it once.

        The executable takes the inputs and the addresses of `extra_parameters`. It gives the results whose
        positions are in `returned` (all of them by default), then `extra_outputs` as contiguous tensors.
        """
        written = [position for position, alias in self._inputs.items() if alias.root.writes]
        for position in written:
            self.effects.assign(self.parameters[position], self._inputs[position].root.read())
        chosen = self.imported.results if returned is None else [self.imported.results[i] for i in returned]
        outputs, results = self._place_results(chosen)
        for node in extra_outputs:
            results.append(Result("tensor", len(outputs)))
            outputs.append((node, Layout.row_major(node.tensor)._replace(device=self.imported.device)))
        views = symbols_in(tuple(tuple(result.layout) for result in results if result.layout))
        if late := views and views & late_symbols(Graph([], [], self._tokens)):
            # A run tells of late sizes only when it asks for an output that has one.
            empty = ops.constant(0, DType.U8, (0, maximum(of_atom(min(late, key=str)), 0)))
            outputs.append((empty, Layout.row_major(empty.tensor)._replace(device=self.imported.device)))
        ends = [node for node, _ in outputs], [*self._tokens, *self.effects.tokens()]
        needs_seed = self._seed in Graph([], *ends).nodes
        graph = Graph([*self.parameters.values(), *[self._seed] * needs_seed, *extra_parameters], *ends)
        layouts = [layout for _, layout in outputs]
        home = Home(self.imported.device, target == "triton", memory_budget)
        return Executable(graph, self.imported.signature, layouts, results, written, needs_seed, home)

    def _place_results(self, chosen: Sequence[Result]) -> tuple[list[tuple[Node, Layout]], list[Result]]:
        """The graph's outputs, and how each result is made from them."""
        outputs: list[tuple[Node, Layout]] = []
        results = []
        numbers: dict[int, int] = {}
        sharers = Counter(memory for memory, _ in {(result.memory, result.position) for result in chosen})

        def output(key: int, node: Node, layout: Layout | None = None) -> int:
            if key not in numbers:
                numbers[key] = len(outputs)
                outputs.append((node, layout or Layout.row_major(node.tensor)))
            return numbers[key]

        for result in chosen:
            if result.kind == "number":
                result = Result("number", output(result.value, self._values[result.value]))
            elif result.kind == "tensor":
                layout = result.layout
                assert layout
                if sharers[result.memory] == 1 and (order := layout.memory_order) is not None:
                    node = ops.transpose(self._values[result.value], order)
                    result = Result(
                        "tensor", output(result.memory, node, layout._replace(offset=0, is_conjugate=False))
                    )
                else:
                    memory = self._values[result.memory]
                    whole = Layout.row_major(memory.tensor)._replace(device=layout.device)
                    result = Result("tensor", output(result.memory, memory, whole), layout)
            results.append(result)
        return outputs, results
