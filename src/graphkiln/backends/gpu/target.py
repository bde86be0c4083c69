"""NVIDIA GPUs: Triton for most kernels, vendors' libraries for the rest, and CUDA graphs to launch them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from graphkiln.backends.gpu.codegen.assembler import TRITON_VERSION, assemble_all
from graphkiln.backends.gpu.codegen.launches import (
    POINTER_ALIGNMENT,
    Source,
    Uses,
    generate,
    is_plain_map,
    launch_name,
    launch_text,
)
from graphkiln.backends.gpu.cost_model import GpuCuts, GpuPreferences, prefers_library
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor.contexts import describe_gpu
from graphkiln.backends.gpu.executor.program import GpuProgram
from graphkiln.backends.gpu.passes.buffers import gather_accumulators, with_room_for_streams
from graphkiln.backends.gpu.passes.horizontal_fusion import pack_kernels
from graphkiln.backends.gpu.passes.selection import put_operands_in_memory, select_layers, select_routines
from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.backends.target import Rewrite, Target
from graphkiln.compat.system import thread_cores
from graphkiln.fusion.kernels import fuse
from graphkiln.fusion.roots import free_to_clone
from graphkiln.fusion.tile_groups import UNTILED
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.effects import ASSIGN
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.target_ops import LIBRARY, flops_of
from graphkiln.ir.ops.views import JOIN, without_reshapes
from graphkiln.ir.symbolic import Symbol, divides
from graphkiln.memory.buffers import Buffers, Overwrites
from graphkiln.passes.chunking.chunks import Chunking, chunk_huge_intermediates
from graphkiln.passes.effects import commit_effects
from graphkiln.passes.expand import expand_composites
from graphkiln.passes.joins import merge_sums
from graphkiln.passes.layout import choose_layouts
from graphkiln.passes.precision import widen_half_precision
from graphkiln.passes.reductions import shape_reductions
from graphkiln.passes.simplify import simplify
from graphkiln.passes.slices import narrow_contractions
from graphkiln.passes.softmax_gradient import share_softmax_with_gradient
from graphkiln.runtime import cache
from graphkiln.runtime.plan import Code, Plan
from graphkiln.runtime.program import Program

_CHUNKING = Chunking(32 << 20, 512, 8)


@dataclass(frozen=True)
class GpuTarget(Target):
    """With no `index`, kernels run on host memory in Triton's interpreter."""

    gpu: Gpu
    index: int | None
    triton_version: str = TRITON_VERSION

    @property
    def title(self) -> str:
        return "Triton's interpreter" if self.index is None else f"GPU {self.index} (sm_{self.gpu.capability})"

    def rewrites(self, weights: Sequence[Node] = ()) -> list[Rewrite]:
        return [
            share_softmax_with_gradient,
            select_layers,
            expand_composites,
            commit_effects,
            widen_half_precision,
            simplify,
            choose_layouts,
            simplify,
            narrow_contractions,
            merge_sums,
            partial(chunk_huge_intermediates, chunks=_CHUNKING),
            partial(select_routines, prefers_library=partial(prefers_library, gpu=self.gpu)),
            partial(shape_reductions, cuts=GpuCuts(self.gpu)),
        ]

    def fuse(self, graph: Graph) -> Graph:
        graph = put_operands_in_memory(graph, free_to_clone(graph))
        return pack_kernels(fuse(graph, threads=UNTILED, preferences=GpuPreferences()), is_plain_map)

    def kernel_compiler(self) -> KernelCompiler:
        return _TritonCompiler(self)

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
    return GpuTarget(replace(gpu, allows_tf32=allows_tf32, deterministic=deterministic), index)


def _maker_of(value: Node) -> tuple[Graph, int]:
    result = without_reshapes(value)
    body: Graph = result.inputs[0].attrs["body"]
    return body, len(body.parameters) + result.attrs["position"]


class _TritonCompiler(KernelCompiler):
    """An object is one launch, which may hold several kernels."""

    def __init__(self, target: GpuTarget) -> None:
        is_compiled = target.index is not None
        super().__init__(repr((target.gpu, is_compiled, target.triton_version)), threads=1)
        self._gpu, self._is_compiled = target.gpu, is_compiled
        self._uses: dict[Graph, Uses] = {}
        self._kernels: dict[str, Source] = {}
        self._launches: list[str] = []

    def generate(self, graph: Graph) -> Overwrites:
        self._note_uses(graph)
        overwrites = super().generate(graph)
        for body, code in self.codes.items():
            ops = tuple(
                body.outputs[0].attrs["routine"] if op == LIBRARY.name else op for op in code.ops if op != ITEM.name
            )
            self.codes[body] = code._replace(flops=code.flops + sum(map(flops_of, body.nodes)), ops=ops)
        packs: dict[object, set[str]] = {}
        for node in graph.nodes:
            if node.op is KERNEL:
                packs.setdefault(node.attrs["region"], set()).add(self.codes[node.attrs["body"]].name)
        self._launches = list(map(launch_name, packs.values()))
        for name, kernels in zip(self._launches, packs.values(), strict=True):
            if name not in self._texts:
                self._texts[name] = launch_text([self._kernels[kernel] for kernel in kernels])
        return overwrites

    def _note_uses(self, graph: Graph) -> None:
        assigned = (effect.inputs[1] for effect in graph.effects if effect.op is ASSIGN)
        self._uses = {_maker_of(value)[0]: Uses(is_gated=True) for value in assigned}
        for node in graph.nodes:
            if node.op is JOIN and not all(divides(POINTER_ALIGNMENT, part.tensor.nbytes) for part in node.inputs):
                for body, number in map(_maker_of, node.inputs):
                    uses = self._uses.get(body, Uses())
                    self._uses[body] = uses._replace(unaligned=tuple(sorted({*uses.unaligned, number})))

    def _name(self, body: Graph, description: str) -> str:
        return f"kernel_{cache.cache_key(super()._name(body, description), repr(self._uses.get(body)))[:16]}"

    def _write(self, name: str, body: Graph, symbols: Sequence[Symbol]) -> Source:
        self._kernels[name] = generate(name, body, symbols, self._uses.get(body, Uses()), self._gpu)
        return self._kernels[name]

    def _object_names(self) -> list[str]:
        return self._launches

    def _assemble(self, texts: Sequence[str]) -> list[bytes]:
        if not self._is_compiled:
            return [text.encode() for text in texts]
        return assemble_all(texts, self._gpu, len(thread_cores()))
