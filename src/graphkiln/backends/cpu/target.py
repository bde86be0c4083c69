"""The CPU: LLVM for every kernel, and a task table that native threads walk."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from graphkiln.backends.cpu.codegen.assembler import assemble_all
from graphkiln.backends.cpu.contraction.microkernels import choose_microkernel
from graphkiln.backends.cpu.contraction.routines import routine_text
from graphkiln.backends.cpu.contraction.self_check import trusted
from graphkiln.backends.cpu.executor.partition import Partition
from graphkiln.backends.cpu.executor.program import CpuProgram
from graphkiln.backends.cpu.executor.table import load_runtime
from graphkiln.backends.cpu.host import Cpu, host_cpu
from graphkiln.backends.cpu.kernels import Source, generate
from graphkiln.backends.cpu.passes.integer_products import narrow_integer_products, scale_by_blocks
from graphkiln.backends.cpu.passes.invariants import pack_before_loops
from graphkiln.backends.cpu.passes.narrow_operands import narrow_operands, round_attention_probabilities
from graphkiln.backends.cpu.passes.packing import pack_weights
from graphkiln.backends.cpu.passes.projections import merge_projections
from graphkiln.backends.cpu.preferences import CpuPreferences
from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.backends.target import Rewrite, Target
from graphkiln.compat.system import default_threads, trim_heap
from graphkiln.fusion.bodies import own_symbols
from graphkiln.fusion.kernels import fuse
from graphkiln.ir import Graph, Node
from graphkiln.ir.serialization import from_json
from graphkiln.ir.symbolic import Symbol, clear_caches, hint_of
from graphkiln.passes.chunking.chunks import chunk_huge_intermediates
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

_FEWEST_TILES = 2


@dataclass(frozen=True)
class CpuTarget(Target):
    """`cpu` may name a subset of this machine's features. Neither plans nor code depend on `threads`."""

    cpu: Cpu = field(default_factory=host_cpu)
    threads: int | None = field(default=None, repr=False)  # None leaves each call the process's default.

    @staticmethod
    def with_threads(threads: int | None) -> "CpuTarget":
        return CpuTarget(threads=threads or None)

    @property
    def _thread_count(self) -> int:
        return self.threads or default_threads()

    @property
    def title(self) -> str:
        return f"{self.cpu.name} with {self._thread_count} thread{'s' * (self._thread_count > 1)}"

    def rewrites(self, weights: Sequence[Node] = ()) -> list[Rewrite]:
        formats = partial(choose_microkernel, self.cpu, prepacked=True)

        def round_probabilities(graph: Graph) -> Graph:
            return round_attention_probabilities(graph, formats)

        def keep_operands_narrow(graph: Graph) -> Graph:
            return narrow_operands(graph, formats)

        def pack_operands(graph: Graph) -> Graph:
            graph = merge_projections(pack_before_loops(graph, formats), weights)
            return pack_weights(scale_by_blocks(narrow_integer_products(graph, formats), formats), weights, formats)

        return [
            share_softmax_with_gradient,
            round_probabilities,
            expand_composites,
            commit_effects,
            widen_half_precision,
            simplify,
            keep_operands_narrow,
            push_down_slices,
            choose_layouts,
            simplify,
            merge_sums,
            chunk_huge_intermediates,
            pack_operands,
            shape_reductions,
        ]

    def fuse(self, graph: Graph) -> Graph:
        return fuse(graph, _FEWEST_TILES, CpuPreferences())

    def kernel_compiler(self) -> KernelCompiler:
        return _LlvmCompiler(self.cpu, self._thread_count)

    def scratch_bytes(self, plan: Plan) -> int:
        return Partition(plan, hint_of, self._thread_count).cover_plan().total_bytes

    def load(self, plan: Plan, objects: Mapping[str, bytes]) -> Program:
        return CpuProgram(plan, objects, self.threads)

    def generated_code(self, program: Program, codes: Sequence[Code]) -> str:
        def text(code: Code) -> str:
            symbols = own_symbols(body := from_json(code.body))
            return generate(code.name, body, [symbols[name] for name in code.symbols], self.cpu).text

        return "\n\n".join(map(text, codes))

    def tidy_up(self) -> None:
        load_runtime(self._thread_count)
        release_compiler_memory()


def release_compiler_memory() -> None:
    """Gives back the memory that compiling took, which would otherwise stay resident throughout training."""
    clear_caches()
    gc.collect(1)  # Only the young generations: the rest is mostly PyTorch's, and slow to walk.
    trim_heap()


class _LlvmCompiler(KernelCompiler):
    def __init__(self, cpu: Cpu, threads: int) -> None:
        super().__init__(repr(cpu), threads)
        self._cpu = cpu
        self._routines: dict[str, list[str]] = {}  # the names of those that each kernel calls

    def _write(self, name: str, body: Graph, symbols: Sequence[Symbol]) -> Source:
        source = generate(name, body, symbols, self._cpu)
        gc.collect(0)  # A tile program is full of cycles, and memory once fragmented stays resident.
        self._texts[name], self._routines[name] = source.text, [routine.name for routine in source.routines]
        self._texts |= {
            routine.name: routine_text(trusted(routine, self._cpu), self._cpu)
            for routine in source.routines
            if routine.name not in self._texts
        }
        return source

    def _object_names(self) -> list[str]:
        kernels = [code.name for code in self.codes.values()]
        return kernels + [routine for name in kernels for routine in self._routines[name]]

    def _assemble(self, texts: Sequence[str]) -> list[bytes]:
        return assemble_all(texts, self._cpu, self.threads)
