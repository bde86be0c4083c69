"""The atomic words through which native threads cooperate, and how they wait for each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register
from graphkiln.ir.dtypes import DType

_SPINS = 256  # About 10 microseconds.
_YIELDS_BEFORE_NAPPING = 4096
_NAP_MICROSECONDS = 50
_FULL_SYSTEM = 15


@dataclass(frozen=True)
class Words:
    """Emits accesses to an array of 64-bit words. The atomic ones are sequentially consistent, unless they say less."""

    start: Pointer

    @staticmethod
    def on_stack(function: LlvmFunction, values: Sequence[Register]) -> "Words":
        words = Words(function.allocate(f"[{len(values)} x i64]"))
        for index, value in enumerate(values):
            words[index] = value
        return words

    @staticmethod
    def at_address(address: Register) -> "Words":
        return Words(Pointer(address.function, address.function.instruction(f"inttoptr {address} to ptr")))

    def address(self) -> Register:
        return self.start.function.emit(f"ptrtoint {self.start} to i64", DType.I64)

    def at(self, index: Register | int) -> Pointer:
        return self.start.offset(index, DType.I64)

    def __getitem__(self, index: Register | int) -> Register:
        return self.at(index).load(DType.I64)

    def __setitem__(self, index: Register | int, value: Register | int) -> None:
        self.at(index).store(self._register(value))

    def observe(self, index: Register | int) -> Register:
        return self.start.function.emit(f"load atomic i64, {self.at(index)} seq_cst, align 8", DType.I64)

    def glimpse(self, index: Register | int) -> Register:
        """Reads in no order with other words. `acquire` must follow before anything relies on the value."""
        return self.start.function.emit(f"load atomic i64, {self.at(index)} monotonic, align 8", DType.I64)

    def publish(self, index: Register | int, value: Register | int) -> None:
        """Whoever reads the value also sees this thread's earlier writes. The thread does not wait for the store."""
        self.start.function.statement(f"store atomic {self._register(value)}, {self.at(index)} release, align 8")

    def raise_to(self, index: Register | int, least: Register | int) -> None:
        self.start.function.instruction(f"atomicrmw max {self.at(index)}, {self._register(least)} seq_cst")

    def add(self, index: Register | int, amount: Register | int) -> Register:
        """Adds atomically, and returns the old value."""
        text = f"atomicrmw add {self.at(index)}, {self._register(amount)} seq_cst"
        return self.start.function.emit(text, DType.I64)

    def replace(self, index: Register | int, old: Register | int, new: Register | int) -> Register:
        """Compares and swaps. Returns whether the word still held `old`."""
        function = self.start.function
        text = f"cmpxchg {self.at(index)}, {self._register(old)}, {self._register(new)} seq_cst seq_cst"
        return function.emit(f"extractvalue {{i64, i1}} {function.instruction(text)}, 1", DType.BOOL)

    def _register(self, value: Register | int) -> Register:
        return value if isinstance(value, Register) else self.start.function.constant(value)


def acquire(function: LlvmFunction) -> None:
    function.statement("fence acquire")


def call_address(address: Register, *arguments: Register | Pointer) -> None:
    callee = Words.at_address(address).start.name
    address.function.statement(f"call void {callee}({', '.join(map(str, arguments))})")


def spin(function: LlvmFunction, is_ready: Callable[[], Register], attempts: Register | int) -> None:
    """Polls, without giving up the core, until `is_ready` or for `attempts` rounds."""
    with _polling(function, is_ready, attempts):
        if function.cpu.is_x86:
            function.call_void("llvm.x86.sse2.pause", [])
        else:  # ARM's `yield` does nothing on most cores, and this takes about as long as `pause`.
            function.call_void("llvm.aarch64.isb", [function.constant(_FULL_SYSTEM, DType.I32)])


def wait_until(function: LlvmFunction, is_ready: Callable[[], Register]) -> None:
    spin_then_yield(function, is_ready, _YIELDS_BEFORE_NAPPING)
    with function.repeat() as ready:
        function.leave_if(is_ready(), ready)
        function.call("usleep", [function.constant(_NAP_MICROSECONDS, DType.I32)], DType.I32)


def spin_then_yield(function: LlvmFunction, is_ready: Callable[[], Register], yields: int) -> None:
    spin(function, is_ready, _SPINS)
    with _polling(function, is_ready, yields):
        function.call("sched_yield", [], DType.I32)


@contextmanager
def _polling(function: LlvmFunction, is_ready: Callable[[], Register], attempts: Register | int) -> Iterator[None]:
    ready = function.new_label()
    with function.loop(0, attempts):
        function.leave_if(is_ready(), ready)
        yield
    function.jump(ready)
    function.begin(ready)
