"""Gives back the memory that compiling took, which would otherwise stay resident throughout training."""

import ctypes
import gc

from graphkiln.ir import symbolic


def release_compiler_memory() -> None:
    symbolic.clear_caches()
    gc.collect(1)  # Only the young generations: the rest is mostly PyTorch's, and slow to walk.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
