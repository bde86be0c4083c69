"""Exact sums of 8-bit products, a 32-bit word of the left operand at a time. Nothing here saturates."""

from graphkiln.codegen.cpu.emitter import Pointer, Register, llvm_type
from graphkiln.codegen.cpu.host import Cpu
from graphkiln.ir.dtypes import DType


def _dot_instruction(cpu: Cpu) -> str | None:
    """The intrinsic that adds four products of bytes to each lane."""
    if cpu.has("avx512vnni") or (cpu.has("avxvnni") and cpu.vector_bytes == 32):
        return f"llvm.x86.avx512.vpdpbusd.{8 * cpu.vector_bytes}"
    return "llvm.aarch64.neon.sdot.v4i32.v16i8" if cpu.has("dotprod") else None


def left_dtype(cpu: Cpu) -> DType:
    """The right operand is always int8. Without a dot instruction, only 16-bit products add up exactly."""
    return DType.I16 if not _dot_instruction(cpu) else DType.U8 if cpu.is_x86 else DType.I8


def _as_vector(x: Register, dtype: DType) -> Register:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.function.emit(f"bitcast {x} to {llvm_type(dtype, lanes)}", dtype, lanes)


def load_left(start: Pointer, dtype: DType, lanes: int) -> Register:
    """One word, repeated for each lane."""
    return _as_vector(start.load(DType.I32).splat(lanes), dtype)


def load_right(start: Pointer, left: DType, lanes: int) -> Register:
    loaded = start.load(DType.I8, lanes * 4 // left.itemsize)
    return loaded.convert("sext", left) if left is DType.I16 else loaded


def multiply_add(left: Register, right: Register, total: Register) -> Register:
    function, group = total.function, left.lanes // total.lanes
    if group == 4 and (name := _dot_instruction(function.cpu)):
        return function.call(name, [total, left, right], DType.I32, total.lanes)
    # LLVM knows this pattern as pmaddwd.
    wide = left.convert("sext" if left.dtype.is_signed_integer else "zext", DType.I32)
    products = wide * right.convert("sext", DType.I32)
    first, *others = (products.shuffle(products, range(start, left.lanes, group)) for start in range(group))
    total += sum(others, first)
    if function.cpu.is_x86 and function.cpu.has("avx2") and total.lanes == 8:
        # Left alone, LLVM regroups the sums of several steps, and spills them.
        function.statement(f'call void asm sideeffect "", "x"({total})')
    return total
