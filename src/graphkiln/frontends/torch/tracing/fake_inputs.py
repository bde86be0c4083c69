"""Makes fake tensors for a call's inputs, with a new symbol for each dynamic size, and collects the trace's guards."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from graphkiln.compat.dispatch import FakeTensorMode, modes_disabled
from graphkiln.compat.dynamo import ConstantSource
from graphkiln.frontends.size_constraints import Guard
from graphkiln.frontends.torch.aten import fake_kernels  # noqa: F401
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.layouts import Layout, is_plain, require_supported
from graphkiln.frontends.torch.tracing.eager_dtypes import give_eager_dtypes
from graphkiln.frontends.torch.tracing.expressions import Translator
from graphkiln.frontends.torch.tracing.signature import Signature, Slot
from graphkiln.ir.symbolic import Size, symbol

_LEAST_SYMBOLIC = 2  # PyTorch's shape rules take every symbolic size to be at least this.


def _is_symbolic(example: Any) -> TypeGuard[torch.SymInt]:
    """A symbol that an op has since fixed to one value is still a `SymInt`."""
    return isinstance(example, torch.SymInt) and not example.node.expr.is_Integer


def varying_slots(inputs: Sequence[Any], examples: Sequence[Any]) -> dict[Slot, Any]:
    """Each number that can change between calls, with its example's expression if it has one."""
    slots: dict[Slot, Any] = {}
    for position, (given, example) in enumerate(zip(inputs, examples, strict=True)):
        if not isinstance(given, torch.Tensor):
            if not isinstance(given, int | float | None):
                raise Unsupported(f"an input of type {type(given).__name__} is not supported")
            slots[Slot(position, "value")] = example.node.expr if _is_symbolic(example) else None
            continue
        require_supported(given, takes_complex=True)
        if not is_plain(given):
            raise Unsupported(f"a {type(given).__name__} that is a subclass or has no data is not supported")
        if isinstance(example, torch.Tensor):
            for part, numbers in (("size", example.shape), ("stride", example.stride())):
                for axis, number in enumerate(numbers):
                    if _is_symbolic(number):
                        slots[Slot(position, part, axis)] = number.node.expr
    return slots


def example_size(size: Any, unknown: int = _LEAST_SYMBOLIC) -> int:
    """A size's value in the call that is being traced, or `unknown` if data decides it. Reading it adds no guard."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return unknown if value is None else int(value)


def size_hint(value: int) -> int:
    """A power of two, so that nearby sizes give one graph.

    It rounds down: blocks that are cut for less than a call brings lose little, and larger ones leave threads idle.
    """
    return 1 << max(value, 1).bit_length() - 1


def _orders(condition: Any) -> bool:
    return bool(condition.has(sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt))


class FakeInputs:
    """The fake inputs of one trace, with their shape environment.

    With `specialised`, every size is a constant, and so is every number read out of a 0-d input.
    """

    takes_complex_results = False

    def __init__(self, inputs: Sequence[Any], examples: Sequence[Any], specialised: bool) -> None:
        self.takes_complex_results = True
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_fallback_kernels=False)
        give_eager_dtypes(self.mode)
        self._inputs, self._specialised = inputs, specialised
        self._symbols: dict[Any, tuple[Slot, int]] = {}
        self._watched: dict[Slot, Any] = {}  # read at each call
        self._numbers = self._translate(varying_slots(inputs, examples))
        self.is_symbolic = bool(self._symbols)
        with self.mode:
            self.values = [self._fake(position, given) for position, given in enumerate(inputs)]

    def _translate(self, slots: dict[Slot, Any]) -> dict[Slot, Any]:
        numbers: dict[Slot, Any] = {}
        ours: dict[Any, Any] = {}  # by the examples' expression
        values: dict[Any, Any] = {}
        # Bare symbols go first, so that the other expressions can be written in them.
        for slot in sorted(slots, key=lambda slot: not getattr(slots[slot], "is_Symbol", False)):
            theirs, value = slots[slot], slot.read(self._inputs)
            if theirs is not None and not self._specialised and theirs.xreplace(values) == value:
                expression = theirs.xreplace(ours)
                numbers[slot] = self.shape_env.create_symintnode(expression, hint=value)
                if slot.part == "value":  # A size is checked with its tensor's layout.
                    self._watched[slot] = numbers[slot]
                continue
            if theirs is None or self._specialised or value < _LEAST_SYMBOLIC:
                expression = numbers[slot] = value
            else:
                source = ConstantSource(f"s{len(self._symbols)}")
                expression = self.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)
                self._symbols[expression] = slot, value
                numbers[slot] = self.shape_env.create_symintnode(expression, hint=value)
            self._watched[slot] = numbers[slot]
            if theirs is not None and theirs not in ours:
                ours[theirs], values[theirs] = expression, value
        return numbers

    def _fake(self, position: int, given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return self._numbers[Slot(position, "value")] if type(given) is int else given
        shape, strides = (
            [self._numbers.get(Slot(position, part, axis), number) for axis, number in enumerate(numbers)]
            for part, numbers in (("size", given.shape), ("stride", given.stride()))
        )
        fake = torch.empty_strided(shape, strides, dtype=given.dtype, device=given.device)
        fake = fake.conj().detach() if given.is_conj() else fake
        return fake.requires_grad_() if given.requires_grad else fake

    def constant_item(self, position: int) -> Any:
        """The number in a 0-d input if the trace is to be specialised on it, or else None."""
        if not self._specialised or self._inputs[position].dtype != torch.float64:
            return None
        slot = Slot(position, "item")
        with modes_disabled():
            self._watched[slot] = slot.read(self._inputs)
            return self._inputs[position].item()

    def translator(self) -> Translator:
        """Call it after tracing, when the symbols' ranges are final."""
        values = {name: value for name, (_, value) in self._symbols.items()}
        hints = {name: size_hint(value) for name, value in values.items()}
        # Where an inequality fails, a size such as `n - 5` may be negative, and no plan can be made for it.
        if any(guard.expr.xreplace(hints) == sympy.false for guard in self.shape_env.guards if _orders(guard.expr)):
            hints = values
        lows = {name: int(self.shape_env.var_to_range[name].lower) for name in values}
        symbols = {name: symbol(f"s{n}", lows[name], hints[name]) for n, name in enumerate(values)}
        return Translator(symbols, lambda number: bool(self.shape_env.bound_sympy(number).lower > 0))

    def signature(self, translator: Translator) -> Signature:
        def size(number: Any) -> Size:
            return translator.size(number.node.expr) if isinstance(number, torch.SymInt) else int(number)

        guards: list[Guard] = []
        for name in self._symbols:
            bounds = self.shape_env.var_to_range[name]
            guards.append((">=", translator.size(name), int(bounds.lower)))
            if bounds.upper.is_Integer:
                guards.append(("<=", translator.size(name), int(bounds.upper)))
        guards += [translator.guard(guard.expr) for guard in self.shape_env.guards]
        names = {slot: str(translator.size(name)) for name, (slot, _) in self._symbols.items()}
        layouts = [Layout.of(x, size) if isinstance(x, torch.Tensor) else None for x in self.values]
        return Signature(
            tuple(layouts),
            tuple(self._watched),
            tuple(map(names.get, self._watched)),
            tuple(value if isinstance(value, str) else size(value) for value in self._watched.values()),
            tuple(dict.fromkeys(guards)),
        )
