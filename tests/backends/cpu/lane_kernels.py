"""Compiles a function of registers into a loop over arrays."""

import ctypes

import numpy as np

from graphkiln.backends.cpu.codegen import elementwise
from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.executor.loader import Library
from graphkiln.backends.cpu.host import Cpu, host_cpu
from graphkiln.ir.dtypes import DType

HOST = host_cpu()
SSE2 = Cpu("x86_64-unknown-linux-gnu", "x86-64", "+sse2")  # It has no FMA, no F16C and no rounding.
AVX512 = Cpu(SSE2.triple, "icelake-server", "+avx2,+f16c,+avx512f")
NEON = Cpu("aarch64-unknown-linux-gnu", "generic", "+neon")
RUNNABLE = {"host": HOST} | ({"sse2": Cpu(HOST.triple, SSE2.name, SSE2.features)} if HOST.is_x86 else {})


def applying(ops):
    return lambda *operands: {op: elementwise.apply(op, operands) for op in ops}


def build(body, dtypes, lanes, cpu):
    """`body` maps registers to a dict of registers. Gives the object code and each result's dtype."""
    function = LlvmFunction("kernel", cpu)
    count = function.integer_parameter()
    with function.loop(0, count, lanes) as index:
        operands = []
        for dtype in dtypes:
            held = function.pointer_parameter().offset(index, dtype).load(_stored(dtype), lanes)
            operands.append(held.convert("trunc", dtype) if dtype is DType.BOOL else held)
        results = body(*operands)
        for result in results.values():
            held = result.convert("zext", DType.U8) if result.dtype is DType.BOOL else result
            function.pointer_parameter().offset(index, result.dtype).store(held)
    return assemble(function.module_text(), cpu), {name: result.dtype for name, result in results.items()}


def compile_loop(body, dtypes, lanes=8, cpu=HOST):
    code, result_types = build(body, dtypes, lanes, cpu)
    library = Library({"kernel": code})
    pointers = [ctypes.c_void_p] * (len(dtypes) + len(result_types))

    def call(*arrays):
        count = len(arrays[0])
        padded = count + -count % lanes
        inputs = [np.resize(array, padded) for array in arrays]
        outputs = {name: np.empty(padded, dtype.numpy) for name, dtype in result_types.items()}
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, *pointers)(library.address("kernel"))
        kernel(padded, *(array.ctypes.data for array in (*inputs, *outputs.values())))
        return {name: output[:count] for name, output in outputs.items()}

    return call


def run(body, *arrays, lanes=8, cpu=HOST):
    return compile_loop(body, [DType(array.dtype.name) for array in arrays], lanes, cpu)(*arrays)


def special_values(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        sizes = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, dtype.highest - 1, dtype.highest]
        values = [dtype.lowest, *sizes, *(-size for size in sizes)]
        return np.array([dtype.scalar(value) for value in values], dtype.numpy)
    info = np.finfo(dtype.numpy)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, whole + 1, 2 * whole]
    sizes = np.array([*sizes, info.max, np.inf, np.nan], dtype.numpy)
    return np.concatenate([sizes, -sizes])


def random_bits(dtype, count, seed=0):
    """Floats of every exponent are equally likely."""
    raw = np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, dtype=np.uint8)
    return raw > 127 if dtype is DType.BOOL else raw.view(dtype.numpy)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_identical(actual, expected, label):
    """Tells the two zeros apart, and takes all NaNs as one."""
    assert actual.dtype == expected.dtype, label
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | ((actual != actual) & (expected != expected))
    assert same.all(), f"{label} at {np.flatnonzero(~same)[:5]}: {actual[~same][:5]}, not {expected[~same][:5]}"


def _stored(dtype):
    return DType.U8 if dtype is DType.BOOL else dtype
