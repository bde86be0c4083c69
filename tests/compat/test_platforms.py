"""macOS and Windows, as far as Linux can stand in for them."""

import struct
from types import SimpleNamespace

import pytest
from differential import tensor
from table_kernels import output_of_script

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.executor import fork_join, profiler, registers, walker
from graphkiln.backends.cpu.host import Cpu
from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.compat.system import macos
from graphkiln.compat.system.topology import useful_cores
from graphkiln.compiler import driver
from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.library.quantized import integer_matmul
from graphkiln.ir.symbolic import symbol

M2 = Cpu("arm64-apple-darwin23.0.0", "apple-m2", "+bf16,+dotprod,+i8mm", 4 << 20)
M2_SYSCTL = {
    "hw.nperflevels": 2,
    "hw.perflevel0.physicalcpu": 4,
    "hw.perflevel1.physicalcpu": 4,
    "hw.perflevel0.l2cachesize": 16 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.optional.arm.FEAT_DotProd": 1,
    "hw.optional.arm.FEAT_BF16": 1,
}
IN_LIBSYSTEM = {
    *("bzero", "memcpy", "memset", "clock_gettime", "sched_yield", "usleep"),
    *(f"pthread_{name}" for name in ("mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast")),
    *(name + suffix for name in ("sin", "cos", "tan", "pow", "fmod") for suffix in ("", "f")),
}


@pytest.mark.parametrize(
    ("values", "cpus", "expected"),
    [
        (M2_SYSCTL, 8, (4, 4 << 20, {"dotprod", "bf16"})),
        ({"hw.physicalcpu": 6, "hw.l2cachesize": 1 << 18}, 12, (6, 1 << 18, set())),
    ],
    ids=["Apple silicon", "Intel"],
)
def test_what_sysctl_tells(monkeypatch, values, cpus, expected):
    def sysctlbyname(name, value, size, new, new_size):
        value.contents.value = values.get(name.decode(), 0)

    monkeypatch.setattr(macos, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    features = {name for name, has in macos.arm_features().items() if has}
    assert (useful_cores(macos.describe_cpus(range(cpus))), macos.l2_cache_bytes(), features) == expected


def external_symbols(code):
    """The defined and the undefined ones of a Mach-O object for ARM, without their leading underscore."""
    magic, cpu_type, _, _, commands = struct.unpack_from("5I", code)
    assert (magic, cpu_type) == (0xFEEDFACF, 0x0100000C)
    found, offset = ([], []), 32
    for _ in range(commands):
        kind, size, symbols, count, strings = struct.unpack_from("5I", code, offset)
        offset += size
        for number in range(count if kind == 2 else 0):
            name, flags = struct.unpack_from("IB", code, symbols + 16 * number)
            if flags & 1:
                found[not flags & 14].append(code[strings + name :].partition(b"\0")[0].decode().removeprefix("_"))
    return found


def test_code_for_apple_silicon_needs_only_its_own_functions_and_the_c_library():
    x, weight = tensor(symbol("n"), 80), tensor(40, 80, dtype=DType.F16)
    pixels, integers = tensor(9, 64, dtype=DType.U8), tensor(64, 20, dtype=DType.I8)
    hidden = ops.contract("mk,nk->mn", ops.elementwise("sin", x), ops.cast(weight, DType.F32))
    results = [ops.cast(ops.reduce("max", hidden, [1]), DType.BF16), integer_matmul(pixels, integers, None, None)]
    target = CpuTarget(M2)
    compiler = target.kernel_compiler()
    with pytest.MonkeyPatch.context() as patch:  # The self-check would run Apple's code here.
        patch.setattr("graphkiln.backends.cpu.target.trusted", lambda routine, cpu: routine)
        plan = driver.plan_graph(Graph([x, weight, pixels, integers], results), target, compiler)
    objects = compiler.assemble(plan.objects)
    assert any("int8_int8_vector4" in name for name in objects)
    for module in (fork_join, profiler, registers, walker):
        for name in (name for name in vars(module) if name.lstrip("_").startswith("emit_")):
            getattr(module, name)(function := LlvmFunction(name.lstrip("_"), M2))
            objects[function.name] = assemble(function.module_text(), M2)
    for name, code in objects.items():
        defined, needed = external_symbols(code)
        assert defined == [name]
        assert set(needed) <= IN_LIBSYSTEM | objects.keys()


def test_a_session_runs_on_what_macos_offers():
    script = """
        import builtins, io, mmap, os, sys
        import llvmlite.binding, numpy as np, onnx.parser

        sys.platform = "darwin"
        del os.sched_getaffinity, os.sched_setaffinity, mmap.MADV_HUGEPAGE
        sys.addaudithook(lambda event, given: event == "open" and str(given[0]).startswith(("/proc", "/sys")) and 1 / 0)
        from graphkiln.compat.system import macos

        macos._sysctl = lambda name: 2 * (name == "hw.physicalcpu")
        import graphkiln

        text = '<ir_version: 8, opset_import: ["" : 18]> g (float[N, N] x) => (float[N, N] y) {y = MatMul(x, x)}'
        session = graphkiln.Session(onnx.parser.parse_model(text).SerializeToString())
        print(set(session(np.ones((300, 300), np.float32)).ravel().tolist()))
    """
    assert output_of_script(script) == "{300.0}"


@pytest.mark.parametrize("use", ["graphkiln.Session", "graphkiln.profile"])
def test_windows_is_sent_to_wsl_at_first_use(use):
    script = f"""
        import ctypes, llvmlite.binding, numpy, os, shutil, subprocess, sys, tempfile, tqdm

        sys.platform = "win32"
        del os.sysconf, os.register_at_fork, os.sched_getaffinity, os.geteuid
        import graphkiln

        try:
            {use}
        except ImportError as error:
            print(error)
    """
    assert "Run it in WSL" in output_of_script(script)
