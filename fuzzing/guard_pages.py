"""Allocates memory between guard pages, so that an out-of-bounds access kills the process."""

import ctypes
import mmap
from contextlib import contextmanager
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
    from graphkiln.frontends.torch.tracing import executable

    def output(shape, strides, dtype, device):
        return guarded_tensor(shape, strides, dtype, at_end)

    def mapping(size):
        memory = guarded_bytes(size)
        memory[:] = 0
        return memoryview(memory)

    def lease(*sizes, lease=workspaces.WorkspacePool.lease):
        workspace = lease(*sizes)
        workspace.arena[:] = POISON
        return workspace

    with (
        mock.patch.object(executable, "_empty_strided", output),
        mock.patch.object(workspaces, "_map", mapping),
        mock.patch.object(workspaces.WorkspacePool, "lease", lease),
    ):
        yield
