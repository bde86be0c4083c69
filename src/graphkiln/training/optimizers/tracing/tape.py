"""The arithmetic that an optimizer does on Python numbers, recorded so that each update can repeat it on the host."""

import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from graphkiln.frontends.torch.tracing.executable import Picker, picker


class Term:
    """A value on the tape: an input, a constant, or the result of a function. `value` is what it was when traced."""

    def __init__(self, value: Any, function: Callable[..., Any] | None = None, operands: Sequence["Term"] = ()) -> None:
        self.value, self.function, self.operands = value, function, operands


class _GuardFailed(Exception):
    pass


def _require_equal(value: Any, expected: Any) -> None:
    if value != expected and (value == value or expected == expected):
        raise _GuardFailed


def _error_of(function: Callable[..., Any], *operands: Any) -> type | None:
    try:
        function(*operands)
    except (ArithmeticError, ValueError) as error:
        return type(error)
    return None


class Replay(NamedTuple):
    """Its registers are the inputs, then the constants, then one for each step."""

    constants: list[Any]
    steps: list[tuple[Callable[..., Any], Picker]]
    results: Picker

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """None if the optimizer would now take another branch, or raise."""
        registers = [*inputs, *self.constants]
        with suppress(_GuardFailed, ArithmeticError, ValueError, TypeError):
            for function, operands in self.steps:
                registers.append(function(*operands(registers)))
            return self.results(registers)
        return None


class Tape:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = list(map(Term, inputs))
        self._terms: dict[Hashable, Term] = {}  # in the order of their making, and each computation only once
        self._guards: list[Term] = []

    def constant(self, value: Any) -> Term:
        key: Any = (type(value), repr(value)) if isinstance(value, int | float) else id(value)
        return self._terms.setdefault(key, Term(value))

    def call(self, function: Callable[..., Any], *operands: Term) -> Term:
        if (key := (function, *operands)) not in self._terms:
            try:
                self._terms[key] = Term(function(*(operand.value for operand in operands)), function, operands)
            except (ArithmeticError, ValueError):  # The optimizer may catch it, which is a branch like any other.
                self.pin(self.call(_error_of, self.constant(function), *operands))
                raise
        return self._terms[key]

    def pin(self, term: Term) -> Any:
        """Gives the value, and makes the trace hold only while it stays the same."""
        self._guards.append(self.call(_require_equal, term, self.constant(term.value)))
        return term.value

    def truth(self, term: Term) -> bool:
        return bool(self.pin(term if type(term.value) is bool else self.call(operator.truth, term)))

    def replay(self, results: Sequence[Term]) -> Replay:
        """Keeps only what the results and the guards need."""
        needed = {*results, *self._guards}
        for term in reversed(self._terms.values()):
            if term in needed:
                needed.update(term.operands)
        constants = [term for term in self._terms.values() if term in needed and not term.function]
        calls = [(term, term.function) for term in self._terms.values() if term in needed and term.function]
        registers = {term: number for number, term in enumerate([*self.inputs, *constants, *dict(calls)])}
        return Replay(
            [term.value for term in constants],
            [(function, picker([registers[operand] for operand in term.operands])) for term, function in calls],
            picker([registers[term] for term in results]),
        )
