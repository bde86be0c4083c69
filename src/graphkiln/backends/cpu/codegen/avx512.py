"""AVX-512 instructions on float32 that LLVM's portable operations do not reach."""

from collections.abc import Callable, Sequence

from graphkiln.backends.cpu.codegen.emitter import Register
from graphkiln.ir.dtypes import DType

_LANES = 16
TABLE_LENGTH = 2 * _LANES
_CURRENT_ROUNDING = "i32 4"


def has_tables_for(x: Register) -> bool:
    cpu = x.function.cpu
    return x.dtype is DType.F32 and cpu.has("avx512f") and cpu.lanes(DType.F32) == _LANES


def applies_to(x: Register) -> bool:
    return has_tables_for(x) and x.lanes % _LANES == 0


def _by_register(instruction: Callable[..., Register], *operands: Register) -> Register:
    if (half := operands[0].lanes // 2) < _LANES:
        return instruction(*operands)
    halves = ([x.shuffle(x, range(first, first + half)) for x in operands] for first in (0, half))
    low, high = (_by_register(instruction, *parts) for parts in halves)
    return low.shuffle(high, range(2 * half))


def truncated(x: Register) -> Register:
    """To int32. It gives the lowest integer for NaN and for all out of range, where LLVM's conversion gives poison."""

    def convert(part: Register) -> Register:
        arguments = [part, x.function.constant(0, DType.I32, _LANES), "i16 -1", _CURRENT_ROUNDING]
        return x.function.call("llvm.x86.avx512.mask.cvttps2dq.512", arguments, DType.I32, _LANES)

    return _by_register(convert, x)


def looked_up(table: Sequence[float], index: Register) -> Register:
    """Reads only the low bits of each index. It takes any number of lanes."""
    if index.lanes < _LANES:
        whole = (
            index.splat(_LANES) if index.lanes == 1 else index.shuffle(index, ([*range(index.lanes)] * _LANES)[:_LANES])
        )
        found = looked_up(table, whole)
        return found.lane(0) if index.lanes == 1 else found.shuffle(found, range(index.lanes))
    low, high = (index.function.vector(table[first : first + _LANES], DType.F32) for first in (0, _LANES))

    def permute(part: Register) -> Register:
        return index.function.call("llvm.x86.avx512.vpermi2var.ps.512", [low, part, high], DType.F32, _LANES)

    return _by_register(permute, index)


def scaled(x: Register, exponent: Register, is_wanted: Register) -> Register:
    """`x * 2**exponent`, rounded once. The other lanes are zero, and cost no time even if they would underflow."""

    def scale(part: Register, power: Register, mask: Register) -> Register:
        bits = x.function.emit(f"bitcast {mask} to i16", DType.U16)
        arguments = [part, power, part.like(0), bits, _CURRENT_ROUNDING]
        return x.function.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, DType.F32, _LANES)

    return _by_register(scale, x, exponent, is_wanted)
