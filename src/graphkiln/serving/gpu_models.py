"""Runs a session's model on the GPU that its inputs lie on."""

import functools
import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphkiln.compiler.driver import compile_program
from graphkiln.compiler.frozen import fold_constants
from graphkiln.frontends.model import Model
from graphkiln.frontends.torch.aten.arrays import to_tensor
from graphkiln.frontends.torch.aten.devices import Settings, current_settings, target_for
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, dtype_of
from graphkiln.ir import Graph, Node
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import evaluate
from graphkiln.runtime.program import BoundProgram

_MOST_BINDINGS = 256


def stand_in(tensor: torch.Tensor) -> Array:
    """An array of the tensor's shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype_of(tensor.dtype).numpy), tensor.shape)


def on_callers_stream(device: str, function: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
    """For another thread to call."""
    stream = torch.cuda.current_stream(device)

    def call() -> list[Any]:
        with torch.cuda.stream(stream):
            return function()

    return call


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


class _Loaded:
    """The model on one device. Whatever depends only on its weights is computed here, once."""

    def __init__(self, model: Model, graph: Graph, device: str, settings: Settings) -> None:
        self._device, self._model, self._outputs, target = device, model, graph.outputs, target_for(device, settings)
        weights = list(map(self._on_device, model.weights))

        def run_once(once: Graph) -> list[torch.Tensor]:
            results = self._allocate(once.outputs, {})
            compile_program(once, target, is_rewritten=True).bind({}).execute(_addresses([*weights, *results]))
            return results

        fixed = dict(zip(model.weight_nodes, model.weights, strict=True))
        self._program, self._weights = fold_constants(graph, fixed, weights, target, run_once)
        self._bind = functools.lru_cache(_MOST_BINDINGS)(lambda sizes, bind=self._program.bind: bind(dict(sizes)))
        if device != "cpu":
            torch.cuda.current_stream(device).synchronize()  # Later calls may come on any stream.

    def _on_device(self, value: Array | torch.Tensor) -> torch.Tensor:
        tensor = value if isinstance(value, torch.Tensor) else to_tensor(value.copy())
        return tensor.to(self._device).resolve_neg().contiguous()

    def _allocate(self, nodes: Sequence[Node], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        return [
            torch.empty([evaluate(n, sizes) for n in each.shape], dtype=TORCH_DTYPES[each.dtype], device=self._device)
            for each in nodes
        ]

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[BoundProgram, list[torch.Tensor]]:
        bound, tensors = self._bind(tuple(sizes.items())), list(map(self._on_device, inputs))
        seed, outputs = array("q", [random.getrandbits(63)]), list[torch.Tensor]()
        addresses = _addresses([*self._weights, *tensors]) + [seed.buffer_info()[0]] * self._model.takes_seed

        def allocate(sizes: Mapping[str, int]) -> list[int]:
            outputs.extend(self._allocate(self._outputs, sizes))
            return _addresses(outputs)

        if self._program.has_late_outputs:
            bound.allocating(allocate).run(addresses, self._model.host)
        else:
            bound.run(addresses + allocate(sizes), self._model.host)
        return bound, outputs


class GpuModel:
    """`graph` is the model's, with its bounds checked."""

    def __init__(self, model: Model, graph: Graph) -> None:
        self._loaded = functools.cache(functools.partial(_Loaded, model, graph))

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int], device: str) -> tuple[BoundProgram, list[Any]]:
        return self._loaded(device, current_settings()).run(inputs, sizes)
