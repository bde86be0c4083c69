"""Fault isolation: records real runs, replays them in the interpreter, and finds the first wrong pass or kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from graphkiln.compiler.driver import compile_program
from graphkiln.compiler.frozen import FrozenProgram
from graphkiln.compiler.plan_builder import memory_of
from graphkiln.compiler.stages import INPUT, listening
from graphkiln.diagnostics.checking.comparison import Difference, has_fault
from graphkiln.diagnostics.checking.references import Reference, host_operands, named_results
from graphkiln.diagnostics.checking.standalone_kernels import StandaloneKernel, made_up, shape_of
from graphkiln.diagnostics.instrumentation import on_host_memory
from graphkiln.ir import Graph, Node, Ref
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.ir.locations import place_of
from graphkiln.ir.ops.effects import CHECK_ERRORS
from graphkiln.ir.ops.regions import KERNEL, bound_symbols
from graphkiln.ir.symbolic import evaluate
from graphkiln.runtime.observers import Execute, Lap, observing
from graphkiln.runtime.program import BoundProgram

# What a graph raises when its own check fails, or when it asks for a host op's result that the real run lacks.
_STOPS: tuple[type[Exception], ...] = (*CHECK_ERRORS.values(), LookupError)


class Culprit(NamedTuple):
    """The stage of compilation that made a result wrong."""

    kind: Literal["capture", "pass", "kernel", "plan"]
    name: str = ""
    sources: tuple[str, ...] = ()

    def __str__(self) -> str:
        return {
            "capture": "the capture: each program computes its graph rightly, but the graphs differ from eager",
            "pass": f"the pass {self.name}",
            "kernel": f"{self.name}, which computes {', '.join(self.sources) or 'a copy'}",
            "plan": "the memory plan or the order of kernels: each pass and kernel is right on its own",
        }[self.kind]


class RecordedRun:
    """One run of a program, with copies of its inputs, its outputs and the values of its host ops."""

    def __init__(self, bound: BoundProgram, addresses: Sequence[int]) -> None:
        assert bound.program.origin
        self._bound, self._origin, self._sizes = bound, bound.program.origin, dict(bound.sizes)
        self._graph = graph = self._origin.graph()
        self._weights = {graph.parameters[number]: weight for number, weight in self._origin.weights.items()}
        nodes = [*(node for node in graph.parameters if node not in self._weights), *graph.outputs]
        self._addresses = list(addresses[self._origin.folded :])
        self._count = len(nodes) - len(graph.outputs)
        self._places = dict(zip(nodes[: self._count], self._addresses, strict=False))
        self._values = self._weights | {node: self._read(node, address) for node, address in self._places.items()}
        self._calls: list[tuple[str, Sequence[Array]]] = []
        self._host: dict[str, list[list[Array]]] = {}

    def _read(self, node: Node, address: int) -> Array:
        dtype, shape = memory_of(node).dtype, shape_of(node, self._sizes)
        return self._bound.read(address, int(np.prod(shape)) * dtype.itemsize).view(dtype.numpy).reshape(shape)

    def perform(self, execute: Execute, addresses: Sequence[int], host: HostHandler | None) -> Sequence[Lap]:
        def on_host(call: str, operands: Sequence[Any], sizes: Sequence[int], results: Sequence[Any]) -> None:
            assert host
            self._calls.append((call, [on_host_memory(operand) for operand in operands]))
            host(call, operands, sizes, results)
            self._host.setdefault(call, []).append([on_host_memory(result) for result in results])

        def allocate(sizes: Mapping[str, int]) -> Sequence[int]:
            assert late
            self._sizes |= sizes
            self._addresses += (made := late(sizes))
            return made

        if late := self._bound.allocate:
            self._bound.allocate = allocate  # This bound program is a copy for one call.
        laps, graph = execute(addresses, on_host), self._graph
        outputs = list(map(self._read, graph.outputs, self._addresses[self._count :]))
        state = [
            self._read(x, self._places[x]) if isinstance(x.type, Ref) else self._values[x] for x in graph.parameters
        ]
        self._results = named_results(graph, outputs, state) | host_operands(sorted(self._calls, key=lambda x: x[0]))
        return laps

    def differences(self) -> list[Difference]:
        """From the interpreter's run of the graph that was compiled."""
        return self._reference(self._graph).judge(self._results)

    def _reference(self, graph: Graph) -> Reference:
        """A region or a block gets made-up arguments, since the run shows only the whole graph's."""
        generator, values, sizes = np.random.default_rng(0), self._values, self._sizes
        arguments = [values[x] if x in values else made_up(x, sizes, generator) for x in graph.parameters]
        return Reference(graph, arguments, sizes, self._origin.target, self._host)

    def culprit(self) -> Culprit:
        """Compiles the graph again, interprets it after each pass, and then runs each kernel on its own."""
        graphs: list[tuple[str, Graph]] = []

        def keep(name: str, seconds: float, result: object) -> None:
            graphs.extend([(name, result)] if isinstance(result, Graph) else [])

        with listening(keep, afresh=True):
            if self._origin.folded:
                FrozenProgram(self._graph, self._weights, self._origin.target)
            else:
                compile_program(self._graph, self._origin.target, self._origin.memory_budget, self._origin.is_rewritten)
        reference, latest = self._reference(self._graph), self._graph
        for name, graph in graphs:
            if graph is latest:
                continue
            if name == INPUT or graph.parameters != latest.parameters or len(graph.outputs) != len(latest.outputs):
                reference = self._reference(graph)  # The compiler has turned to another graph.
            elif found := self._fault_in(name, graph, reference):
                return found
            latest = graph
        return Culprit("plan")

    def _fault_in(self, stage: str, graph: Graph, reference: Reference) -> Culprit | None:
        try:
            reference.plain  # noqa: B018
        except _STOPS:
            return None  # The made-up arguments do not suit it.
        kernels = _KernelChecks(reference, self._origin.target)
        with suppress(*_STOPS):
            if not has_fault(reference.judge(reference.results_of(graph, kernels.run))):
                return kernels.culprit
        return Culprit("pass", stage)


