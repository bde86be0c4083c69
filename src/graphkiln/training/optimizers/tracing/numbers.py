"""Stand-ins for the Python numbers in an optimizer's `step`, so that none of them becomes a constant of the program.

A number has a term, a tensor, or both. Hyperparameters and what follows from them are terms, which the host computes
before each update. What `item` reads is a tensor, and arithmetic on it stays in the program. It has a term too if the
host can know it in advance, as with a step count. Only a number with a term can decide a branch.
"""

import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from graphkiln.compat.dispatch import dispatch_modes
from graphkiln.compat.pytrees import tree_map_only
from graphkiln.training.optimizers.tracing.refusals import refuse
from graphkiln.training.optimizers.tracing.tape import Tape, Term

_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_UNARY = "neg", "pos", "abs"
_MATH = "sqrt", "exp", "log", "log2", "log10", "log1p", "expm1", "sin", "cos", "tan", "tanh", "pow"
_ON_TENSORS: dict[Callable[..., Any], Callable[..., torch.Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in (*_ARITHMETIC, *_COMPARISONS, *_UNARY)},
    **{getattr(math, name): getattr(torch, name) for name in _MATH},
    float: torch.clone,
    max: lambda first, second: torch.where(second > first, second, first),
    min: lambda first, second: torch.where(second < first, second, first),
}


class TooManyNumbers(BaseException):
    """The trace needs more inputs for numbers than it was given."""


class Numbers:
    """The numbers of one trace. Each term that meets a tensor takes one of the `spare` float64 inputs."""

    def __init__(self, tape: Tape, spare: Sequence[torch.Tensor]) -> None:
        self.tape, self._spare = tape, spare
        self.inputs: dict[Term, torch.Tensor] = {}

    def term_of(self, value: Any) -> Term | None:
        return value.term if type(value) is TracedNumber else self.tape.constant(value)

    def tensor_of(self, value: Any) -> torch.Tensor:
        if type(value) is not TracedNumber:
            return torch.full((), value, dtype=torch.float64, device="cpu")
        if value.tensor is not None:
            return value.tensor
        assert value.term
        if value.term not in self.inputs:
            if len(self.inputs) == len(self._spare):
                raise TooManyNumbers
            self.inputs[value.term] = self._spare[len(self.inputs)]
        return self.inputs[value.term]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        terms = [term for operand in operands if (term := self.term_of(operand))]
        term = self.tape.call(function, *terms) if len(terms) == len(operands) else None
        if term and type(term.value) is not bool and not is_number(term.value):
            return self.tape.pin(term)
        if term and type(term.value) is bool:
            return self.tape.truth(term)
        has_tensors = any(type(operand) is TracedNumber and operand.tensor is not None for operand in operands)
        can_compute = function in _ON_TENSORS and (function is not math.log or len(operands) == 1)
        tensor = _ON_TENSORS[function](*map(self.tensor_of, operands)) if has_tensors and can_compute else None
        if tensor is None and not term:
            refuse(f"gives a value from a tensor to {function.__name__}")
        if term:
            return TracedNumber(self, term, tensor, type(term.value))
        assert tensor is not None
        keeps_integers = function not in (operator.truediv, float) and function.__module__ != "math"
        kind = int if keeps_integers and all(isinstance(operand, int) for operand in operands) else float
        return tensor if tensor.dtype is torch.bool else TracedNumber(self, None, tensor, kind)


def is_number(value: Any) -> bool:
    """A bool is none, since code may test it with `is`."""
    return type(value) in (int, float, np.float64)


def _method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "TracedNumber", *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            is_sequence = function is operator.mul and isinstance(others[0], list | tuple)
            return others[0] * self.pinned() if is_sequence else NotImplemented
        return self.numbers.apply(function, *((*others, self) if is_reflected else (self, *others)))

    return method


class TracedNumber:
    """It is no subclass of `float`, whose value native code could read without our knowledge."""

    def __init__(self, numbers: Numbers, term: Term | None, tensor: torch.Tensor | None, kind: type) -> None:
        self.numbers, self.term, self.tensor, self.kind = numbers, term, tensor, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind  # for `isinstance`

    @functools.cached_property
    def symbol(self) -> Any:
        """What PyTorch's functions take in its place."""
        return self.numbers.tensor_of(self).item()

    def pinned(self) -> Any:
        return self.numbers.tape.pin(self.term or _refuse_value())

    def __bool__(self) -> bool:
        return self.numbers.tape.truth(self.term or _refuse_value())

    def __float__(self) -> float:
        return float(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)

    def __str__(self) -> str:
        return format(self)

    def __deepcopy__(self, memo: Any) -> "TracedNumber":
        return self

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.numbers.apply(function, *operands) if method == "__call__" and not options else NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        """That it exists lets a stand-in pass for any argument. A trace's own calls do not come here."""
        args, kwargs = tree_map_only(lambda leaf: type(leaf) is cls, cls.pinned, (args, kwargs or {}))
        return function(*args, **kwargs)


for _name in (*_ARITHMETIC, *_COMPARISONS, *_UNARY):
    setattr(TracedNumber, f"__{_name}__", _method(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(TracedNumber, f"__r{_name}__", _method(getattr(operator, _name), is_reflected=True))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(TracedNumber, f"__{_function.__name__}__", _method(_function))


def _refuse_value() -> NoReturn:
    refuse("needs a tensor's value in Python")


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Native functions would ask a stand-in for its value. This one records the call instead."""

    def call(*operands: Any, **options: Any) -> Any:
        if not dispatch_modes():  # Another thread has come to the same code.
            return function(*operands, **options)
        if function is print:
            refuse("calls print")
        if function is not max and function is not min:
            operands = tuple(x.item() if isinstance(x, torch.Tensor) else x for x in operands)
        elif len(operands) == 1 and not options:
            return functools.reduce(call, items) if (items := list(operands[0])) else function(items)
        elif len(operands) > 2 and not options:
            return functools.reduce(call, operands)
        elif not options and any(isinstance(operand, torch.Tensor) for operand in operands):
            return _ON_TENSORS[function](*operands)
        stand_in = next((operand for operand in operands if type(operand) is TracedNumber), None)
        return (
            function(*operands, **options)
            if stand_in is None or options
            else stand_in.numbers.apply(function, *operands)
        )

    return call


def _traced_type(kind: type) -> type:
    """`float` and `int` convert, but also serve in `isinstance`."""

    class Conversion(type):
        __call__ = staticmethod(_traced(kind))

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Conversion(kind.__name__, (kind,), {})


_MATH_FUNCTIONS = {name: _traced(value) if callable(value) else value for name, value in vars(math).items()}
# By the id of what a global name of the optimizer's code may hold.
STAND_INS: dict[int, Any] = {
    id(math): types.SimpleNamespace(**_MATH_FUNCTIONS),
    **{
        id(value): _MATH_FUNCTIONS[name]
        for name, value in vars(math).items()
        if isinstance(value, types.BuiltinFunctionType)
    },
    id(max): _traced(max),
    id(min): _traced(min),
    id(float): _traced_type(float),
    id(int): _traced_type(int),
    id(print): _traced(print),
}
