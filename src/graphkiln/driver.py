"""The pipeline, top to bottom. Only the driver verifies, times and caches."""

import functools
import gc
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from graphkiln.codegen.cpu.host import Cpu, host_cpu
from graphkiln.fusion.kernels import fuse
from graphkiln.ir import Graph
from graphkiln.ir.serial import to_json
from graphkiln.ir.verifier import verify
from graphkiln.memory.buffers import assign_buffers
from graphkiln.memory.checker import check_placement
from graphkiln.passes.chunks import chunk_huge_intermediates
from graphkiln.passes.effects import commit_effects
from graphkiln.passes.expand import expand_composites
from graphkiln.passes.joins import join_long_concatenations, merge_sums
from graphkiln.passes.layout import choose_layouts, share_transposes
from graphkiln.passes.patterns import share_softmax_with_gradient
from graphkiln.passes.precision import widen_half_precision
from graphkiln.passes.recompute import recompute_cheap_values
from graphkiln.passes.reductions import shape_reductions
from graphkiln.passes.simplify import simplify
from graphkiln.passes.slices import narrow_contractions
from graphkiln.runtime import cache
from graphkiln.runtime.builder import OBJECTS, build_functions, build_plan
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import Program
from graphkiln.runtime.threads import default_threads

P = ParamSpec("P")
Result = TypeVar("Result")
_PLANS = "plans"
_log = logging.getLogger("graphkiln")


def passes(threads: int) -> list[Callable[[Graph], Graph]]:
    return [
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
        recompute_cheap_values,
        join_long_concatenations,
        functools.wraps(fuse)(functools.partial(fuse, threads=threads)),
    ]


def _verifying() -> bool:
    return os.environ.get("GRAPHKILN_VERIFY", "0") != "0"


def _stage(function: Callable[P, Result], *arguments: P.args, **options: P.kwargs) -> Result:
    start = time.perf_counter()
    result = function(*arguments, **options)
    _log.debug("%s took %.3f s", function.__name__, time.perf_counter() - start)
    if isinstance(result, Graph) and _verifying():
        verify(result)
    return result


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building graphs makes many objects and no cycles, and each full collection walks all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile_program(graph: Graph, cpu: Cpu | None = None) -> Program:
    """`cpu` may name a subset of this machine's features."""
    cpu, threads = cpu or host_cpu(), default_threads()
    key = cache.cache_key(repr(cpu), str(threads), _stage(to_json, graph))
    if cached := cache.read(_PLANS, key):
        plan = Plan.from_bytes(cached)
        objects = {name: code for name, each in plan.objects.items() if (code := cache.read(OBJECTS, each))}
        if len(objects) == len(plan.objects):
            return Program(plan, objects, threads)
    if _verifying():
        verify(graph)
    for transform in passes(threads):
        graph = _stage(transform, graph)
    functions = _stage(build_functions, graph, cpu, threads)
    buffers = _stage(assign_buffers, graph, functions.overwrites)
    plan = _stage(build_plan, graph, buffers, functions)
    program = Program(plan, functions.objects, threads)
    if _verifying():
        check_placement(*program.typical_placement)
    cache.write(_PLANS, key, plan.to_bytes())
    return program
