import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import table_kernels as kernels
from llvmlite.binding import ffi
from table_kernels import holds_in_forked_child, module_text

from graphkiln.backends.cpu.codegen.assembler import assemble, assemble_all
from graphkiln.backends.cpu.executor import loader
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.host import host_cpu
from graphkiln.ir.dtypes import DType


def inner(function, arguments, first, stop):
    arguments[0] = function.call("labs", [first], DType.I64) * stop


def outer(function, arguments, first, stop):
    function.call_void("inner", [arguments.start, first, stop + 1])


def link(*bodies):
    objects = assemble_all([module_text(body) for body in bodies], host_cpu(), threads=2)
    return Library({body.__name__: code for body, code in zip(bodies, objects, strict=True)})


def result_of(library, name):
    cell = ctypes.c_int64()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    signature(library.address(name))(ctypes.byref(cell), -3, 4)
    return cell.value


def is_executable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if address in range(*(int(bound, 16) for bound in span.split("-"))):
            return "x" in permissions
    return False


def test_parallel_builds_equal_serial_ones():
    texts = [module_text(body) for body in (inner, outer, kernels.mix, kernels.meet)]
    assert assemble_all(texts * 5, host_cpu(), 4) == [assemble(text, host_cpu()) for text in texts] * 5
    assert assemble_all([], host_cpu(), 4) == []


def test_builds_emit_at_the_same_time(monkeypatch):
    wrapper, both_inside = ffi.lib.LLVMPY_TargetMachineEmitToMemory, threading.Barrier(2, timeout=60)
    emit = wrapper._cfn

    def emit_together(*arguments):
        both_inside.wait()
        return emit(*arguments)

    monkeypatch.setattr(wrapper, "_cfn", emit_together)
    assert result_of(link(outer, inner), "outer") == 15


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("text", ["nonsense", "define void @f() {\n%a = add i8 %a, 1\nret void\n}"])
def test_a_failed_build_raises(threads, text):
    with pytest.raises(RuntimeError):
        assemble_all([module_text(inner), text, module_text(outer)], host_cpu(), threads)


def test_libraries_keep_equal_names_apart():
    first, second = link(outer, inner), link(inner, outer)
    assert first.address("inner") != second.address("inner")
    del first
    assert result_of(second, "outer") == 15


def test_a_missing_function_raises():
    with pytest.raises(RuntimeError, match="outer"):
        link(outer)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_dropped_library_is_unmapped():
    library = link(inner)
    address = library.address("inner")
    assert is_executable(address)
    del library
    assert not is_executable(address)


def test_a_child_forked_during_builds_can_build_and_unload():
    inherited, finished = [link(outer, inner)], threading.Event()

    def build_until_finished():
        while not finished.wait(0.001):
            link(outer, inner)

    def works():
        return result_of(inherited.pop(), "outer") == result_of(link(outer, inner), "outer") == 15

    with ThreadPoolExecutor(1) as executor:
        builds = executor.submit(build_until_finished)
        results = [holds_in_forked_child(works) for _ in range(4)]
        finished.set()
    builds.result()
    assert all(results)


def test_runtime_functions_come_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    emitted = []

    def emit(function):
        emitted.append(function.name)

    addresses = {loader.runtime_function.__wrapped__(emit) for _ in range(2)}
    assert len(addresses) == 2
    assert len(emitted) == 1
