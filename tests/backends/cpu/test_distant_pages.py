"""Code links wherever the kernel finds room for it. Large libraries, such as CUDA's, leave gaps gigabytes apart."""

import ctypes
import mmap
import sys

import pytest
from table_kernels import holds_in_forked_child

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.host import host_cpu

SCALE = """
@factor = private constant i64 7
declare i64 @labs(i64)
define i64 @scale(i64 %x) nounwind {
  %factor = load volatile i64, ptr @factor
  %size = call i64 @labs(i64 %x) nobuiltin
  %product = mul i64 %factor, %size
  ret i64 %product
}
"""
TWICE = """
declare i64 @scale(i64)
define i64 @twice(i64 %x) nounwind {
  %once = call i64 @scale(i64 %x)
  %twice = call i64 @scale(i64 %once)
  ret i64 %twice
}
"""


def leave_free_pages_far_above_the_rest(count):
    """Linux takes the highest gap that fits."""
    libc, span = ctypes.CDLL(None), 5 << 30
    libc.mmap.restype = ctypes.c_ssize_t

    def reserve(size):
        return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))

    start = reserve(span)
    while reserve(mmap.PAGESIZE) > start:
        pass
    libc.munmap(ctypes.c_void_p(start + span - count * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE))


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux's order of mappings")
@pytest.mark.parametrize("free_pages", [1, 2, 3])
def test_code_reaches_its_constants_and_callees(free_pages):
    objects = {"scale": assemble(SCALE, host_cpu()), "twice": assemble(TWICE, host_cpu())}

    def links():
        leave_free_pages_far_above_the_rest(free_pages)
        library = Library(objects)
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("twice"))(-2) == 98

    assert holds_in_forked_child(links)
