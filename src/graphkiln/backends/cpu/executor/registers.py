"""A plan's registers on the CPU. They are slots of the workspace, which two small kernels change between launches."""

from collections.abc import Mapping, Sequence

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.executor.atomics import Words
from graphkiln.backends.cpu.executor.loader import runtime_function
from graphkiln.backends.cpu.executor.table import Argument, KernelCall
from graphkiln.backends.cpu.executor.workspace import FIRST_FREE_SLOT, SLOTS_SLOT, ZERO_SLOT
from graphkiln.runtime.plan import Plan


def _emit_store_words(function: LlvmFunction) -> None:
    """Each unit takes two arguments, an address and a word."""
    arguments = Words(function.pointer_parameter())
    with function.loop(function.integer_parameter(), function.integer_parameter()) as unit:
        Words.at_address(arguments[2 * unit])[0] = arguments[2 * unit + 1]


def _emit_copy_words(function: LlvmFunction) -> None:
    """One word for each unit, to the first argument from the second."""
    arguments = Words(function.pointer_parameter())
    with function.loop(function.integer_parameter(), function.integer_parameter()) as unit:
        Words.at_address(arguments[0])[unit] = Words.at_address(arguments[1])[unit]


def address_of(slot: int) -> Argument:
    return Argument(SLOTS_SLOT, 8 * slot)


def store(values: Mapping[int, Argument]) -> KernelCall:
    """Sets slots. Every value is read before any is written."""
    arguments = tuple(argument for slot, value in values.items() for argument in (address_of(slot), value))
    return KernelCall(runtime_function(_emit_store_words), arguments, len(values))


class Registers:
    """The layout of the control-flow slots, and the kernel calls that push and pop them.

    After the caller's addresses come the return site, the registers that a call saves, and the call stack.
    """

    def __init__(self, plan: Plan) -> None:
        self.returning = FIRST_FREE_SLOT + len(plan.callers)
        self.stack, self._site, self.first = range(self.returning + 1, self.returning + 4)
        self._saved = 2 + plan.registers
        self.slots = len(plan.callers) + 1 + self._saved * (1 + plan.call_depth)

    def slots_of(self, registers: Sequence[int], values: Sequence[Argument]) -> dict[int, Argument]:
        return {self.first + register: value for register, value in zip(registers, values, strict=True)}

    def clear_stack(self) -> KernelCall:
        return store({self.stack: address_of(self.stack + self._saved)})

    def push(self, site: int, values: Mapping[int, Argument]) -> list[KernelCall]:
        moved = {self.stack: Argument(self.stack, 8 * self._saved), self._site: Argument(ZERO_SLOT, site)}
        return [self._copy(Argument(self.stack), address_of(self.stack)), store({**values, **moved})]

    def pop(self) -> list[KernelCall]:
        restore = self._copy(address_of(self.stack), Argument(self.stack, -8 * self._saved))
        return [store({self.returning: Argument(self._site)}), restore]

    def _copy(self, target: Argument, source: Argument) -> KernelCall:
        return KernelCall(runtime_function(_emit_copy_words), (target, source), self._saved)
