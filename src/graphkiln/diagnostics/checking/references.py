"""Reference results for a graph, from the interpreter: in the graph's dtypes, in float64, and with coarser rounding."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.backends.target import Target
from graphkiln.compiler.driver import compile_program
from graphkiln.diagnostics.checking.comparison import Coarsening, Difference, Results, coarsened, compare, distances
from graphkiln.diagnostics.checking.standalone_kernels import run_on_arrays
from graphkiln.ir import DType, Graph, Kind, Node, Ref, Tensor, ops
from graphkiln.ir.interpreter import Array, HostHandler, RunNode, interpret, run_node
from graphkiln.ir.ops.maps import BITCAST, CAST
from graphkiln.runtime.program import Program

# What each call of a host op gave in the real run, in order. Running it again could print, draw or communicate.
HostResults = Mapping[str, Sequence[Sequence[Array]]]


def named_results(graph: Graph, outputs: Sequence[Any], parameters: Sequence[Array]) -> dict[str, Array]:
    """The outputs, and the state after a run."""
    results = {f"output {n}": np.asarray(x) for n, x in enumerate(outputs) if isinstance(graph.outputs[n].type, Tensor)}
    names = Counter[str]()
    for node, array in zip(graph.parameters, parameters, strict=True):
        if isinstance(node.type, Ref):
            names[name := node.attrs["name"]] += 1
            results[f"{name}#{names[name]}" if names[name] > 1 else name] = array
    return results


def host_operands(calls: Sequence[tuple[str, Sequence[Array]]]) -> dict[str, Array]:
    """They count as results, since nothing later depends on them in a replay."""
    kinds, uses, named = dict[str, int](), Counter[str](), dict[str, Array]()
    for call, operands in calls:
        uses[call] += 1
        name = f"host op {kinds.setdefault(call, len(kinds))}, call {uses[call]}"
        named |= {f"operand {number} of {name}": operand for number, operand in enumerate(operands)}
    return named


def _widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and DType(value.dtype.name).is_float
    return value.astype(np.float64, copy=False) if is_float else value


def _is_targets_own(node: Node) -> bool:
    """Such as a library call, which only the target can run."""
    return node.op.kind is Kind.CONTRACT and not node.op.reference


class Reference:
    """Interprets a graph on fixed arguments, and judges other results against what it finds."""

    def __init__(
        self, graph: Graph, arguments: Sequence[Array], sizes: Mapping[str, int], target: Target, host: HostResults
    ) -> None:
        self._graph, self._arguments, self._sizes, self._target, self._host = graph, arguments, sizes, target, host
        self._own_programs: dict[Node, tuple[Program, Graph]] = {}
        self._moved: dict[Coarsening, Mapping[str, float]] = {}

    @functools.cached_property
    def plain(self) -> Results:
        return self.results_of(self._graph)

    @functools.cached_property
    def _exact(self) -> Results:
        return self._wide(None)

    def judge(self, results: Results) -> list[Difference]:
        return compare(results, self.plain, self._exact, self._moved_by)

    def _moved_by(self, way: Coarsening) -> Mapping[str, float]:
        if way not in self._moved:
            self._moved[way] = distances(self._wide(way), self._exact)
        return self._moved[way]

    def results_of(
        self, graph: Graph, run: RunNode | None = None, convert: Callable[[Array], Array] = np.asarray
    ) -> Results:
        """`graph` has the same parameters."""
        calls, uses = list[tuple[str, Sequence[Array]]](), Counter[str]()

        def replay(call: str, operands: Sequence[Array], sizes: Sequence[int], results: Sequence[Array]) -> None:
            for result, recorded in zip(results, self._host[call][uses[call]], strict=True):
                result[...] = recorded
            calls.append((call, operands))
            uses[call] += 1

        given = zip(graph.parameters, map(convert, self._arguments), strict=True)
        arguments = [array.copy() if isinstance(node.type, Ref) else array for node, array in given]
        outputs = interpret(graph, arguments, self._sizes, replay, run or self.run_plainly)
        return named_results(graph, outputs, arguments) | host_operands(sorted(calls, key=lambda call: call[0]))

    def run_plainly(self, node: Node, inputs: list[Any], sizes: Mapping[str, int], host: HostHandler | None) -> Any:
        if not _is_targets_own(node):
            return run_node(node, inputs, sizes, host, self.run_plainly)
        if node not in self._own_programs:
            made = node.with_inputs([ops.parameter("x", operand.type) for operand in node.inputs])
            results = [ops.item(made, n) for n in range(len(made.type))] if isinstance(made.type, tuple) else [made]
            graph = Graph(made.inputs, results)
            self._own_programs[node] = compile_program(graph, self._target, is_rewritten=True), graph
        program, graph = self._own_programs[node]
        outputs = run_on_arrays(program.bind(sizes), graph, inputs)
        return tuple(outputs) if isinstance(node.type, tuple) else outputs[0]

    def _wide(self, way: Coarsening | None) -> Results:
        def rounded(value: Any, dtype: DType) -> Any:
            if way and dtype.is_float:
                return np.asarray(coarsened(value.view(np.int64), dtype.value, way)).view(np.float64)
            return value

        def run(node: Node, inputs: list[Any], sizes: Mapping[str, int], host: HostHandler | None) -> Any:
            if node.op is BITCAST or _is_targets_own(node):
                narrow = [array.astype(x.dtype.numpy) for x, array in zip(node.inputs, inputs, strict=True)]
                result = self.run_plainly(node, narrow, sizes, host)
            elif node.op is CAST and node.dtype.is_float:
                result = inputs[0].astype(np.float64)
            else:
                result = run_node(node, list(map(_widened, inputs)), sizes, host, run)
            is_computed = isinstance(node.type, Tensor) and not node.op.source_index
            return rounded(_widened(result), node.dtype) if is_computed else result

        return self.results_of(self._graph, run, lambda array: rounded(_widened(array), DType(array.dtype.name)))
