"""Pages and mappings."""

import mmap
import os
from contextlib import suppress

from graphkiln.compat.system.c_library import libc

PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = 2 << 20
MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def map_private(nbytes: int) -> mmap.mmap:
    """Zeroed memory that a forked child does not share. A large mapping asks for huge pages."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if nbytes >= 2 * HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # Not every system has huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def trim_heap() -> None:
    """Gives the C allocator's free pages back to the system."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
