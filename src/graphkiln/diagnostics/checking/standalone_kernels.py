"""Compiles and runs one fused kernel outside its program."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.backends.target import Target
from graphkiln.compiler.driver import plan_kernels
from graphkiln.compiler.plan_builder import memory_of
from graphkiln.fusion.bodies import own_symbols
from graphkiln.ir import Graph, Node, Tensor, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.regions import KERNEL
from graphkiln.ir.serialization import from_json
from graphkiln.ir.symbolic import evaluate, of_atom
from graphkiln.ir.verifier import verify
from graphkiln.runtime.calls import on_arrays, run_unobserved
from graphkiln.runtime.program import BoundProgram


class KernelDescription(NamedTuple):
    """A kernel's body and the values of its symbolic sizes, as IR dumps and the report write them."""

    name: str
    sizes: dict[str, int]
    body: Graph

    @staticmethod
    def from_json(text: str) -> "KernelDescription":
        document = json.loads(text)
        verify(body := from_json(json.dumps(document["body"])))
        sizes = {name: int(document["sizes"][name]) for name in own_symbols(body)}
        return KernelDescription(str(document["name"]), sizes, body)


def shape_of(node: Node, sizes: Mapping[str, int]) -> list[int]:
    return [evaluate(size, sizes) for size in memory_of(node).shape]


def made_up(parameter: Node, sizes: Mapping[str, int], generator: np.random.Generator) -> Array:
    """Floats between a half and one, which suit most functions. Integers are zero, which is a valid index."""
    dtype, shape = memory_of(parameter).dtype, shape_of(parameter, sizes)
    if dtype.is_integer:
        return np.zeros(shape, dtype.numpy)
    return np.asarray(generator.uniform(0.5, 1, shape) if dtype.is_float else np.ones(shape)).astype(dtype.numpy)


def run_on_arrays(bound: BoundProgram, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    arrays = [np.require(array, requirements=["C", "A", "W"]) for array in arrays]
    return run_unobserved(bound, on_arrays(graph.outputs), arrays)


class StandaloneKernel:
    """A program that holds one kernel, and is called on NumPy arrays."""

    def __init__(self, body: Graph, target: Target) -> None:
        self._body = body
        given = [ops.parameter(node.attrs["name"], node.type) for node in body.parameters]
        checks = [number for number, node in enumerate(body.outputs) if node.op is CHECK]
        kernel = KERNEL(
            ops.update_state(),
            *given,
            body=body,
            sizes=tuple((of_atom(symbol), of_atom(symbol)) for symbol in own_symbols(body).values()),
            region=(0, None),
            check_ranks=tuple(checks),
            result_sources=(None,) * len(body.outputs),
            sources=(),
        )
        results = [ops.item(kernel, number) for number in range(len(body.outputs))]
        self._graph = Graph(given, [x for x in results if isinstance(x.type, Tensor)], [results[n] for n in checks])
        kernel_compiler = target.kernel_compiler()
        plan = plan_kernels(self._graph, target, kernel_compiler)
        self.program = target.load(plan, kernel_compiler.assemble(plan.objects))

    def __call__(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> list[Any]:
        """As the interpreter gives them for the body, with None for each check."""
        outputs = iter(run_on_arrays(self.program.bind(sizes), self._graph, arrays))
        return [None if node.op is CHECK else next(outputs) for node in self._body.outputs]

    def seconds(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> float:
        """Of one run, inside `timing`."""
        run_on_arrays(bound := self.program.bind(sizes), self._graph, arrays)
        return sum(kernel.seconds or 0 for kernel in bound.kernels)
