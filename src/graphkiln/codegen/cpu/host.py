"""What code generation needs to know about a CPU."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from graphkiln.ir.dtypes import DType

_SMALL_L2_BYTES = 512 * 1024


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str  # LLVM's form: "+avx2,-avx512f"
    l2_bytes: int = _SMALL_L2_BYTES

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


@cache
def host_cpu() -> Cpu:
    features = llvm.get_host_cpu_features().flatten()
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _l2_bytes())


def _l2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else _SMALL_L2_BYTES
