"""Microkernels as data: the types, register tile and instruction of a contraction's inner loop.

One step of a microkernel multiplies a `group` of consecutive terms of the sum, which packed operands store side by
side as one word. Every instruction has a portable model with the same layout, so any host can test any layout.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from graphkiln.backends.cpu.codegen import casts
from graphkiln.backends.cpu.codegen.emitter import Pointer, Register
from graphkiln.backends.cpu.host import Cpu
from graphkiln.ir.dtypes import DType

_TILE_ROWS = 6
_INDEPENDENT_SUMS = 8  # Two multiply-adds start in each cycle, and take four.
_WORDS = {2: DType.U16, 4: DType.U32, 8: DType.U64}


class Engine(Enum):
    """What one instruction adds a group of products to."""

    VECTOR = auto()  # each lane of a register, which holds some columns of one row
    PAIRS = auto()  # a register of two rows by two columns
    AMX = auto()  # a tile of 16 rows by 16 columns, and for 16 steps at once


class DotInstruction(NamedTuple):
    name: str
    left: DType
    right: DType
    group: int
    intrinsic: str | None  # `{bits}` is the vector's width. With None, LLVM finds the instruction in the model.
    suits: Callable[[Cpu], bool]  # The CPU has it, and it is quicker there than widening.
    engine: Engine = Engine.VECTOR


def _has_vnni(cpu: Cpu) -> bool:
    return cpu.has("avx512vnni") or (cpu.has("avxvnni") and cpu.vector_bytes == 32)


def _has_quick(feature: str) -> Callable[[Cpu], bool]:
    """Apple's cores run these no faster than their plainer instructions."""
    return lambda cpu: cpu.has(feature) and not cpu.name.startswith("apple")


