"""Gives back the memory that compiling took, which would otherwise stay resident throughout training."""

import ctypes
import gc
import mmap
from pathlib import Path

from graphkiln.ir import symbolic

_MAPS = Path("/proc/self/maps")


def release_compiler_memory() -> None:
    symbolic.clear_caches()
    gc.collect(1)  # Only the young generations: the rest is mostly PyTorch's, and slow to walk.
    if not _MAPS.exists():
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    for line in _MAPS.read_bytes().splitlines():
        # LLVM's own code is never written to, so the next compilation just maps it in again.
        if b"libllvmlite" in line and b" r-xp " in line:
            start, stop = (int(each, 16) for each in line.split()[0].split(b"-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
