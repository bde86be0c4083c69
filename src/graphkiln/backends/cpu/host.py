"""What code generation needs to know about a CPU."""

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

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
    features = llvm.get_host_cpu_features().flatten()
    cpu = Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _l2_bytes())
    if cpu.has("amx-tile") and not _may_use_amx():
        cpu = replace(cpu, features=features.replace("+amx", "-amx"))
    if not (limit := os.environ.get("GRAPHKILN_MAX_ISA")):
        return cpu
    if limit not in INSTRUCTION_SETS:
        raise ValueError(f"GRAPHKILN_MAX_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {limit!r}")
    return cpu.limited_to(limit)


def _may_use_amx() -> bool:
    """Linux saves the tile registers only for a process that has asked it to."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0)


def _l2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else _SMALL_L2_BYTES
