"""Calls to the C library, a lane at a time, for the arguments that vector code does not cover."""

from graphkiln.backends.cpu.codegen.emitter import Register, Variable
from graphkiln.ir.dtypes import DType


def call_per_lane(name: str, *operands: Register) -> Register:
    """`name` is that of the float64 function."""
    first = operands[0]
    function, dtype = first.function, first.dtype
    symbol = f"{name}f" if dtype is DType.F32 else name
    if first.lanes == 1:
        return function.call(symbol, operands, dtype)
    slots = [function.allocate(first.type) for _ in operands]
    for slot, operand in zip(slots, operands, strict=True):
        slot.store(operand)
    with function.loop(0, first.lanes) as lane:
        cells = [slot.offset(lane, dtype) for slot in slots]
        cells[0].store(function.call(symbol, [cell.load(dtype) for cell in cells], dtype))
    return slots[0].load(dtype, first.lanes)


def call_where(needed: Register, otherwise: Register, name: str, *operands: Register) -> Register:
    """Other lanes keep `otherwise`, so that no result depends on its neighbours."""
    result = Variable(otherwise)
    with needed.function.when(needed.any()):
        result.set(needed.select(call_per_lane(name, *operands), otherwise))
    return result.get()
