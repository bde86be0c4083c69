"""Checks a call's arrays against a model, and finds the values of its symbols."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.model import Condition, Model, Port
from graphkiln.ir.graph import GraphError, require
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import Size, Symbol, evaluate, of_atom, substitute, symbols_of

_SEARCHED_SIZES = 1 << 16


def require_declared(ports: Sequence[Port], arrays: Sequence[Array]) -> None:
    """The dtypes, ranks and fixed sizes."""
    for port, array in zip(ports, arrays, strict=True):
        if array.dtype != port.dtype.numpy:
            problem = f"has dtype {array.dtype}"
        elif port.shape is not None and array.ndim != len(port.shape):
            problem = f"has shape {list(array.shape)}, of rank {array.ndim}"
        elif any(isinstance(n, int) and n != size for n, size in zip(port.shape or (), array.shape, strict=False)):
            problem = f"has shape {list(array.shape)}"
        else:
            continue
        raise InputError(f"Input {port.name!r} {problem}, but the model expects {port}.")


class Signature:
    def __init__(self, model: Model, more_conditions: Sequence[Condition]) -> None:
        self._ports, self._shapes = model.interface.inputs, [each.shape for each in model.inputs]
        self._conditions = list({each.slack: each for each in reversed((*model.conditions, *more_conditions))}.values())
        self._places: dict[Symbol, tuple[int, int, int, int]] = {}  # input, axis, factor and offset
        for position, shape in enumerate(self._shapes):
            for axis, size in enumerate(shape):
                if len(symbols := symbols_of(size)) == 1 and (atom := next(iter(symbols))) not in self._places:
                    offset, factor = (
                        substitute(size, {atom: 0}),
                        substitute(size, {atom: 1}) - substitute(size, {atom: 0}),
                    )
                    if isinstance(factor, int) and isinstance(offset, int) and size == factor * of_atom(atom) + offset:
                        self._places[atom] = position, axis, factor, offset
        used = (*(size for shape in self._shapes for size in shape), *(each.slack for each in self._conditions))
        require(all(symbols_of(size) <= self._places.keys() for size in used), "no input gives one of its sizes")
        self._conditions += [Condition(of_atom(each) - each.low, "") for each in self._places]

    @property
    def typical_sizes(self) -> dict[str, int]:
        return {each.name: each.hint for each in self._places}

    def sizes_for(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """Raises `InputError` if the graph does not hold for these shapes."""
        for port, expected, shape in zip(self._ports, self._shapes, shapes, strict=True):
            if len(shape) != len(expected):
                raise InputError(f"Input {port.name!r} has rank {len(shape)}, but the model expects {len(expected)}.")
        sizes = {each.name: (shapes[n][axis] - b) // a for each, (n, axis, a, b) in self._places.items()}
        for position, (expected, shape) in enumerate(zip(self._shapes, shapes, strict=True)):
            for axis, size in enumerate(expected):
                if (wanted := evaluate(size, sizes)) != shape[axis]:
                    others = {self._places[each][0] for each in symbols_of(size)} - {position}
                    cause = "".join(f", to match input {self._ports[each].name!r}" for each in sorted(others))
                    raise InputError(f"{self._given(position, axis, shapes)}, but the model expects {wanted}{cause}.")
        for slack, reason in reversed(self._conditions):
            if evaluate(slack, sizes) < 0:
                raise InputError(self._complaint(slack, sizes, shapes) + f": {reason}" * bool(reason) + ".")
        return sizes

    def _given(self, position: int, axis: int, shapes: Sequence[tuple[int, ...]]) -> str:
        port = self._ports[position]
        label = f" ({port.shape[axis]})" if port.shape and isinstance(port.shape[axis], str) else ""
        return f"Input {port.name!r} has size {shapes[position][axis]} on axis {axis}{label}"

    def _complaint(self, slack: Size, sizes: Mapping[str, int], shapes: Sequence[tuple[int, ...]]) -> str:
        """Blames the last size that could set things right alone."""
        suspects = sorted(symbols_of(slack), key=self._places.__getitem__, reverse=True)
        for atom in suspects:
            position, axis, factor, offset = self._places[atom]
            trials = np.arange(atom.low, atom.low + _SEARCHED_SIZES)
            allowed = trials[evaluate(slack, {**sizes, atom.name: trials.astype(float)}) >= 0] * factor + offset
            if allowed.size:
                wanted = _described(allowed, shapes[position][axis])
                return f"{self._given(position, axis, shapes)}, but the model expects {wanted}"
        given = " and ".join(self._given(*self._places[atom][:2], shapes) for atom in suspects[::-1])
        return f"{given or 'No input'}, which the model cannot take"


def fallback_for(model: Model, arrays: Sequence[Array]) -> Model:
    """The first of a model's other graphs that holds for these inputs."""
    for fallback in model.fallbacks():
        with contextlib.suppress(InputError, GraphError):
            Signature(fallback, ()).sizes_for([array.shape for array in arrays])
            return fallback
    raise ModelError("none of its graphs holds for these sizes")


def _described(allowed: Array, given: int) -> str:
    if allowed.size > 1 and (np.diff(allowed) == 1).all():
        return f"at most {allowed[-1]}" if given > allowed[-1] else f"at least {allowed[0]}"
    nearest = np.sort(allowed[np.argsort(abs(allowed - given), kind="stable")[:2]])
    return f"a size such as {nearest[0]} or {nearest[1]}" if allowed.size > 1 else str(allowed[0])
