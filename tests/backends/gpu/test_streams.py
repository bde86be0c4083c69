"""Stream schedules, their checker, and the events that a context really records for them."""

import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor import contexts, cuda
from graphkiln.backends.gpu.executor.races import RaceError, check_races
from graphkiln.backends.gpu.executor.streams import Access, Work, assign_streams
from graphkiln.memory.streams import Task

pytestmark = pytest.mark.cpu_only


def random_works(seed, count=200):
    rng = random.Random(seed)

    def access():
        start = rng.randrange(1000)
        return Access(rng.randrange(3), start, start + rng.randrange(60), rng.random() < 0.4)

    return [Work([access() for _ in range(3)], rng.random() * 1e-5, rng.choice([2, 4])) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_a_schedule_uses_its_streams_and_has_no_race(seed):
    works = random_works(seed)
    tasks = assign_streams(works, 4)
    check_races(works, tasks)
    assert {task.stream for task in tasks} == {0, 1, 2, 3}
    assert all(task.stream < work.most_streams for task, work in zip(tasks, works, strict=True))
    with pytest.raises(RaceError):
        check_races(works, [Task(task.stream) for task in tasks])


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_the_checker_finds_a_conflict_on_one_byte_unless_a_chain_of_events_orders_it(first, second):
    works = [Work([Access(0, 0, 9, first)], 1), Work([], 1), Work([Access(0, 8, 20, second)], 1)]
    check_races(works, [Task(0), Task(1, (0,)), Task(2, (1,))])
    with pytest.raises(RaceError):
        check_races(works, [Task(0), Task(1), Task(2, (1,))])


class RecordingDriver:
    """Stands in for CUDA. Each stream and event is the set of actions that are known to be done."""

    def __init__(self):
        self.handles, self.done, self.ancestors = itertools.count(1), {}, {}

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuStreamCreate(self, handle, flags):
        handle._obj.value = next(self.handles)
        self.done[handle._obj.value] = set()

    cuEventCreate = cuStreamCreate

    def cuEventRecordWithFlags(self, event, stream, flags):
        self.done[event.value] = set(self.done[stream.value])

    def cuStreamWaitEvent(self, stream, event, flags):
        self.done[stream.value] |= self.done[event.value]

    def action(self, name):
        def issue(stream, overlaps):
            self.ancestors[name] = set(self.done[stream])
            self.done[stream].add(name)

        return contexts.Action(issue, is_generated=True)


def test_a_captured_graph_has_the_schedules_edges_and_one_start_and_end(monkeypatch):
    driver, works, caller = RecordingDriver(), random_works(0), -1
    graph = type("Graph", (), dict.fromkeys(("capture_begin", "capture_end", "replay"), lambda *_, **__: None))
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(contexts, "describe_gpu", lambda index: Gpu())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph)
    monkeypatch.setattr(contexts.CudaExecutionContext, "on_stream", lambda *_: contextlib.nullcontext())
    context, actions = contexts.CudaExecutionContext(0, caller), list(map(driver.action, range(len(works))))
    context.captured(driver.action("upload"), actions, assign_streams(works, contexts.STREAMS))
    edges = [SimpleNamespace(stream=n, waits_for=driver.ancestors[n] - {"upload"}) for n in range(len(works))]
    check_races(works, edges)
    assert all("upload" in driver.ancestors[n] for n in range(len(works)))
    assert len(driver.done[context._streams[0]]) == len(works) + 1
