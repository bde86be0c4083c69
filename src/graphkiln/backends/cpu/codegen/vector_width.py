"""Chooses the vectorisation factor of a tiled loop."""

import math

from graphkiln.backends.cpu.codegen.indexing import Lanes, is_multiple
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType
from graphkiln.ir.symbolic import Size, hint_of
from graphkiln.tile.program import Range, Reduction, Value, divisors_of, free_indices

_SHORTEST_RUN = 4
_LONG_ROW = 256
_SHORT_BODY = 12
_LONG_BODY = 100


def choose_lanes(cpu: Cpu, over: Range, values: list[Value], stored_at: list[Size], accumulators: int) -> Lanes:
    """A multiple of the register width lets LLVM interleave independent chains, which hides their latency."""
    if not over.tiled:
        return Lanes(over, 1)
    if any(isinstance(value, Reduction) and over.symbol in free_indices(value.over.stop) for value in values):
        return Lanes(over, 1)  # Each lane would need a loop of its own length.
    native = cpu.lanes(DType.F64 if any(value.dtype is DType.F64 for value in values) else DType.F32)
    cost = sum(value.cost for value in values)
    factor = 4 if cost <= _SHORT_BODY and 0 < accumulators <= 2 else 2 if cost <= _LONG_BODY else 1
    if over.stop == 4 * native and cost <= 2 * _SHORT_BODY:
        factor = 4  # One trip then covers a GEMM's panel.
    positions = [*stored_at, *(position for value in values for position in value.positions)]
    divisors = divisors_of(over.symbol, positions)
    straddled = [divisor for divisor in divisors if isinstance(divisor, int) and divisor % native]
    run = math.gcd(*straddled)
    if run >= _SHORTEST_RUN and is_multiple(over.stop, run):
        return Lanes(over, min(native, 1 << (run - 1).bit_length()), run)
    length, lanes = Lanes(over, 1).length, native * factor
    # Wide tails are slow and long, and a wide vector that straddles a division becomes a gather.
    must_fit = divisors if accumulators and hint_of(length) >= _LONG_ROW else [over.stop, *divisors]
    while lanes > native and (lanes > hint_of(length) or not all(is_multiple(size, lanes) for size in must_fit)):
        lanes //= 2
    while isinstance(length, int) and lanes >= 2 * max(length, 1):
        lanes //= 2
    return Lanes(over, lanes)
