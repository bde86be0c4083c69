"""Runs eager PyTorch one op at a time, each as a cached program of its own."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch

from graphkiln.compat.dispatch import TorchDispatchMode
from graphkiln.compat.operators import schema_of
from graphkiln.frontends.torch.aten.schemas import Overload, is_query, leaves, map_leaves, tensors_in
from graphkiln.frontends.torch.lowerings import LOWERINGS, is_view
from graphkiln.frontends.torch.tracing.trace import Executable, Unsupported, trace

_MAX_PROGRAMS = 4096
_programs: dict[Hashable, Executable | str] = {}  # A text says why there is none.


def _compile(op: Overload, args: Any, kwargs: Any, call: str) -> Executable:
    def function(*fakes: torch.Tensor) -> list[Any]:
        given = iter(fakes)
        arguments, options = map_leaves(lambda x: next(given) if isinstance(x, torch.Tensor) else x, [args, kwargs])
        return list(leaves(op(*arguments, **options)))

    if len(schema_of(op).returns) > 1 and any("List" in str(result.type) for result in schema_of(op).returns):
        raise Unsupported("it gives a list among other results")
    tensors = [x.data for x in tensors_in([args, kwargs])]
    key = call if op.namespace in ("aten", "graphkiln") else None
    executable = trace(function, tensors, [None] * len(tensors), key=key).finish()
    if executable.fallbacks:
        raise Unsupported("it has no generated code")
    return executable


def run_alone(op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs one op below autograd, or raises `Unsupported` with nothing changed."""
    tensors = tensors_in([args, kwargs])
    if any(x.layout is not torch.strided or x.is_nested or x.is_neg() for x in tensors):
        raise Unsupported("sparse, nested and lazily negated tensors are not supported")
    # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
    call = repr((str(op), map_leaves(lambda x: ... if isinstance(x, torch.Tensor) else x, [args, kwargs])))
    layouts = ((type(x), x.dtype, x.device, x.shape, x.stride()) for x in tensors)
    key = call, LOWERINGS.get(op), torch.get_default_dtype(), *layouts
    if not (program := _programs.get(key)):
        try:
            program = _compile(op, args, kwargs, call)
        except Unsupported as error:
            program = str(error)
        if len(_programs) >= _MAX_PROGRAMS:
            _programs.clear()
        _programs[key] = program
    if isinstance(program, str):
        raise Unsupported(program)
    inputs = [x.data for x in tensors]  # Autograd counts the versions itself.
    originals = {id(alias): tensor for alias, tensor in zip(inputs, tensors, strict=True)}
    results = [originals.get(id(result), result) for result in program(inputs)]
    returns = schema_of(op).returns
    return tuple(results) if len(returns) > 1 else results if returns and "List" in str(returns[0].type) else results[0]


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The largest difference, over the largest finite magnitude. It is infinite if only one of them is finite."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return math.inf
    ours, theirs = ours.double(), theirs.double()
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    if not differs.any():
        return 0.0
    largest = (ours - theirs)[differs].abs().nan_to_num(math.inf, math.inf).max()
    return float(largest / theirs.nan_to_num(0, 0, 0).abs().max())


class op_by_op(TorchDispatchMode):
    """A context in which each eager op runs as a compiled program of its own, in backward passes too.

    Args:
        compare: Also runs PyTorch's kernel on copies of the operands, and fills `differences`.
        strict: Raises `graphkiln.Unsupported` instead of leaving an op to PyTorch.

    Attributes:
        compiled: How often each op ran as generated code.
        fallbacks: Why each of the other ops ran through PyTorch.
        differences: For each op that draws no random numbers, the largest difference from PyTorch's result, over
            that result's largest magnitude.
    """

    def __init__(self, *, compare: bool = False, strict: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._compare, self._strict = compare, strict
        self.compiled: Counter[str] = Counter()
        self.fallbacks: dict[str, str] = {}
        self.differences: dict[str, float] = {}

    def __enter__(self) -> Self:
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_dispatch__(self, op: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, str(op)
        if is_view(op) or is_query(op) or torch.Tag.inplace_view in op.tags or "empty" in name:
            return op(*args, **kwargs)  # It computes nothing.
        compares = self._compare and torch.Tag.nondeterministic_seeded not in op.tags
        copies = map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, [args, kwargs] * compares)
        try:
            result = run_alone(op, args, kwargs)
        except Unsupported as error:
            result = op(*args, **kwargs)  # If the call is at fault, this raises PyTorch's own error.
            if self._strict:
                raise Unsupported(f"{name} runs through PyTorch: {error}") from error
            self.fallbacks[name] = str(error)
            return result
        self.compiled[name] += 1
        if copies:
            expected = op(*copies[0], **copies[1])
            pairs = zip(leaves([result, args, kwargs]), leaves([expected, *copies]), strict=True)
            distances = (_distance(*pair) for pair in pairs if all(isinstance(x, torch.Tensor) for x in pair))
            self.differences[name] = max(self.differences.get(name, 0.0), *distances, 0.0)
        return result
