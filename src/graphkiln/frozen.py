"""Compiles a graph whose weights never change."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.driver import compile_program
from graphkiln.ir import Graph, Node, Tensor
from graphkiln.ir.dtypes import DType
from graphkiln.ir.interpreter import Array, HostHandler
from graphkiln.runtime.program import BoundProgram


class FrozenProgram:
    """A graph and the values of some of its parameters. Immutable, so calls may overlap.

        program = FrozenProgram(graph, {weight: array})
        program.bind({"batch": 8}).run([x.ctypes.data, y.ctypes.data])

    Each array has its parameter's dtype and shape. It is never written to, so it may be a read-only memory map. The
    program may keep it and read it at any call, so nobody else may change it either.
    """

    def __init__(self, graph: Graph, weights: Mapping[Node, Array]) -> None:
        for node, array in weights.items():
            if node not in graph.parameters or node.type != Tensor(DType(array.dtype.name), array.shape):
                raise TypeError(f"A {array.dtype} array of shape {array.shape} cannot be the value of {node}.")
        fixed = [each for each in graph.parameters if each in weights]
        self.parameters = tuple(each for each in graph.parameters if each not in weights)
        self.arrays = [np.require(weights[each], requirements=["C", "A"]) for each in fixed]
        self.program = compile_program(Graph([*fixed, *self.parameters], graph.outputs, graph.effects))

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        """Its `run` takes the addresses of `parameters`, which are the graph's other ones, then of the outputs."""
        return _Bound(self, sizes)


class _Bound(BoundProgram):
    def __init__(self, frozen: FrozenProgram, sizes: Mapping[str, int]) -> None:
        super().__init__(frozen.program, sizes)
        self._arrays, self._weights = frozen.arrays, [each.ctypes.data for each in frozen.arrays]

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        return super().run([*self._weights, *addresses], host)
