"""A compiled graph, ready to run on addresses."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.ir import Graph, Ref
from graphkiln.ir.interpreter import HostHandler, interpret
from graphkiln.ir.symbolic import evaluate


class BoundProgram:
    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self._graph, self._sizes = graph, sizes
        self.arena_bytes = self.lower_bound_bytes = 0

    def run(self, addresses: Sequence[int], host: HostHandler | None = None) -> None:
        arrays = []
        for node, address in zip((*self._graph.parameters, *self._graph.outputs), addresses, strict=True):
            tensor = node.type.tensor if isinstance(node.type, Ref) else node.tensor
            memory = (ctypes.c_char * evaluate(tensor.nbytes, self._sizes)).from_address(address or 64)
            shape = [evaluate(size, self._sizes) for size in tensor.shape]
            arrays.append(np.frombuffer(memory, tensor.dtype.numpy).reshape(shape))
        count = len(self._graph.parameters)
        for target, result in zip(arrays[count:], interpret(self._graph, arrays[:count], self._sizes, host), strict=True):
            target[...] = result


class Program:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        return BoundProgram(self._graph, sizes)
