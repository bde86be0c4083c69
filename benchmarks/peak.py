"""Measures the machine's float32 limit, with nothing but independent multiply-adds on every core."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding as llvm

CHAINS = 12  # Enough to hide the latency of two FMA units, and few enough for AVX2's registers.
ROUNDS = 20_000_000


def _source(lanes: int) -> str:
    vector = f"<{lanes} x float>"
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    chains = range(CHAINS)
    return "\n".join(
        [
            f"declare {fma}({vector}, {vector}, {vector})",
            f'define void @spin(ptr %data) "min-legal-vector-width"="{32 * lanes}" {{',
            "entry:",
            *(f"%in{c} = load volatile {vector}, ptr %data, align 4" for c in (*chains, "factor")),
            "br label %loop",
            "loop:",
            "%round = phi i64 [0, %entry], [%following, %loop]",
            *(f"%old{c} = phi {vector} [%in{c}, %entry], [%new{c}, %loop]" for c in chains),
            *(f"%new{c} = call {fma}({vector} %infactor, {vector} %infactor, {vector} %old{c})" for c in chains),
            "%following = add i64 %round, 1",
            f"%finished = icmp eq i64 %following, {ROUNDS}",
            "br i1 %finished, label %exit, label %loop",
            "exit:",
            *(f"store volatile {vector} %new{c}, ptr %data, align 4" for c in chains),
            "ret void }",
        ]
    )


def peak_flops(threads: int) -> float:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features.flatten())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(lanes)), machine)
    engine.finalize_object()
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))

    def seconds(pool: ThreadPoolExecutor) -> float:
        start = time.perf_counter()
        list(pool.map(spin, [(ctypes.c_float * lanes)() for _ in range(threads)]))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        return 2 * lanes * CHAINS * ROUNDS * threads / min(seconds(pool) for _ in range(10))
