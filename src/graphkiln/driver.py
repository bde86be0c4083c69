"""The pipeline, top to bottom. Only the driver verifies, times and caches."""

import gc
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from graphkiln.codegen.cpu.host import Cpu, host_cpu
from graphkiln.fusion.kernels import fuse
from graphkiln.ir import Graph, Node
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.verifier import verify
from graphkiln.memory.budget import fewest_drops
from graphkiln.memory.buffers import assign_buffers
from graphkiln.memory.checker import check_placement
from graphkiln.passes.chunks import chunk_huge_intermediates
from graphkiln.passes.effects import commit_effects
from graphkiln.passes.expand import expand_composites
from graphkiln.passes.joins import join_long_concatenations, merge_sums
from graphkiln.passes.layout import choose_layouts, share_transposes
from graphkiln.passes.patterns import share_softmax_with_gradient
from graphkiln.passes.precision import widen_half_precision
from graphkiln.passes.recompute import Recomputation
from graphkiln.passes.reductions import shape_reductions
from graphkiln.passes.simplify import simplify
from graphkiln.passes.slices import narrow_contractions
from graphkiln.runtime import cache
from graphkiln.runtime.builder import Functions, build_plan, stored_objects
from graphkiln.runtime.footprint import release_compiler_memory
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import BoundProgram, Program
from graphkiln.runtime.table import load_runtime
from graphkiln.runtime.threads import default_threads

P = ParamSpec("P")
Result = TypeVar("Result")
_PLANS = "plans"
_MANY_KERNELS = 16  # Tidying up after a smaller program would take longer than compiling it.
_log = logging.getLogger("graphkiln")

REWRITES: list[Callable[[Graph], Graph]] = [
    share_softmax_with_gradient,
    expand_composites,
    commit_effects,
    widen_half_precision,
    simplify,
    choose_layouts,
    simplify,
    narrow_contractions,
    merge_sums,
    chunk_huge_intermediates,
    shape_reductions,
    share_transposes,
]


def plan_graph(graph: Graph, functions: Functions, memory_budget: int | None = None) -> Plan:
    for rewrite in REWRITES:
        graph = _stage(rewrite, graph)
    recomputation = _stage(Recomputation, graph)

    def plan_without(dropped: Collection[Node]) -> Plan:
        rebuilt = _stage(recomputation.apply, dropped)
        joined = _stage(join_long_concatenations, rebuilt)
        fused = _stage(fuse, joined, functions.threads)
        overwrites = _stage(functions.generate, fused)
        buffers = _stage(assign_buffers, fused, overwrites)
        return _stage(build_plan, fused, buffers, functions)

    if memory_budget is None:
        return plan_without(())
    return fewest_drops(recomputation.droppable(), plan_without, lambda plan: plan.typical_bytes, memory_budget)


def _verifying() -> bool:
    return os.environ.get("GRAPHKILN_VERIFY", "0") != "0"


def _stage(function: Callable[P, Result], *arguments: P.args, **options: P.kwargs) -> Result:
    start = time.perf_counter()
    result = function(*arguments, **options)
    _log.debug("%s took %.3f s", function.__qualname__, time.perf_counter() - start)
    if isinstance(result, Graph) and _verifying():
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
def compile_program(graph: Graph, cpu: Cpu | None = None, memory_budget: int | None = None) -> Program:
    """`cpu` may name a subset of this machine's features. The budget holds for the symbols' typical sizes."""
    cpu, threads = cpu or host_cpu(), default_threads()
    key = cache.cache_key(repr((cpu, threads, memory_budget)), _stage(to_json, graph))
    if cached := cache.read(_PLANS, key):
        plan = _stage(Plan.from_bytes, cached)
        if len(objects := stored_objects(plan.objects)) == len(plan.objects):
            return _stage(Program, plan, objects)
    program = _build(graph, Functions(cpu, threads), memory_budget)
    cache.write(_PLANS, key, program.plan.to_bytes())
    if len(program.plan.codes) >= _MANY_KERNELS:
        load_runtime(threads)
        _stage(release_compiler_memory)
    return program


def _build(graph: Graph, functions: Functions, memory_budget: int | None) -> Program:
    if _verifying():
        verify(graph)
    plan = plan_graph(graph, functions, memory_budget)
    program = _stage(Program, plan, _stage(functions.assemble, plan.objects))
    if _verifying():
        check_placement(*program.typical_placement)
    return program


class BudgetedProgram:
    """Keeps to a memory budget at any sizes, by planning again for those that no plan so far can fit."""

    def __init__(self, graph: Graph, memory_budget: int) -> None:
        self._description, self._budget = to_json(graph), memory_budget
        self._programs: list[Program] = []

    def bind(self, sizes: Mapping[str, int]) -> BoundProgram:
        for program in self._programs:
            if (bound := program.bind(sizes)).workspace_bytes <= self._budget:
                return bound
        self._programs.append(compile_program(from_json(self._description, hints=sizes), memory_budget=self._budget))
        return self._programs[-1].bind(sizes)
