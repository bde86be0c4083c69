"""The pipeline, top to bottom. Only the driver verifies, times and caches."""

import gc
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.control import CONTROL
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.verifier import verify
from graphkiln.memory.budget import fewest_drops
from graphkiln.memory.buffers import assign_buffers
from graphkiln.memory.checker import check_placement
from graphkiln.passes.joins import join_long_concatenations
from graphkiln.passes.recompute import Recomputation
from graphkiln.runtime import cache
from graphkiln.runtime.builder import Functions, build_plan, stored_objects
from graphkiln.runtime.linker import link
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.runtime.settings import is_verifying
from graphkiln.targets import Rewrite, Target
from graphkiln.targets.cpu import CpuTarget

P = ParamSpec("P")
Result = TypeVar("Result")
_PLANS = "plans"
_MANY_KERNELS = 16  # Tidying up after a smaller program would take longer than compiling it.
_log = logging.getLogger("graphkiln")


def plan_graph(
    graph: Graph, target: Target, functions: Functions, memory_budget: int | None = None, is_rewritten: bool = False
) -> Plan:
    def rewritten(graph: Graph, rewrites: list[Rewrite]) -> Recomputation:
        for rewrite in rewrites:
            graph = _stage(rewrite, graph)
        return _stage(Recomputation, graph)

    def prepare_region(region: Graph) -> Graph:
        return _stage(rewritten(region, target.rewrites()).apply)

    def plan_block(graph: Graph) -> Plan:
        joined = _stage(join_long_concatenations, graph)
        fused = _stage(target.fuse, joined)
        overwrites = _stage(functions.generate, fused)
        buffers = target.fit_buffers(_stage(assign_buffers, fused, overwrites))
        return _stage(build_plan, fused, buffers, functions)

    def plan_without(dropped: Collection[Node]) -> Plan:
        rebuilt = _stage(recomputation.apply, dropped)
        if not any(node.op in CONTROL for node in rebuilt.nodes):
            return plan_block(rebuilt)
        return _stage(link, rebuilt, prepare_region, plan_block, functions.threads)

    recomputation = rewritten(graph, [] if is_rewritten else target.rewrites())
    if memory_budget is None:
        return plan_without(())
    return fewest_drops(recomputation.droppable(), plan_without, lambda plan: plan.typical_bytes, memory_budget)


def _stage(function: Callable[P, Result], *arguments: P.args, **options: P.kwargs) -> Result:
    start = time.perf_counter()
    result = function(*arguments, **options)
    _log.debug("%s took %.3f s", function.__qualname__, time.perf_counter() - start)
    if isinstance(result, Graph) and is_verifying():
        verify(result)
    return result


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building graphs makes many objects and few cycles, and each full collection walks all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile_program(
    graph: Graph, target: Target | None = None, memory_budget: int | None = None, is_rewritten: bool = False
) -> Program:
    """The default target is this machine's CPU. The budget holds for the symbols' typical sizes.

    With `is_rewritten`, the graph has been through the target's rewrites, though its regions have not.
    """
    target = target or CpuTarget()
    key = cache.cache_key(repr((target, memory_budget, is_rewritten)), _stage(to_json, graph))
    if cached := cache.read(_PLANS, key):
        plan = _stage(Plan.from_bytes, cached)
        if len(objects := stored_objects(plan.objects)) == len(plan.objects):
            return _stage(target.load, plan, objects)
    program = _build(graph, target, memory_budget, is_rewritten)
    cache.write(_PLANS, key, program.plan.to_bytes())
    if len(program.plan.codes) >= _MANY_KERNELS:
        _stage(target.tidy_up)
    return program


def _build(graph: Graph, target: Target, memory_budget: int | None, is_rewritten: bool) -> Program:
    if is_verifying():
        verify(graph)
    functions = target.functions()
    plan = plan_graph(graph, target, functions, memory_budget, is_rewritten)
    program = _stage(target.load, plan, _stage(functions.assemble, plan.objects))
    if is_verifying():
        check_placement(*program.typical_placement)
    return program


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
