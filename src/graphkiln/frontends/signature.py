"""A model's input signature: checks a call's dtypes and shapes, and explains any mismatch."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.model import Condition, Model, Port
from graphkiln.frontends.size_constraints import SizeConstraints, SymbolSource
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
    """The input shapes that one graph of a model is valid for."""

    def __init__(self, model: Model, more_conditions: Sequence[Condition]) -> None:
        self._ports, self._ranks = model.interface.inputs, [len(node.shape) for node in model.inputs]
        self._axes = [(position, axis) for position, rank in enumerate(self._ranks) for axis in range(rank)]
        expected = [size for node in model.inputs for size in node.shape]
        self._sources = _symbol_sources(expected)
        reasons = dict(reversed((*model.conditions, *more_conditions)))
        used = (*expected, *reasons)
        require(all(symbols_of(size) <= self._sources.keys() for size in used), "no input gives one of its sizes")
        self._conditions = [*reasons.items(), *((of_atom(symbol) - symbol.low, "") for symbol in self._sources)][::-1]
        by_name = {symbol.name: source for symbol, source in self._sources.items()}
        self._expected, guards = expected, [(">=", slack, 0) for slack, _ in self._conditions]
        self._constraints = SizeConstraints(by_name, expected, guards)
        self.typical_sizes = {symbol.name: symbol.hint for symbol in self._sources}

    def sizes_for(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """Raises `InputError` if the graph does not hold for these shapes."""
        for port, rank, shape in zip(self._ports, self._ranks, shapes, strict=True):
            if len(shape) != rank:
                raise InputError(f"Input {port.name!r} has rank {len(shape)}, but the model expects {rank}.")
        sizes = self._constraints.solve(values := [size for shape in shapes for size in shape])
        for at, wanted in self._constraints.mismatches(values, sizes):
            inputs = {self._axes[self._sources[symbol].position][0] for symbol in symbols_of(self._expected[at])}
            cause = "".join(f", to match input {self._ports[n].name!r}" for n in sorted(inputs - {self._axes[at][0]}))
            raise InputError(f"{self._given(at, values)}, but the model expects {wanted}{cause}.")
        if (failed := self._constraints.failed_guard(sizes)) is not None:
            slack, reason = self._conditions[failed]
            raise InputError(self._complaint(slack, sizes, values) + f": {reason}" * bool(reason) + ".")
        return sizes

    def _given(self, at: int, values: Sequence[int]) -> str:
        position, axis = self._axes[at]
        port = self._ports[position]
        label = f" ({port.shape[axis]})" if port.shape and isinstance(port.shape[axis], str) else ""
        return f"Input {port.name!r} has size {values[at]} on axis {axis}{label}"

    def _complaint(self, slack: Size, sizes: Mapping[str, int], values: Sequence[int]) -> str:
        """Blames the last size that could set things right alone."""
        suspects = sorted(symbols_of(slack), key=self._sources.__getitem__)
        for symbol in reversed(suspects):
            at, factor, offset = self._sources[symbol]
            trials = np.arange(symbol.low, symbol.low + _SEARCHED_SIZES)
            allowed = trials[evaluate(slack, {**sizes, symbol.name: trials.astype(float)}) >= 0] * factor + offset
            if allowed.size:
                return f"{self._given(at, values)}, but the model expects {_described(allowed, values[at])}"
        given = " and ".join(self._given(self._sources[symbol].position, values) for symbol in suspects)
        return f"{given or 'No input'}, which the model cannot take"


def _symbol_sources(sizes: Sequence[Size]) -> dict[Symbol, SymbolSource]:
    """For each symbol, the first size that is an affine function of it alone."""
    sources: dict[Symbol, SymbolSource] = {}
    for position, size in enumerate(sizes):
        if len(symbols := symbols_of(size)) == 1 and (symbol := next(iter(symbols))) not in sources:
            offset = substitute(size, {symbol: 0})
            factor = substitute(size, {symbol: 1}) - offset
            if isinstance(factor, int) and isinstance(offset, int) and size == factor * of_atom(symbol) + offset:
                sources[symbol] = SymbolSource(position, factor, offset)
    return sources


def takes_shapes(model: Model, shapes: Sequence[tuple[int, ...]]) -> bool:
    with contextlib.suppress(InputError, GraphError):
        Signature(model, ()).sizes_for(shapes)
        return True
    return False


def fallback_for(model: Model, arrays: Sequence[Array]) -> Model:
    """The first of a model's other graphs that holds for these inputs."""
    for fallback in model.fallbacks():
        if not fallback.refusal(arrays) and takes_shapes(fallback, [array.shape for array in arrays]):
            return fallback
    raise ModelError("none of its graphs holds for these sizes")


def _described(allowed: Array, given: int) -> str:
    if allowed.size > 1 and (np.diff(allowed) == 1).all():
        return f"at most {allowed[-1]}" if given > allowed[-1] else f"at least {allowed[0]}"
    nearest = np.sort(allowed[np.argsort(abs(allowed - given), kind="stable")[:2]])
    return f"a size such as {nearest[0]} or {nearest[1]}" if allowed.size > 1 else str(allowed[0])
