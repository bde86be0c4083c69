"""The pipeline, top to bottom. `compiler/stages.py` times, verifies and dumps each stage."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.backends.kernel_compiler import KernelCompiler, KernelsReplaced, stored_objects
from graphkiln.backends.target import Rewrite, Target
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.system import unbound
from graphkiln.compiler.linker import link
from graphkiln.compiler.plan_builder import build_plan
from graphkiln.compiler.progress import showing
from graphkiln.compiler.stages import Compilation, entering, stage
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.control import CONTROL
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.verifier import verify
from graphkiln.memory.budget import fewest_drops
from graphkiln.memory.buffers import Location, assign_buffers
from graphkiln.memory.checker import check_placement
from graphkiln.passes.collectives import fuse_collectives
from graphkiln.passes.joins import join_long_concatenations
from graphkiln.passes.recompute import Recomputation
from graphkiln.runtime import cache
from graphkiln.runtime.origin import Origin, compressed
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.runtime.settings import is_verifying

_PLANS = "plans"
_MANY_KERNELS = 16  # Tidying up after a smaller program would take longer than compiling it.


def plan_graph(
    graph: Graph,
    target: Target,
    kernel_compiler: KernelCompiler,
    memory_budget: int | None = None,
    is_rewritten: bool = False,
) -> Plan:
    def rewritten(graph: Graph, rewrites: list[Rewrite]) -> Recomputation:
        entering(graph)
        for rewrite in rewrites:
            graph = stage(rewrite, graph)
        return stage(Recomputation, graph)

    def prepare_region(region: Graph) -> Graph:
        return stage(rewritten(region, target.rewrites()).apply)

    def plan_block(graph: Graph) -> Plan:
        joined = stage(join_long_concatenations, entering(graph))
        return plan_kernels(stage(target.fuse, stage(fuse_collectives, joined)), target, kernel_compiler)

    def plan_without(dropped: Collection[Node]) -> Plan:
        rebuilt = stage(recomputation.apply, dropped)
        if not any(node.op in CONTROL for node in rebuilt.nodes):
            return plan_block(rebuilt)
        return link(rebuilt, prepare_region, plan_block)

    def workspace_bytes(plan: Plan) -> int:
        return plan.typical_placement()[1].height + target.scratch_bytes(plan)

    recomputation = rewritten(graph, [] if is_rewritten else target.rewrites())
    if memory_budget is None:
        return plan_without(())
    return fewest_drops(recomputation.droppable(), plan_without, workspace_bytes, memory_budget)


def plan_kernels(fused: Graph, target: Target, kernel_compiler: KernelCompiler) -> Plan:
    overwrites = stage(kernel_compiler.generate, fused)
    buffers = target.fit_buffers(stage(assign_buffers, fused, overwrites))
    return stage(build_plan, fused, buffers, kernel_compiler)


@collector_paused()
def compile_program(
    graph: Graph, target: Target | None = None, memory_budget: int | None = None, is_rewritten: bool = False
) -> Program:
    """The default target is this machine's CPU. The budget holds for the symbols' typical sizes.

    With `is_rewritten`, the graph has been through the target's rewrites, though its regions have not.
    """
    target = target or CpuTarget()
    with showing("optimising the graph"), Compilation(graph, target).running() as compilation:
        budget = memory_budget and (memory_budget, target.title)  # It covers each thread's scratch.
        key = cache.cache_key(repr((target, budget, is_rewritten)), description := stage(to_json, graph))
        if not (program := _stored(compilation.read(_PLANS, key), target)):
            program = _build(graph, target, memory_budget, is_rewritten)
            compilation.write(_PLANS, key, program.plan.to_bytes())
            compilation.finish(program.plan)
    settings = target, memory_budget, is_rewritten
    program.origin = Origin(compressed(description), *settings, compilation.timings, compilation.was_cached, key=key)
    if not compilation.was_cached and len(program.plan.codes) >= _MANY_KERNELS:
        del compilation, description
        stage(target.tidy_up)
    return program


def cached_program(key: str, target: Target) -> Program | None:
    """By its origin's key, with no graph at hand. It has no origin."""
    return _stored(Compilation(Graph([], []), target).read(_PLANS, key), target)


def _stored(data: bytes | None, target: Target) -> Program | None:
    if data:
        plan = stage(Plan.from_bytes, data)
        if len(objects := stored_objects(plan.objects)) == len(plan.objects):
            return stage(target.load, plan, objects)
    return None


def _build(graph: Graph, target: Target, memory_budget: int | None, is_rewritten: bool) -> Program:
    if is_verifying():
        verify(graph)
    kernel_compiler = target.kernel_compiler()
    objects = None
    while objects is None:
        plan = plan_graph(graph, target, kernel_compiler, memory_budget, is_rewritten)
        with showing("generating machine code"), unbound(), suppress(KernelsReplaced):
            objects = stage(kernel_compiler.assemble, plan.objects)
    plan = plan._replace(names=tuple(parameter.attrs["name"] for parameter in graph.parameters))
    for number, parameter in enumerate(graph.parameters):
        plan = plan.repeating(Location("caller", number)) if parameter.attrs.get("repeats") else plan
    if is_verifying():
        check_placement(*plan.typical_placement())
    return stage(target.load, plan, objects)


class BudgetedProgram:
    """Keeps to a memory budget at any sizes, by planning again for those that no plan so far can fit."""

    def __init__(self, graph: Graph, target: Target, memory_budget: int) -> None:
        self._description, self._target, self._budget = to_json(graph), target, memory_budget
        self._programs: list[Program] = []

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        for program in self._programs:
            if (bound := program.bind(sizes)).workspace_bytes <= self._budget:
                return bound
        self._programs.append(compile_program(from_json(self._description, hints=sizes), self._target, self._budget))
        return self._programs[-1].bind(sizes)
