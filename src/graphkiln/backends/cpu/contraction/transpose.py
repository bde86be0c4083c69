"""The routine that transposes an operand into a packed panel, one square of registers at a time."""

from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.access import Address
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Register
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType


@dataclass(frozen=True)
class Transpose:
    """`target[step, row] = source[row, step]` in words, for up to one vector's worth of rows.

    Arguments: source, target, then the source's row stride and the target's in bytes, the rows and the depth. It writes
    whole square blocks, so the target needs padding in both directions.
    """

    dtype: DType
    word: DType

    @property
    def name(self) -> str:
        return f"transpose_{self.dtype.value}_{self.word.bits}"

    def text(self, cpu: Cpu) -> str:
        function, dtype = LlvmFunction(self.name, cpu), self.dtype
        source, target = function.pointer_parameter(), function.pointer_parameter()
        source_stride, target_stride, rows, depth = (function.integer_parameter() for _ in range(4))
        lanes, terms = cpu.lanes(self.word), cpu.lanes(dtype)
        starts = [source.offset((rows - 1).intrinsic("smin", row) * source_stride, DType.U8) for row in range(lanes)]

        def block(k: Register, mask: Register | None) -> None:
            pointers = [start.offset(k, dtype) for start in starts]
            vectors = [Address(pointer, dtype, terms).load(mask).reinterpreted(self.word) for pointer in pointers]
            for offset, vector in enumerate(transposed(vectors)):
                step = (k >> (terms // lanes).bit_length() - 1) + offset
                target.offset(step * target_stride, DType.U8).store(vector)
            for pointer in pointers:
                pointer.offset(source_stride * lanes, DType.U8).prefetch(for_writing=False)

        whole = depth & -terms
        with function.loop(0, whole, terms) as k:
            block(k, None)
        with function.when(whole < depth):
            block(whole, function.vector(range(terms), DType.I32) < (depth - whole).convert("trunc", DType.I32))
        return function.module_text()


def transposed(vectors: list[Register]) -> list[Register]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    lanes = len(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        vectors = [vectors[row & ~bit].shuffle(vectors[row | bit], high if row & bit else low) for row in range(lanes)]
    return vectors
