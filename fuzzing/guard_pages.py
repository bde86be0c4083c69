"""Allocates memory between guard pages, so that an out-of-bounds access kills the process."""

import ctypes
import mmap
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

POISON = 0xFF  # NaN in every float, and -1 in every signed integer.
_protect = ctypes.CDLL(None).mprotect


def guarded_bytes(count, at_end=True):
    """Poisoned bytes that touch the page after them, or else the page before."""
    size = count + -count % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert _protect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    usable = memory[mmap.PAGESIZE : mmap.PAGESIZE + size]
    usable[:] = POISON
    return usable[size - count :] if at_end else usable[:count]


def guarded_tensor(shape, strides, dtype, at_end=True):
    import torch

    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.from_numpy(guarded_bytes(span * dtype.itemsize, at_end)).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


@contextmanager
def guarded_programs(at_end):
    """Gives compiled programs guarded and poisoned outputs and workspaces."""
    from graphkiln.backends.cpu.executor import workspace as workspaces
    from graphkiln.frontends.torch.tracing.executable import Binding

    def output(allocate):
        usual = allocate()
        return guarded_tensor(usual.shape, usual.stride(), usual.dtype, at_end)

    def guarded(allocators):
        return allocators and [partial(output, allocate) for allocate in allocators]

    def run(binding, *arguments, run=Binding.run):
        """A binding outlives this context, so its allocators are replaced for one call only."""
        fixed, late = binding._allocators, binding._allocators_at
        with mock.patch.multiple(binding, _allocators=guarded(fixed), _allocators_at=lambda at: guarded(late(at))):
            return run(binding, *arguments)

    def mapping(size):
        memory = guarded_bytes(size)
        memory[:] = 0
        return memoryview(memory)

    def lease(*sizes, lease=workspaces.WorkspacePool.lease):
        workspace = lease(*sizes)
        workspace.arena[:] = POISON
        return workspace

    with (
        mock.patch.object(Binding, "run", run),
        mock.patch.object(workspaces, "_map", mapping),
        mock.patch.object(workspaces.WorkspacePool, "lease", lease),
    ):
        yield
