"""Builds the plan of a fused graph from its kernels and its buffers."""

from collections.abc import Sequence

from graphkiln.backends.kernel_compiler import KernelCompiler
from graphkiln.ir import Graph, Node, Ref, Tensor
from graphkiln.ir.ops.effects import CHECK, HOST
from graphkiln.ir.ops.regions import KERNEL
from graphkiln.memory.buffers import Buffers, Lifetime, Step, tile_group_of
from graphkiln.memory.offsets import place
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, typical_buffers


def _errors(kernels: Sequence[Node]) -> dict[str, tuple[str, str, str | None]]:
    errors = {}
    for kernel in kernels:
        results = zip(kernel.attrs["body"].outputs, kernel.attrs["result_sources"], strict=True)
        checks = [(output, source) for output, source in results if output.op is CHECK]
        for rank, (check, source) in zip(kernel.attrs["check_ranks"], checks, strict=True):
            errors[str(rank)] = check.attrs["error"], check.attrs["message"], source
    return errors


def memory_of(node: Node) -> Tensor:
    return node.type.tensor if isinstance(node.type, Ref) else node.tensor


def typical_offsets(arena: Sequence[Lifetime]) -> tuple[int, ...]:
    return place(typical_buffers(arena)).offsets


def build_plan(graph: Graph, buffers: Buffers, kernel_compiler: KernelCompiler) -> Plan:
    numbers = {body: number for number, body in enumerate(kernel_compiler.codes)}

    def planned(step: Step) -> KernelStep | HostStep:
        node, attrs, locations = step.node, step.node.attrs, tuple(step.locations)
        if node.op is HOST:
            operands = tuple(operand.tensor for operand in node.inputs[1:])
            call = attrs["call"], attrs["sizes"], operands, attrs["results"]
            return HostStep(step.phase, locations, *call, attrs["name"], (node.source,) if node.source else ())
        sizes, group = tuple(value for _, value in attrs["sizes"]), tile_group_of(node)
        tiles = group[1] if group else None
        sources = attrs["sources"], attrs["result_sources"]
        code, splits_rows, loop = numbers[attrs["body"]], attrs.get("splits_rows", False), attrs.get("loop", 0)
        return KernelStep(step.phase, locations, code, sizes, tiles, splits_rows, step.writes_state, *sources, loop)

    return Plan(
        callers=tuple(memory_of(node) for node in (*graph.parameters, *graph.outputs)),
        objects=kernel_compiler.object_keys(),
        codes=tuple(kernel_compiler.codes.values()),
        steps=tuple(map(planned, buffers.steps)),
        arena=tuple(buffers.arena),
        offsets=typical_offsets(buffers.arena),
        tiles=tuple(buffers.tiles),
        literals=tuple(buffers.literals),
        errors=_errors([step.node for step in buffers.steps if step.node.op is KERNEL]),
    )