class _KernelChecks:
    """Interprets a graph, and gives each kernel's native code the operands that the interpreter has for it."""

    def __init__(self, reference: Reference, target: Any) -> None:
        self.culprit: Culprit | None = None
        self._reference, self._target = reference, target
        self._kernels: dict[Graph, StandaloneKernel] = {}

    def run(self, node: Node, inputs: list[Any], sizes: Mapping[str, int], host: HostHandler | None) -> Any:
        expected = self._reference.run_plainly(node, inputs, sizes, host)
        if node.op is KERNEL and not self.culprit:
            body, operands = node.attrs["body"], inputs[1:]
            own = {symbol.name: evaluate(size, sizes) for symbol, size in bound_symbols(node.attrs["sizes"]).items()}
            if body not in self._kernels:
                self._kernels[body] = StandaloneKernel(body, self._target)
            if not self._agrees(body, operands, own):
                sources = tuple(dict.fromkeys(filter(None, map(place_of, node.attrs["sources"]))))
                self.culprit = Culprit("kernel", self._kernels[body].program.plan.codes[0].name, sources)
        return expected

    def _agrees(self, body: Graph, operands: list[Array], sizes: Mapping[str, int]) -> bool:
        with suppress(*CHECK_ERRORS.values()):
            results = named_results(body, self._kernels[body](operands, sizes), operands)
            return not has_fault(Reference(body, operands, sizes, self._target, {}).judge(results))
        return False


@contextmanager
def recording_runs() -> Iterator[list[RecordedRun]]:
    runs: list[RecordedRun] = []

    def note(bound: BoundProgram, execute: Execute, addresses: Sequence[int], host: HostHandler | None) -> Any:
        laps = (run := RecordedRun(bound, addresses)).perform(execute, addresses, host)
        runs.append(run)
        return laps

    with observing(note):
        yield runs
