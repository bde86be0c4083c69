import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from differential import CPUS, check, random_array, run_natively, tensor_of
from random_graphs import RandomGraph

from graphkiln.backends.cpu.executor.table import Host, Table
from graphkiln.backends.cpu.executor.workspace import Workspace
from graphkiln.compiler import driver
from graphkiln.compiler import plan_builder as builder
from graphkiln.ir import Graph
from graphkiln.memory.buffers import assign_buffers
from graphkiln.memory.offsets import Placement


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", "150"))))
def test_random_graph_matches_the_interpreter(seed):
    graph = RandomGraph(seed)
    check(graph.parameters, graph.outputs, graph.effects, sizes=[{"n": 2}, {"n": 19}], cpu=CPUS[seed % len(CPUS)])


def without_reuse(buffers):
    ends = list(itertools.accumulate((each.size + -each.size % 64 for each in buffers), initial=0))
    return Placement(tuple(ends[:-1]), ends[-1])


def poisoned_at_every_launch(bound, workspace):
    """Runs each launch alone, after filling all of the arena that holds no live buffer with NaNs."""
    plan, placement = bound.program.plan, bound.program.placement(bound._nbytes)
    pieces = (built := bound._tasks(bound._size, 2)).pieces

    def poison(number):
        phase, dead = pieces[number][1][0].phase, np.ones(len(workspace.arena), bool)
        for offset, size, lifetime in zip(placement.offsets, bound._nbytes, plan.arena, strict=True):
            dead[offset : offset + size] &= not lifetime.first <= phase <= lifetime.last
        workspace.arena[dead] = 0xFF

    tasks = [task for number, (launch, _) in enumerate(pieces) for task in (Host(number), launch)]
    return lambda addresses, host: Table(tasks, rows=built.rows).run(workspace, addresses, 2, poison)


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", range(1000, 1040))
def test_the_bits_are_the_same_without_reuse_and_with_freed_memory_poisoned(seed, monkeypatch):
    made, sizes = RandomGraph(seed, steps=30), {"n": 19}
    graph = Graph(made.parameters, made.outputs, made.effects.tokens())

    def results(program):
        rng = np.random.default_rng(seed)
        arrays = [random_array(rng, tensor_of(each), sizes) for each in graph.parameters]
        return run_natively(program, graph, arrays, sizes) + arrays

    program = driver.compile_program(graph)
    expected, bound = results(program), program.bind(sizes)
    schedule = bound._schedule(2)
    workspace = Workspace(
        bound.arena_bytes, schedule.scratch_bytes, len(program.plan.callers), 2, schedule.shared_bytes
    )
    poisoned = SimpleNamespace(run=poisoned_at_every_launch(bound, workspace))
    np.testing.assert_equal(results(SimpleNamespace(bind=lambda _: poisoned)), expected)
    monkeypatch.setattr(driver, "_PLANS", "plans without reuse")
    monkeypatch.setattr(builder, "place", without_reuse)
    monkeypatch.setattr(driver, "assign_buffers", lambda fused, pairs: assign_buffers(fused, dict.fromkeys(pairs, ())))
    np.testing.assert_equal(results(driver.compile_program(graph)), expected)
