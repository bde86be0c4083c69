"""What code generation needs to know about a CPU."""

import os
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from graphkiln.compat.system import arm_features, l2_cache_bytes, request_amx
from graphkiln.ir.dtypes import DType

_SMALL_L2_BYTES = 512 * 1024
_AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma"
# LLVM's name and features for each level of x86-64.
INSTRUCTION_SETS = {
    "sse2": ("x86-64", "+sse2"),
    "avx2": ("x86-64-v3", _AVX2),
    "avx512": ("x86-64-v4", f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
}


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str  # LLVM's form: "+avx2,-avx512f"
    l2_bytes: int = _SMALL_L2_BYTES
    modelled: tuple[str, ...] = ()  # dot instructions whose layouts are used, with portable code in their place

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def runs(self, instruction_set: str) -> bool:
        return self.is_x86 and all(self.has(flag[1:]) for flag in INSTRUCTION_SETS[instruction_set][1].split(","))

    def limited_to(self, instruction_set: str) -> "Cpu":
        name, features = INSTRUCTION_SETS[instruction_set]
        return replace(self, name=name, features=features) if self.runs(instruction_set) else self


@cache
def host_cpu() -> Cpu:
    cpu = Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), "", l2_cache_bytes() or _SMALL_L2_BYTES)
    if not (cpu.is_x86 or cpu.is_arm):
        raise NotImplementedError(f"graphkiln generates code for x86-64 and 64-bit ARM, and this is {cpu.triple}.")
    features = llvm.get_host_cpu_features()
    if cpu.is_arm:
        features.update(arm_features())
    elif features.get("amx-tile") and not request_amx():
        features.update({name: False for name in features if name.startswith("amx")})
    cpu = replace(cpu, features=features.flatten())
    if not (limit := os.environ.get("GRAPHKILN_MAX_ISA")):
        return cpu
    if limit not in INSTRUCTION_SETS:
        raise ValueError(f"GRAPHKILN_MAX_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {limit!r}")
    return cpu.limited_to(limit)