# For each pair of operand types, the first that suits a CPU is its quickest.
DOT_INSTRUCTIONS = (
    DotInstruction(
        "tdpbf16ps", DType.BF16, DType.BF16, 2, "llvm.x86.tdpbf16ps", lambda cpu: cpu.has("amx-bf16"), Engine.AMX
    ),
    DotInstruction("tdpbusd", DType.U8, DType.I8, 4, "llvm.x86.tdpbusd", lambda cpu: cpu.has("amx-int8"), Engine.AMX),
    # Only AMD's, which alone have SSE4a, run it faster than float32.
    DotInstruction(
        "vdpbf16ps",
        DType.BF16,
        DType.BF16,
        2,
        "llvm.x86.avx512bf16.dpbf16ps.{bits}",
        lambda cpu: cpu.has("avx512bf16") and cpu.has("sse4a"),
    ),
    DotInstruction("bfmmla", DType.BF16, DType.BF16, 4, "llvm.aarch64.neon.bfmmla", _has_quick("bf16"), Engine.PAIRS),
    DotInstruction("vpdpbusd", DType.U8, DType.I8, 4, "llvm.x86.avx512.vpdpbusd.{bits}", _has_vnni),
    DotInstruction("vpdpbusd", DType.I8, DType.U8, 4, "llvm.x86.avx512.vpdpbusd.{bits}", _has_vnni),
    DotInstruction(
        "smmla", DType.I8, DType.I8, 8, "llvm.aarch64.neon.smmla.v4i32.v16i8", _has_quick("i8mm"), Engine.PAIRS
    ),
    DotInstruction("sdot", DType.I8, DType.I8, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", lambda cpu: cpu.has("dotprod")),
    # Without a dot instruction, only 16-bit products add up exactly.
    DotInstruction("pmaddwd", DType.I16, DType.I8, 2, None, lambda cpu: True),
)


@dataclass(frozen=True)
class Microkernel:
    """`rows` by `vectors` accumulators of type `total`, each of `lanes` columns."""

    left: DType
    right: DType  # If it is narrower than `left`, it is widened in registers.
    total: DType
    lanes: int
    vectors: int
    rows: int = _TILE_ROWS
    group: int = 1
    intrinsic: str | None = None
    engine: Engine = Engine.VECTOR
    nibbles: bool = False  # Each byte of the right operand holds a 4-bit number of two consecutive steps.

    @property
    def name(self) -> str:
        return f"{self.left.value}_{self.right.value}_{self.engine.name.lower()}{self.group}{'_nibbles' * self.nibbles}"

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def slots(self) -> int:
        """A packed step of the left operand is padded to a power of two."""
        return 1 << (self.rows - 1).bit_length()

    @property
    def step_bytes(self) -> int:
        """What one step reads from a panel of the right operand."""
        return self.columns * self.group * self.right.itemsize >> self.nibbles

    @property
    def multiply_adds_per_cycle(self) -> int:
        return (16 if self.engine is Engine.AMX else 2) * self.lanes * self.group

    @property
    def prefetches(self) -> int:
        """Listed cache lines for each unrolled group of steps. A quicker instruction needs its data sooner."""
        return min(self.group, 2)

    def word(self, dtype: DType) -> DType:
        """The type that holds one group of an operand's terms."""
        return dtype if self.group == 1 else _WORDS[self.group * dtype.itemsize]

    def panels_together(self, rows: int) -> int:
        """Too few accumulators would wait on each other, so a low tile takes several prepacked panels at once."""
        return 1 if self.engine is Engine.AMX else max(_INDEPENDENT_SUMS // (rows * self.vectors), 1)

    def modelled(self) -> "Microkernel":
        return replace(self, intrinsic=None)

    def load_left(self, start: Pointer, terms: Register | None = None) -> Register:
        """One word, repeated for each lane. With `terms`, only that many are read, and the others are zero."""
        if terms is None:
            word = start.load(self.word(self.left))
        else:
            whole, part = self.word(self.left), _WORDS.get(self.left.itemsize, DType.U8)
            word = start.load(part).convert("zext", whole)
            for term in range(1, self.group - 1):
                bits = start.offset((terms - 1).intrinsic("smin", term), part).load(part).convert("zext", whole)
                word |= (terms > term).select(bits << term * part.bits, 0)
        return word.splat(self.lanes).reinterpreted(self.left)

    def load_right(self, start: Pointer, terms: Register | None = None, is_odd: bool = False) -> Register:
        """One word for each lane. With `terms`, the later ones of each word are zero, whatever the memory holds."""
        loaded = start.load(self.right, self.lanes * self.group)
        if self.nibbles:
            loaded = loaded.binary("lshr", 4) if is_odd else loaded & 15
        if terms is not None and self.right.is_float:
            places = start.function.vector([*range(self.group)] * self.lanes, DType.I32)
            loaded = (places < casts.cast(terms, DType.I32)).select(loaded, 0)
        return casts.cast(loaded, self.left) if self.right.itemsize < self.left.itemsize else loaded

    def multiply_add(self, left: Register, right: Register, total: Register) -> Register:
        function = total.function
        if self.intrinsic:
            operands = (right, left) if right.dtype is DType.U8 else (left, right)
            return function.call(self.intrinsic, [total, *map(_as_argument, operands)], total.dtype, total.lanes)
        if self.group == 1:
            return left.fma(right, total)
        if self.engine is Engine.PAIRS:
            rows, columns = (
                [word * self.group + term for word in words for term in range(self.group)]
                for words in ((0, 0, 1, 1), (0, 1, 0, 1))
            )
            left, right = left.shuffle(left, rows), right.shuffle(right, columns)
        # LLVM knows this pattern as pmaddwd.
        products = casts.cast(left, self.total) * casts.cast(right, self.total)
        first, *others = (products.shuffle(products, range(term, left.lanes, self.group)) for term in range(self.group))
        total += sum(others, first)
        if function.cpu.is_x86 and function.cpu.has("avx2") and total.lanes == 8:
            # Left alone, LLVM regroups the sums of several steps, and spills them.
            function.statement(f'call void asm sideeffect "", "x"({total})')
        return total

    def floats_in(self, start: Pointer, dtype: DType, words: int) -> list[Register]:
        """The terms in some words of a floating-point operand, widened, in any order."""
        if self.group == 1:
            return [casts.cast(start.load(dtype, words), self.total)]
        pairs = start.load(DType.U32, words * self.group // 2)
        return [(pairs << 16).bitcast(DType.F32), (pairs & 0xFFFF0000).bitcast(DType.F32)]


def _as_argument(x: Register) -> object:
    """Elsewhere bfloat16 travels as its bits."""
    if x.dtype is not DType.BF16:
        return x
    vector = f"<{x.lanes} x bfloat>"
    return f"{vector} {x.function.instruction(f'bitcast {x} to {vector}')}"


def widening_microkernel(cpu: Cpu, total: DType, right: DType) -> Microkernel:
    """Accumulators, one row of the right operand and a broadcast must all stay in registers."""
    return Microkernel(total, right, total, cpu.lanes(total), (cpu.vector_registers - 1) // (_TILE_ROWS + 1))


def choose_microkernel(
    cpu: Cpu,
    left: DType,
    right: DType,
    total: DType,
    *,
    prepacked: bool = False,
    scaled: bool = False,
    nibbles: bool = False,
) -> Microkernel:
    """For operands of these types. Packing converts them to the microkernel's, unless the right one is `prepacked`.

    The caller converts integers to the microkernel's left type. A `scaled` sum is interrupted after each block.
    """

    def fits(dot: DotInstruction) -> bool:
        if dot.right.is_float != total.is_float:
            return False
        if scaled:  # Nibbles are the same numbers, signed or not.
            return dot.engine is Engine.VECTOR and (
                dot.left is left if nibbles else dot.right is right and dot.left is not DType.U8
            )
        return dot.right is right and (dot.left is left or total.is_integer)

    def is_available(dot: DotInstruction) -> bool:
        return dot.name in cpu.modelled if cpu.modelled and dot.intrinsic else dot.suits(cpu)

    widening = widening_microkernel(cpu, total, right if prepacked else total)
    if not (dot := next((dot for dot in DOT_INSTRUCTIONS if fits(dot) and is_available(dot)), None)):
        return widening
    intrinsic = dot.intrinsic.format(bits=8 * cpu.vector_bytes) if dot.intrinsic and not cpu.modelled else None
    stored = dot.right if prepacked or dot.right.itemsize == dot.left.itemsize else dot.left
    shapes = {Engine.PAIRS: (4, 4, _TILE_ROWS), Engine.AMX: (16, 4, 32)}
    lanes, vectors, rows = shapes.get(dot.engine, (widening.lanes, widening.vectors, _TILE_ROWS))
    return Microkernel(dot.left, stored, total, lanes, vectors, rows, dot.group, intrinsic, dot.engine, nibbles)
