"""NVIDIA GPUs: Triton for most kernels, vendors' libraries for the rest, and CUDA graphs to launch them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from graphkiln.backends.gpu.autotuner import LIBRARY_CALL, Autotuner
from graphkiln.backends.gpu.codegen.assembler import TRITON_VERSION
from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule
from graphkiln.backends.gpu.codegen.launches import (
    launch_name,
)
from graphkiln.backends.gpu.codegen.memory_bound import is_plain_map
from graphkiln.backends.gpu.cost_model import needs_library, prefers_library, suits_library
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor.contexts import describe_gpu
from graphkiln.backends.gpu.executor.program import GpuProgram
from graphkiln.backends.gpu.kernel_compiler import TritonCompiler
from graphkiln.backends.gpu.passes.buffers import gather_accumulators, with_room_for_streams
from graphkiln.backends.gpu.passes.horizontal_fusion import pack_kernels
from graphkiln.backends.gpu.passes.padding import pad_products
from graphkiln.backends.gpu.passes.routines import possible_calls, put_operands_in_memory, select_routines
from graphkiln.backends.gpu.passes.selection import select_layers
from graphkiln.backends.gpu.passes.sinking import sink_weight_gradients
from graphkiln.backends.gpu.passes.variance import sum_squares_in_one_pass
from graphkiln.backends.gpu.preferences import GpuCuts, GpuPreferences
from graphkiln.backends.gpu.schedules import schedules_for
from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.backends.target import Rewrite, Target
from graphkiln.fusion.kernels import contraction_kernels, fuse
from graphkiln.fusion.tile_groups import UNTILED
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.reductions import CONTRACT
from graphkiln.ir.ops.regions import KERNEL
from graphkiln.memory.buffers import Buffers
from graphkiln.passes.chunking.chunks import Chunking, chunk_huge_intermediates
from graphkiln.passes.effects import commit_effects
from graphkiln.passes.expand import expand_composites
from graphkiln.passes.joins import merge_sums
from graphkiln.passes.layout import choose_layouts
from graphkiln.passes.precision import widen_half_precision
from graphkiln.passes.reductions import shape_reductions
from graphkiln.passes.simplify import simplify
from graphkiln.passes.slices import push_down_slices
from graphkiln.passes.softmax_gradient import share_softmax_with_gradient
from graphkiln.runtime.plan import Code, Plan
from graphkiln.runtime.program import Program
from graphkiln.runtime.settings import autotuning_seconds

_CHUNKING = Chunking(32 << 20, 512, most=4, outweighs_gradient=2)


@dataclass(frozen=True)
class GpuTarget(Target):
    """With no `index`, kernels run on host memory in Triton's interpreter."""

    gpu: Gpu
    index: int | None
    autotuning_seconds: float = 0
    triton_version: str = TRITON_VERSION

    @cached_property
    def autotuner(self) -> Autotuner:
        return Autotuner(self.gpu, self.index, self.autotuning_seconds, self.machine)

    @property
    def machine(self) -> str:
        """Whatever changes a kernel's machine code, beside its text."""
        return repr((self.gpu, self.index is not None, self.triton_version))

    @property
    def title(self) -> str:
        return "Triton's interpreter" if self.index is None else f"GPU {self.index} (sm_{self.gpu.capability})"

    def rewrites(self, weights: Sequence[Node] = ()) -> list[Rewrite]:
        return [
            share_softmax_with_gradient,
            partial(select_layers, gpu=self.gpu),
            expand_composites,
            commit_effects,
            widen_half_precision,
            simplify,
            push_down_slices,
            choose_layouts,
            simplify,
            merge_sums,
            pad_products,
            simplify,
            partial(chunk_huge_intermediates, chunks=_CHUNKING),
            partial(select_routines, is_wanted=partial(needs_library, gpu=self.gpu)),
            partial(shape_reductions, cuts=GpuCuts(self.gpu)),
            partial(sum_squares_in_one_pass, gpu=self.gpu),
            sink_weight_gradients,
        ]

    def fuse(self, graph: Graph) -> Graph:
        """A product that leaves for the library frees its epilogue, which may change the choice for another."""
        while chosen := self._better_in_library(graph):
            graph = select_routines(graph, chosen.__contains__)
        fused = fuse(put_operands_in_memory(graph), threads=UNTILED, preferences=GpuPreferences(self.gpu))
        self.autotuner.tune([node for node in fused.nodes if node.op is KERNEL])
        return pack_kernels(fused, is_plain_map)

    def _better_in_library(self, graph: Graph) -> set[Node]:
        if not (offered := list(filter(suits_library, possible_calls(graph)))):
            return set()
        trial = contraction_kernels(put_operands_in_memory(graph), GpuPreferences(self.gpu))
        kernels = dict(zip((node for node in graph.nodes if node.op is CONTRACT), trial, strict=True))
        self.autotuner.tune([kernels[node] for node in offered], has_routines=True)
        bodies = {body for body in {kernels[node].attrs["body"] for node in offered} if self._prefers_library(body)}
        return {node for node in offered if kernels[node].attrs["body"] in bodies}

    def _prefers_library(self, body: Graph) -> bool:
        if timings := self.autotuner.timings(body):
            return min(timings, key=timings.__getitem__) == LIBRARY_CALL
        return prefers_library(Product(body), self.schedules(body)[0], self.gpu)

    def schedules(self, body: Graph) -> list[Schedule]:
        """Best first, by measurement if there is one."""
        timings = self.autotuner.timings(body)
        return sorted(schedules_for(body, self.gpu), key=lambda schedule: timings.get(schedule, math.inf))

    def kernel_compiler(self) -> KernelCompiler:
        return TritonCompiler(self.gpu, self.index is not None, self.machine, self.schedules)

    def fit_buffers(self, buffers: Buffers) -> Buffers:
        gather_accumulators(buffers)
        return with_room_for_streams(buffers)

    def load(self, plan: Plan, objects: Mapping[str, bytes]) -> Program:
        return GpuProgram(plan, objects, self.gpu, self.index)

    def generated_code(self, program: Program, codes: Sequence[Code]) -> str:
        assert isinstance(program, GpuProgram)
        launch = program.launches[launch_name([code.name for code in codes])]
        return str(launch.get("text") or f"# A call of the library routine {launch['call']['routine']}")


class UnusableGpu(RuntimeError):
    pass


def gpu_target(index: int | None, allows_tf32: bool = False, deterministic: bool = False) -> GpuTarget:
    gpu, needed = describe_gpu(index), (3, 7) if index is None else (3, 6)
    if tuple(map(int, TRITON_VERSION.split(".")[:2])) < needed:
        raise UnusableGpu(f"Triton {TRITON_VERSION} is too old: this target needs {needed[0]}.{needed[1]} or newer")
    if gpu.capability < 80:
        raise UnusableGpu(f"the GPU's compute capability is {gpu.capability / 10}, and 8.0 or more is needed")
    return GpuTarget(replace(gpu, allows_tf32=allows_tf32, deterministic=deterministic), index, autotuning_seconds())
