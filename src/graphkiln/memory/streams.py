"""Happens-before analysis of tasks on several streams, which tells which buffers may be live together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.memory.problem import Flags


@dataclass(frozen=True, slots=True)
class Task:
    """Runs after the earlier tasks of its stream, and after the tasks that it waits for."""

    stream: int
    waits_for: tuple[int, ...] = ()


class StreamOrder:
    """Vector clocks: for each task, its latest ancestor on every stream."""

    def __init__(self, tasks: Sequence[Task], users: Sequence[Sequence[int]]) -> None:
        """`users` lists the tasks that touch each buffer, starting with its producer."""
        streams, stream_of = np.unique([task.stream for task in tasks], return_inverse=True)
        clocks = np.full((len(tasks), len(streams)), -1)
        latest: dict[int, list[int]] = {}
        for number, task in enumerate(tasks):
            if not all(0 <= parent < number for parent in task.waits_for):
                raise ValueError(f"Task {number} can wait only for earlier tasks, not {task.waits_for}.")
            for parent in (*task.waits_for, *latest.get(task.stream, ())):
                np.maximum(clocks[number], clocks[parent], out=clocks[number])
                clocks[number, stream_of[parent]] = max(clocks[number, stream_of[parent]], parent)
            latest[task.stream] = [number]
        self._last_users = np.full((len(streams), len(users)), -1)
        for buffer, numbers in enumerate(users):
            if not all(0 <= number < len(tasks) for number in numbers):
                raise ValueError(f"Buffer {buffer} names tasks {numbers}, but there are {len(tasks)}.")
            for number in sorted(numbers):
                self._last_users[stream_of[number], buffer] = number
        self._births = clocks[[numbers[0] for numbers in users]].T.copy()

    def rivals(self, buffer: int) -> Flags:
        """The buffers that neither end before this one is produced, nor are produced after it ends."""
        earlier = (self._last_users <= self._births[:, buffer, None]).all(axis=0)
        later = (self._last_users[:, buffer, None] <= self._births).all(axis=0)
        return np.asarray(~(earlier | later))
