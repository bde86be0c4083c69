"""Turns a fused graph into a plan, generating only the kernels that the disk cache lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graphkiln.codegen.cpu.assembler import assemble_all
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.codegen.cpu.target import generate
from graphkiln.ir import Graph, Kind, Node, Tensor
from graphkiln.ir.ops.effects import CHECK, HOST
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.regions import KERNEL, bound_symbols
from graphkiln.ir.serial import to_json
from graphkiln.ir.symbolic import Size, hint_of
from graphkiln.memory.buffers import Buffers, Step, region_of
from graphkiln.memory.offsets import Buffer, place
from graphkiln.runtime import cache
from graphkiln.runtime.plan import Code, HostStep, KernelStep, Plan

OBJECTS = "objects"


@dataclass
class Functions:
    codes: dict[Graph, Code] = field(default_factory=dict)
    overwrites: dict[Graph, list[tuple[int, int]]] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    objects: dict[str, bytes] = field(default_factory=dict)


def _flops(body: Graph) -> Size:
    contractions = [node for node in body.nodes if node.op is CONTRACT]
    return sum(2 * node.numel * roles_of(node).extent(roles_of(node).summed) for node in contractions)


def build_functions(graph: Graph, cpu: Cpu, threads: int) -> Functions:
    """A kernel is named by the hash of its description. Its object code is filed under the hash of its LLVM IR."""
    functions, texts = Functions(), {}
    for node in graph.nodes:
        if node.op is not KERNEL or (body := node.attrs["body"]) in functions.codes:
            continue
        name = f"kernel_{cache.cache_key(to_json(body))[:16]}"
        symbols = list(bound_symbols(node.attrs["sizes"]))
        source = generate(name, body, symbols, cpu, threads)
        texts[name], functions.overwrites[body] = source.text, source.overwrites
        texts |= {routine.name: routine.text(cpu) for routine in source.routines if routine.name not in texts}
        ops = tuple(each.op.name for each in body.nodes if each.inputs and each.op.kind is not Kind.VIEW)
        moved = sum(each.type.nbytes for each in (*body.parameters, *body.outputs) if isinstance(each.type, Tensor))
        names = tuple(each.name for each in symbols)
        functions.codes[body] = Code(
            name, names, source.units, source.scratch_bytes, source.cycles, ops, _flops(body), moved
        )
    functions.keys = {name: cache.cache_key(repr(cpu), text) for name, text in texts.items()}
    functions.objects = {name: code for name, key in functions.keys.items() if (code := cache.read(OBJECTS, key))}
    missing = sorted(texts.keys() - functions.objects.keys(), key=lambda name: -len(texts[name]))
    for name, code in zip(missing, assemble_all([texts[name] for name in missing], cpu, threads), strict=True):
        functions.objects[name] = code
        cache.write(OBJECTS, functions.keys[name], code)
    return functions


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
        objects=functions.keys,
        codes=tuple(functions.codes.values()),
        steps=tuple(map(planned, buffers.steps)),
        arena=tuple(buffers.arena),
        offsets=placement.offsets,
        tiles=tuple(buffers.tiles),
        literals=tuple(buffers.literals),
        errors=_errors([step.node for step in buffers.steps if step.node.op is KERNEL]),
    )
