"""Loads and stores of vectors: contiguous or scattered, whole or masked."""

from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.emitter import Pointer, Register, type_suffix
from graphkiln.ir.dtypes import DType


@dataclass(frozen=True)
class Address:
    """`lanes` elements from `start` on, or one at each of `offsets` from it."""

    start: Pointer
    dtype: DType
    lanes: int = 1
    offsets: Register | None = None
    stride: Register | None = None  # set if the offsets are its multiples

    @property
    def _stored_dtype(self) -> DType:
        return DType.U8 if self.dtype is DType.BOOL else self.dtype

    def load(self, mask: Register | None = None) -> Register:
        """Gives zero where the mask is false."""
        function, dtype = self.start.function, self._stored_dtype
        if self.stride and not (mask and mask.lanes > 1):
            loaded = self._load_each(self.stride, mask)
        elif self.offsets or (mask and mask.lanes > 1):
            lanes = max(self.lanes, mask.lanes if mask else 1)
            name, pointers = self._masked("load", "gather", lanes)
            arguments = [pointers, self._mask(mask, lanes), function.constant(0, dtype, lanes)]
            loaded = function.call(name, arguments, dtype, lanes)
        elif mask:
            loaded = self._start_or_zeros(mask).load(dtype, self.lanes)
        else:
            loaded = self.start.load(dtype, self.lanes)
        return loaded.differs(0) if self.dtype is DType.BOOL else loaded

    def _start_or_zeros(self, condition: Register) -> Pointer:
        """With one condition for all lanes, reading zeros elsewhere is cheaper than a masked load or a branch."""
        function = self.start.function
        zeros = function.zeros(self.lanes * self.dtype.itemsize)
        return Pointer(function, function.instruction(f"select {condition}, {self.start}, {zeros}"))

    def _load_each(self, stride: Register, condition: Register | None) -> Register:
        """Scalar loads at known distances beat a gather, which needs a vector of addresses."""
        function, dtype = self.start.function, self._stored_dtype
        start = self._start_or_zeros(condition) if condition else self.start
        stride = condition.select(stride, 0) if condition else stride
        vector = Register(function, "poison", dtype, self.lanes)
        for lane in range(self.lanes):
            element = start.offset(stride * lane, dtype).load(dtype)
            vector = function.emit(f"insertelement {vector}, {element}, i32 {lane}", dtype, self.lanes)
        return vector

    def store(self, value: Register, mask: Register | None = None, first: int | None = None) -> None:
        """`first` is given if the mask is known to hold just that many leading lanes."""
        function = self.start.function
        value = (value.convert("zext", DType.U8) if self.dtype is DType.BOOL else value).splat(self.lanes)
        if not self.offsets and not (mask and self.lanes > 1):
            self.start.store(value)
        elif first and not self.offsets and not function.cpu.has("avx512f"):
            self._store_first(value, first)
        else:
            name, pointers = self._masked("store", "scatter", self.lanes)
            if mask and mask.is_constant and not self.offsets:
                # Where LLVM 22 sees that one lane of a register is on, it stores that lane without narrowing it.
                mask = mask | function.opaque_false
            function.call_void(name, [value, pointers, self._mask(mask, self.lanes)])

    def _store_first(self, value: Register, count: int) -> None:
        """Contiguous lanes, in whole pieces. Without AVX-512, a masked store can cost as much as a dozen of them."""
        done = 0
        while done < count:
            length = 1 << (count - done).bit_length() - 1
            piece = value.shuffle(value, range(done, done + length)) if length > 1 else value.lane(done)
            self.start.offset(done, self._stored_dtype).store(piece)
            done += length

    def _mask(self, mask: Register | None, lanes: int) -> Register:
        function = self.start.function
        if mask and not mask.is_constant:
            # LLVM 22 can turn a masked load into a whole one when it finds late that a register's lanes are all off.
            mask |= function.opaque_false
        return (mask or function.constant(True, DType.BOOL)).splat(lanes)

    def _masked(self, contiguous: str, scattered: str, lanes: int) -> tuple[str, str]:
        """The intrinsic's name, and its address argument."""
        suffix, size = type_suffix(self._stored_dtype, lanes), self.dtype.itemsize
        if not self.offsets and self.lanes == lanes:
            return f"llvm.masked.{contiguous}.{suffix}.p0", f"ptr align {size} {self.start.name}"
        offsets = self.offsets or self.start.function.constant(0, DType.I32, lanes)
        pointers = self.start.function.instruction(f"getelementptr i{8 * size}, {self.start}, {offsets}")
        return f"llvm.masked.{scattered}.{suffix}.v{lanes}p0", f"<{lanes} x ptr> align {size} {pointers}"
