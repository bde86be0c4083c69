"""Execution contexts: each owns an arena and the streams that work on it, and serves one of the caller's streams.

A call leases one, so calls may overlap.
"""

import base64
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import addressof, c_int64, c_void_p, memmove, memset
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from graphkiln.backends.gpu.codegen.assembler import Launch, compiled, interpreted
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.backends.gpu.executor import cuda
from graphkiln.compat import cuda as torch_cuda
from graphkiln.memory.streams import Task

STREAMS = 4
_IDENTITY = "text", "warps", "stages", "registers"  # of a launch's machine code
_QUEUEING_CYCLES = 100_000  # for each launch
# Queues work on a stream. With the flag, a generated kernel may start while the one before it ends.
Issue = Callable[[int, bool], None]


class Action(NamedTuple):
    issue: Issue
    is_generated: bool = False


@cache
def describe_gpu(index: int | None) -> Gpu:
    if index is None:
        return Gpu(multiprocessors=2)  # The interpreter is quickest with few, large tiles.
    card: Any = torch.cuda.get_device_properties(index)
    return Gpu(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


class Signal:
    """Lets the host wait for one point in a run."""

    def raise_on(self, stream: int) -> None: ...

    def wait(self) -> None: ...


class ExecutionContext:
    """The context of Triton's interpreter, which runs everything synchronously on host memory."""

    def __init__(self) -> None:
        self.device, self.caller_stream = torch.device("cpu"), 0
        self.driver_context: AbstractContextManager[None] = nullcontext()
        self.drop_arena()

    def drop_arena(self) -> None:
        """A finalizer calls this, perhaps in the middle of a trace, so it must make no tensor."""
        self._arena: torch.Tensor | None = None
        self._arena_bytes = self._arena_address = 0

    def arena_address(self, nbytes: int) -> int:
        if nbytes > self._arena_bytes:
            self.drop_arena()
            self._arena = self.empty(nbytes)
            self._arena_bytes, self._arena_address = nbytes, self._arena.data_ptr()
        return self._arena_address

    def empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def host_words(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=self.device.type == "cuda")

    def is_on_device(self, address: int, nbytes: int) -> bool:
        return nbytes > 8  # Scalars take the same way as those that a GPU gets from the host.

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        memmove(target, source, nbytes)

    def zero(self, target: int, nbytes: int, stream: int) -> None:
        memset(target, 0, nbytes)

    def signal(self) -> Signal:
        return Signal()

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        """Where PyTorch's own ops go."""
        return nullcontext()

    def kernel(self, launch: Launch, wide: bool, blocks: int, table: torch.Tensor, numbers: Sequence[int]) -> Issue:
        function = launch.get("interpreted") or launch.setdefault("interpreted", interpreted(launch))

        def issue(stream: int, overlaps: bool) -> None:
            with np.errstate(all="ignore"):
                function(blocks, table.view(torch.int64), numbers, wide)

        return issue

    def run_in_order(self, actions: Sequence[Action]) -> None:
        for action in actions:
            action.issue(0, False)

    def captured(self, first: Action, actions: Sequence[Action], tasks: Sequence[Task]) -> Callable[[], None]:
        """Something that runs `first`, and then the actions as the tasks say."""
        ordered = [first, *(actions[number] for number in _most_hurried_order(tasks))]
        return lambda: self.run_in_order(ordered)

    def timed(self, first: Action, actions: Sequence[Action]) -> list[float]:
        times = []
        for action in (first, *actions):
            action.issue(0, False)
            times.append(time.perf_counter())
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    def wait_for_caller_stream(self) -> None: ...

    def read_word(self, address: int) -> int:
        word = c_int64()
        self.copy(addressof(word), address, 8, self.caller_stream)
        self.wait_for_caller_stream()
        return word.value


def _most_hurried_order(tasks: Sequence[Task]) -> list[int]:
    """Late tasks run as early as their streams and events allow, so that a missing event gives a wrong result."""
    queues: dict[int, list[int]] = {}
    for number in reversed(range(len(tasks))):
        queues.setdefault(tasks[number].stream, []).append(number)
    order: dict[int, None] = {}
    while heads := [queue[-1] for queue in queues.values() if queue]:
        number = max(head for head in heads if all(map(order.__contains__, tasks[head].waits_for)))
        order[queues[tasks[number].stream].pop()] = None
    return list(order)


class _CudaSignal(Signal):
    def __init__(self, context: "CudaExecutionContext") -> None:
        self._context, self._event = context, cuda.Event()

    def raise_on(self, stream: int) -> None:
        self._event.record(stream, as_node=self._context.is_capturing)

    def wait(self) -> None:
        self._event.wait()


_functions: dict[tuple[int, str, bool], tuple[c_void_p, Launch]] = {}  # never unloaded, as a graph may be in flight


class CudaExecutionContext(ExecutionContext):
    """The context of a real GPU, which launches through CUDA's driver and captures CUDA graphs."""

    def __init__(self, index: int, caller_stream: int) -> None:
        super().__init__()
        self.device, self.caller_stream, self.driver_context = (
            torch.device("cuda", index),
            caller_stream,
            cuda.PrimaryContext(index),
        )
        self.is_capturing, self._gpu = False, describe_gpu(index)
        self._overlaps = self._gpu.overlaps_launches and cuda.can_capture_overlaps()
        with self.driver_context:
            # Only captures use these, so the workspaces that libraries keep for them lie in the graphs' own pool.
            self._streams, self._handover = [cuda.new_stream() for _ in range(STREAMS)], cuda.Event()
        self._scratch: list[torch.Tensor] = []
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def is_on_device(self, address: int, nbytes: int) -> bool:
        return cuda.is_on_device(address)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        cuda.copy(target, source, nbytes, stream)

    def zero(self, target: int, nbytes: int, stream: int) -> None:
        cuda.zero(target, nbytes, stream)

    def signal(self) -> Signal:
        return _CudaSignal(self)

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(
            None if stream == self.caller_stream else torch.cuda.ExternalStream(stream, self.device)
        )

    def kernel(self, launch: Launch, wide: bool, blocks: int, table: torch.Tensor, numbers: Sequence[int]) -> Issue:
        if (key := (self.device.index, repr([launch[part] for part in _IDENTITY]), wide)) not in _functions:
            built = launch if launch["wide"] == wide else compiled({**launch, "wide": wide}, self._gpu)
            _functions[key] = (
                cuda.load_function(base64.b64decode(built["code"]), built["entry"], built["shared"]),
                built,
            )
        function, built = _functions[key]
        words, scratch = [table.data_ptr(), *numbers], self._scratch_by_stream(blocks * built["scratch"])
        return cuda.launcher(function, blocks, 32 * launch["warps"], built["shared"], words, scratch)

    def _scratch_by_stream(self, nbytes: int) -> dict[int, int]:
        """The kernels of one stream share it. An outgrown buffer is kept, since graphs hold its address."""
        if not nbytes:
            return {}
        if not self._scratch or self._scratch[-1].shape[1] < nbytes:
            self._scratch.append(self.empty((STREAMS + 1) * power_of_two(nbytes, 1 << 16)).view(STREAMS + 1, -1))
        rows = zip((self.caller_stream, *self._streams), self._scratch[-1], strict=True)
        return {stream: row.data_ptr() for stream, row in rows}

    def _follow(self, stream: int, leader: int) -> None:
        self._handover.record(leader)
        self._handover.hold_up(stream)

    def _issue(self, actions: Sequence[Action], tasks: Sequence[Task], streams: Sequence[int]) -> None:
        events = {number: cuda.Event() for task in tasks for number in task.waits_for}
        follows_generated = [False] * STREAMS
        for number, (action, task) in enumerate(zip(actions, tasks, strict=True)):
            stream = streams[task.stream]
            for earlier in task.waits_for:
                events[earlier].hold_up(stream)
            action.issue(stream, self._overlaps and follows_generated[task.stream] and not task.waits_for)
            follows_generated[task.stream] = action.is_generated
            if number in events:
                events[number].record(stream)

    def run_in_order(self, actions: Sequence[Action]) -> None:
        self._issue(actions, [Task(0)] * len(actions), [self.caller_stream])

    def captured(self, first: Action, actions: Sequence[Action], tasks: Sequence[Task]) -> Callable[[], None]:
        main, graph = self._streams[0], torch.cuda.CUDAGraph()
        others = [self._streams[number] for number in {task.stream for task in tasks} - {0}]
        sibling = next(iter(self._graphs), None)  # A context's graphs take turns, so libraries' scratch is shared.
        with self.on_stream(main), torch.inference_mode(False):  # PyTorch keeps tensors from its first capture.
            graph.capture_begin(pool=sibling.pool() if sibling else None, capture_error_mode="relaxed")
            self.is_capturing = True
            try:
                first.issue(main, False)
                for stream in others:
                    self._follow(stream, main)
                self._issue(actions, tasks, self._streams)
            finally:
                self.is_capturing = False
                for stream in others:
                    self._follow(main, stream)
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay

    def timed(self, first: Action, actions: Sequence[Action]) -> list[float]:
        events = [cuda.Event(timed=True) for _ in range(len(actions) + 1)]
        # With the GPU held up while Python queues the work, no gap between launches is timed.
        torch_cuda.spin_on_current_stream(_QUEUEING_CYCLES * len(actions))
        for action, event in zip((first, *actions), events, strict=True):
            action.issue(self.caller_stream, False)
            event.record(self.caller_stream)
        self.wait_for_caller_stream()
        return [later.seconds_since(earlier) for earlier, later in itertools.pairwise(events)]

    def wait_for_caller_stream(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()


_idle: dict[tuple[int | None, int], list[ExecutionContext]] = {}


def lease(index: int | None) -> ExecutionContext:
    """Work on one stream runs in order, so its context is free again as soon as that work is queued."""
    stream = 0 if index is None else torch_cuda.current_raw_stream(index)
    try:
        return _idle[index, stream].pop()
    except LookupError:
        return ExecutionContext() if index is None else CudaExecutionContext(index, stream)


def release(context: ExecutionContext) -> None:
    _idle.setdefault((context.device.index, context.caller_stream), []).append(context)


def drop_idle_arenas() -> None:
    for contexts in list(_idle.values()):
        taken = [contexts.pop() for _ in range(len(contexts))]
        for context in taken:
            context.drop_arena()
        contexts += taken
