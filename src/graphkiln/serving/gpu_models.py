"""Runs a session's model on the GPU that its inputs lie on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphkiln.compiler.driver import compile_program
from graphkiln.compiler.frozen import fold_constants
from graphkiln.compiler.shared_weights import Memory
from graphkiln.frontends.model import Model
from graphkiln.frontends.torch.aten.arrays import to_tensor
from graphkiln.frontends.torch.aten.devices import Settings, current_settings, target_for
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, dtype_of
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.calls import BoundCall, CallingConvention, run_unobserved, shape_at
from graphkiln.runtime.files import release_pages
from graphkiln.runtime.program import BoundProgram, Program

_MOST_BINDINGS = 256
_address_of = torch.Tensor.data_ptr


def stand_in(tensor: torch.Tensor) -> Array:
    """An array of the tensor's shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype_of(tensor.dtype).numpy), tensor.shape)


def on_callers_stream(device: str, function: Callable[[], list[Any]]) -> Callable[[], list[Any]]:
    """Wraps a function so that another thread runs it on this thread's CUDA stream."""
    stream = torch.cuda.current_stream(device)

    def call() -> list[Any]:
        with torch.cuda.stream(stream):
            return function()

    return call


def _seed(draw: Callable[[], int]) -> torch.Tensor:
    return torch.scalar_tensor(draw(), dtype=torch.int64, device="cpu")


def _allocators(device: str, nodes: Sequence[Node], sizes: Mapping[str, int]) -> list[Callable[[], torch.Tensor]]:
    empty = functools.partial(torch.empty, device=device)
    return [functools.partial(empty, shape_at(node, sizes), dtype=TORCH_DTYPES[node.dtype]) for node in nodes]


def _on_device(value: Array | torch.Tensor, device: str) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else to_tensor(value.copy())
    return tensor.to(device).resolve_neg().contiguous()


def _wait_for(device: str) -> None:
    """For what later calls read, since those may come on any stream."""
    if device != "cpu":
        torch.cuda.current_stream(device).synchronize()


@dataclass(frozen=True)
class GpuMemory(Memory):
    """Large values are tensors. A program copies any array to the device, and back if it writes to it."""

    device: str

    def address_of(self, value: Any) -> int:
        return _address_of(value) if isinstance(value, torch.Tensor) else super().address_of(value)

    def zeros(self, shape: Sequence[int], dtype: DType) -> torch.Tensor:
        return torch.zeros(tuple(shape), dtype=TORCH_DTYPES[dtype], device=self.device)

    def placed(self, weight: Array) -> torch.Tensor:
        return _on_device(weight, self.device)

    def results_of(self, program: Program, operands: Sequence[Any], sizes: Sequence[int]) -> list[torch.Tensor]:
        results = [self.zeros([size], DType.U8) for size in sizes]
        program.bind({}).execute(list(map(_address_of, (*operands, *results))))
        _wait_for(self.device)
        return results


def gpu_memory(device: str) -> GpuMemory:
    """For PyTorch's present settings."""
    return GpuMemory(target_for(device, current_settings()), device)


class GpuModel:
    """A model's weights and program on one device. `graph` is the model's, with its bounds checks added."""

    def __init__(self, model: Model, graph: Graph, draw: Callable[[], int], device: str, settings: Settings) -> None:
        self._device, target = device, target_for(device, settings)
        weights = [_on_device(weight, device) for weight in model.weights]

        draw_seed = functools.partial(_seed, draw) if model.takes_seed else None

        def on_tensors(outputs: Sequence[Node]) -> CallingConvention[torch.Tensor]:
            allocators = functools.partial(_allocators, device, outputs)
            return CallingConvention(_address_of, allocators, draw_seed, model.host)

        def run_once(once: Graph) -> list[torch.Tensor]:
            bound = compile_program(once, target, is_rewritten=True).bind({})
            return run_unobserved(bound, on_tensors(once.outputs), weights)

        fixed, convention = dict(zip(model.weight_nodes, model.weights, strict=True)), on_tensors(graph.outputs)
        program, self._weights = fold_constants(graph, fixed, weights, target, run_once)
        self._bind = functools.lru_cache(_MOST_BINDINGS)(lambda sizes: BoundCall(program.bind(dict(sizes)), convention))
        release_pages(model.weights)
        _wait_for(device)

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[BoundProgram, list[torch.Tensor]]:
        call, tensors = (
            self._bind(tuple(sizes.items())),
            [*self._weights, *(_on_device(x, self._device) for x in inputs)],
        )
        return call.bound, call.run(list(map(_address_of, tensors)))[0]


def gpu_models(model: Model, graph: Graph, draw: Callable[[], int]) -> Callable[[str], GpuModel]:
    """Gives the model for a device and PyTorch's present settings, and loads it on first use."""
    load = functools.cache(functools.partial(GpuModel, model, graph, draw))
    return lambda device: load(device, current_settings())
