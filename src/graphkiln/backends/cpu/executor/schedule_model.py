"""Replays a profile on another number of threads, to find the launches that would leave cores idle.

Each launch is cut as it would be there. Its measured time is scaled by the cost model's figure for the slowest thread,
so the model's errors in a kernel's speed cancel. It assumes equal cores, and memory that keeps up with them.
"""

from collections.abc import Sequence

from graphkiln.backends.cpu.executor.partition import Partition
from graphkiln.runtime.plan import Evaluator, Plan
from graphkiln.runtime.program import Replay

_BARRIER_SECONDS = 0.5e-6


def replay(plan: Plan, size: Evaluator, seconds: Sequence[float], measured_on: int, threads: int) -> list[Replay]:
    """`seconds` are each launch's, on `measured_on` threads."""
    replays = []
    spans = (Partition(plan, size, count).spans() for count in (1, measured_on, threads))
    for measured, alone, before, after in zip(seconds, *spans, strict=True):
        work, before_cycles, after_cycles = (max(sum(cycles), 1) for cycles in (alone, before, after))
        waited, waits = (_BARRIER_SECONDS * len(alone) * (cycles < work) for cycles in (before_cycles, after_cycles))
        waited = min(waited, measured / 2)
        modelled = (measured - waited) * after_cycles / before_cycles + (waited if waited and waits else waits)
        replays.append(Replay(modelled, min(max(work / after_cycles, 1), threads)))
    return replays
