"""Turns a fused graph into a plan, generating only the kernels that the disk cache lacks."""

import gc
from collections.abc import Mapping, Sequence

from graphkiln.codegen.cpu.assembler import assemble_all
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.target import Source, generate
from graphkiln.ir import Graph, Node, Tensor
from graphkiln.ir.ops.effects import CHECK, HOST
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.regions import KERNEL, bound_symbols
from graphkiln.ir.serial import to_json
from graphkiln.ir.symbolic import Symbol, hint_of
from graphkiln.memory.buffers import Buffers, Overwrites, Step, region_of
from graphkiln.memory.offsets import Buffer, place
from graphkiln.runtime import cache
from graphkiln.runtime.plan import Code, HostStep, KernelStep, Plan

_OBJECTS = "objects"


def stored_objects(keys: Mapping[str, str]) -> dict[str, bytes]:
    return {name: code for name, key in keys.items() if (code := cache.read(_OBJECTS, key))}


def _code(name: str, body: Graph, symbols: Sequence[Symbol], source: Source) -> Code:
    contractions = [(node, roles_of(node)) for node in body.nodes if node.op is CONTRACT]
    return Code(
        name,
        tuple(each.name for each in symbols),
        source.units,
        source.scratch_bytes,
        source.cycles,
        ops=tuple(each.op.name for each in body.nodes if each.inputs and not each.op.source_index),
        flops=sum(2 * node.numel * roles.extent(roles.summed) for node, roles in contractions),
        bytes_moved=sum(
            each.type.nbytes for each in (*body.parameters, *body.outputs) if isinstance(each.type, Tensor)
        ),
    )


class Functions:
    """A kernel is named by the hash of its description. Its object code is filed under the hash of its LLVM IR."""

    def __init__(self, cpu: Cpu, threads: int) -> None:
        self.cpu, self.threads = cpu, threads
        self.codes: dict[Graph, Code] = {}
        self._sources: dict[str, Source] = {}
        self._texts: dict[str, str] = {}

    def generate(self, graph: Graph) -> Overwrites:
        """Writes the LLVM IR of a fused graph's kernels, and sets `codes` to theirs."""
        self.codes = {}
        for node in graph.nodes:
            if node.op is KERNEL and (body := node.attrs["body"]) not in self.codes:
                name = f"kernel_{cache.cache_key(to_json(body))[:16]}"
                symbols = list(bound_symbols(node.attrs["sizes"]))
                if name not in self._sources:
                    source = self._sources[name] = generate(name, body, symbols, self.cpu, self.threads)
                    self._texts[name] = source.text
                    gc.collect(0)  # A tile program is full of cycles, and memory once fragmented stays resident.
                    self._texts |= {r.name: r.text(self.cpu) for r in source.routines if r.name not in self._texts}
                self.codes[body] = _code(name, body, symbols, self._sources[name])
        return {body: self._sources[code.name].overwrites for body, code in self.codes.items()}

    def object_keys(self) -> dict[str, str]:
        kernels = [code.name for code in self.codes.values()]
        routines = [routine.name for name in kernels for routine in self._sources[name].routines]
        return {name: cache.cache_key(repr(self.cpu), self._texts[name]) for name in dict.fromkeys(kernels + routines)}

    def assemble(self, keys: Mapping[str, str]) -> dict[str, bytes]:
        objects = stored_objects(keys)
        missing = sorted(keys.keys() - objects.keys(), key=lambda name: -len(self._texts[name]))
        built = assemble_all([self._texts[name] for name in missing], self.cpu, self.threads)
        for name, code in zip(missing, built, strict=True):
            objects[name] = code
            cache.write(_OBJECTS, keys[name], code)
        return objects


def _errors(kernels: Sequence[Node]) -> dict[str, tuple[str, str]]:
    errors = {}
    for kernel in kernels:
        checks = [each for each in kernel.attrs["body"].outputs if each.op is CHECK]
        for rank, check in zip(kernel.attrs["check_ranks"], checks, strict=True):
            errors[str(rank)] = check.attrs["error"], check.attrs["message"]
    return errors


def build_plan(graph: Graph, buffers: Buffers, functions: Functions) -> Plan:
    numbers = {body: number for number, body in enumerate(functions.codes)}

    def planned(step: Step) -> KernelStep | HostStep:
        node, attrs, locations = step.node, step.node.attrs, tuple(step.locations)
        if node.op is HOST:
            operands = tuple(each.tensor for each in node.inputs[1:])
            return HostStep(step.phase, locations, attrs["call"], attrs["sizes"], operands, attrs["results"])
        sizes, region = tuple(value for _, value in attrs["sizes"]), region_of(node)
        tiles = region[1] if region else None
        return KernelStep(
            step.phase, locations, numbers[attrs["body"]], sizes, tiles, step.writes_state, attrs["sources"]
        )

    placement = place([Buffer(hint_of(each.nbytes), each.first, each.last) for each in buffers.arena])
    return Plan(
        addresses=len(graph.parameters) + len(graph.outputs),
        threads=functions.threads,
        objects=functions.object_keys(),
        codes=tuple(functions.codes.values()),
        steps=tuple(map(planned, buffers.steps)),
        arena=tuple(buffers.arena),
        offsets=placement.offsets,
        tiles=tuple(buffers.tiles),
        literals=tuple(buffers.literals),
        errors=_errors([step.node for step in buffers.steps if step.node.op is KERNEL]),
    )
