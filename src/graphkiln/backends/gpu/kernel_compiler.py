"""Writes each kernel with its best schedule, packs them into launches, and replaces any that the card cannot hold."""

import json
from collections.abc import Callable, Mapping, Sequence

from graphkiln.backends.gpu.codegen.assembler import assemble_all, fits
from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT, Schedule
from graphkiln.backends.gpu.codegen.launches import (
    Source,
    Uses,
    generate,
    launch_name,
    launch_text,
)
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.kernel_compiler import KernelCompiler, KernelsReplaced
from graphkiln.compat.system import thread_cores
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.effects import ASSIGN
from graphkiln.ir.ops.regions import ITEM, KERNEL
from graphkiln.ir.ops.target_ops import LIBRARY, flops_of
from graphkiln.ir.ops.views import JOIN, without_reshapes
from graphkiln.ir.symbolic import Symbol, divides
from graphkiln.memory.buffers import Overwrites
from graphkiln.runtime import cache


def _maker_of(value: Node) -> tuple[Graph, int]:
    result = without_reshapes(value)
    body: Graph = result.inputs[0].attrs["body"]
    return body, len(body.parameters) + result.attrs["position"]


class TritonCompiler(KernelCompiler):
    """An object is one launch, which may hold several kernels."""

    def __init__(
        self, gpu: Gpu, is_compiled: bool, machine: str, schedules_for: Callable[[Graph], list[Schedule]]
    ) -> None:
        super().__init__(machine, threads=1)
        self._gpu, self._is_compiled, self._schedules_for = gpu, is_compiled, schedules_for
        self._schedules: dict[str, list[Schedule]] = {}  # of each kernel, those that may still fit
        self._uses: dict[Graph, Uses] = {}
        self._kernels: dict[str, Source] = {}
        self._launches: list[str] = []

    def generate(self, graph: Graph) -> Overwrites:
        self._note_uses(graph)
        overwrites = super().generate(graph)
        for body, code in self.codes.items():
            routine = next((node.attrs["routine"] for node in body.nodes if node.op is LIBRARY), "")
            ops = tuple(routine if op == LIBRARY.name else op for op in code.ops if op != ITEM.name)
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
        if name not in self._schedules:
            self._schedules[name] = self._schedules_for(body)
        schedule = next(iter(self._schedules[name]), None)
        self._kernels[name] = generate(name, body, symbols, self._uses.get(body, Uses()), schedule, self._gpu)
        return self._kernels[name]

    def _object_names(self) -> list[str]:
        return self._launches

    def assemble(self, keys: Mapping[str, str]) -> dict[str, bytes]:
        objects = super().assemble(keys)
        too_large = [name for name, launch in objects.items() if not fits(json.loads(launch), self._gpu)]
        for name in too_large:  # Only equal kernels share a launch that takes shared memory.
            del self._schedules[name][0], self._sources[name], self._texts[name]
            assert self._schedules[name], "the smallest tiles fit any supported card"
        if too_large:
            raise KernelsReplaced
        return objects

    def _assemble(self, texts: Sequence[str]) -> list[bytes]:
        if not self._is_compiled:
            return [text.encode() for text in texts]
        return assemble_all(texts, self._gpu, len(thread_cores()))
