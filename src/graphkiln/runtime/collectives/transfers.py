"""The communication thread and the collectives that it runs. It keeps their order, so all ranks see one sequence."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from graphkiln.compat import process_groups
from graphkiln.compat.system import unbind_thread

Result = TypeVar("Result")
_GATHERED_BYTES = 4 << 20
_ABORT_SECONDS, _LONGEST_POLL_SECONDS = 10, 1e-3


def name_of(group: Any) -> str:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("There is no process group yet. Call torch.distributed.init_process_group first.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a group that this rank is in, such as dist.group.WORLD, not {group!r}")
    return str(group.group_name)


def group_named(name: str) -> Any:
    return process_groups.resolve(name)


@functools.cache
def _thread_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "graphkiln-collectives", unbind_thread)


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def submit(job: Callable[[], Result], device: torch.device) -> Future[Result]:
    """On a GPU the job has a stream of its own, which first waits for all that the caller has queued."""
    thread = _thread_of(os.getpid())
    if device.type != "cuda":
        return thread.submit(job)
    stream, queued = _stream_on(device), torch.cuda.current_stream(device).record_event()

    def on_own_stream() -> Result:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            stream.wait_event(queued)
            return job()

    return thread.submit(on_own_stream)


def settle() -> None:
    """Returns once no job is left that could touch the caller's memory."""
    _thread_of(os.getpid()).submit(int).result()


def wait_for(group: Any, device: torch.device) -> None:
    """Returns when the collectives that this thread has queued on a GPU are done.

    At the group's timeout NCCL's watchdog would kill the process, so this aborts the group and raises just before.
    """
    if device.type != "cuda":
        return
    done, start = torch.cuda.current_stream(device).record_event(), time.monotonic()
    timeout = process_groups.timeout_seconds(group, device)
    while not done.query():
        if (waited := time.monotonic() - start) > max(timeout - _ABORT_SECONDS, timeout / 2):
            group.abort()
            raise RuntimeError(f"a collective has not ended after {waited:.0f} s, and the timeout is {timeout:g} s")
        time.sleep(min(waited / 16, _LONGEST_POLL_SECONDS))


def _all_gather(group: Any, source: torch.Tensor, target: torch.Tensor) -> None:
    if source.is_cuda:
        process_groups.all_gather_into(group, target, source).wait()
        return
    # Gloo gathers into a buffer of its own, which must not cost the memory that sharding saves.
    rows, length = target.view(group.size(), len(source)), _GATHERED_BYTES // group.size()
    for part, parts in zip(source.split(length), rows.split(length, 1), strict=True):
        dist.all_gather(list(parts), part, group)


class Transfer(NamedTuple):
    """One collective on flat, dense tensors. Those that work in place have `source` as their `target`."""

    kind: str  # the name of the IR's op
    group: str
    source: torch.Tensor
    target: torch.Tensor
    detail: Any = None  # the combiner, or the rank that broadcasts
    sizes: Sequence[int] = ()  # as `start_sizes` gives them
    counts: torch.Tensor | None = None  # of an all-to-all

    def __str__(self) -> str:
        """All that the ranks must agree on."""
        amount = f"rows of {self.sizes[0]}" if self.kind == "all_to_all" else self.source.numel()
        detail = "" if self.detail is None else f" ({self.detail})"
        return f"{self.kind}{detail} of {amount} {str(self.source.dtype).removeprefix('torch.')}"

    def run(self) -> None:
        group, source, target = group_named(self.group), self.source, self.target
        match self.kind:
            case "all_reduce":
                dist.all_reduce(source, self._combiner(), group)
            case "broadcast_from":
                dist.broadcast(source.view(torch.uint8), group=group, group_src=self.detail)
            case "all_gather":
                _all_gather(group, source.view(torch.uint8), target.view(torch.uint8))
            case "reduce_scatter":
                # Each member is cut on its own, so that it can lie in one piece.
                options, pieces = dist.ReduceScatterOptions(), [size // group.size() for size in self.sizes]
                options.reduceOp = self._combiner()
                group.reduce_scatter_tensor_coalesced(target.split(pieces), source.split(self.sizes), options).wait()
            case _:
                assert self.counts is not None
                sent, received = (self.counts.view(2, -1) * self.sizes[0]).tolist()
                dist.all_to_all_single(target, source, received, sent, group)
        wait_for(group, source.device)

    def _combiner(self) -> Any:
        return getattr(dist.ReduceOp, self.detail.upper())
