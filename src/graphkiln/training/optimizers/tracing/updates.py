"""Traces one call of an optimizer's `step` into a graph, guards, and the writes that it makes to Python state."""

import builtins
import traceback
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from graphkiln.compat.dispatch import FakeTensor, autocast_disabled, modes_disabled
from graphkiln.compat.tensors import storage_address
from graphkiln.compat.training import patch_logging
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_interpreter import current_source
from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.trace import trace
from graphkiln.ir.locations import UPDATE
from graphkiln.training.optimizers.parameters import is_like, parameters_of
from graphkiln.training.optimizers.rules import has_replaced_step
from graphkiln.training.optimizers.tracing.numbers import STAND_INS, Numbers, TooManyNumbers, TracedNumber
from graphkiln.training.optimizers.tracing.python_state import ABSENT, Place, PythonState
from graphkiln.training.optimizers.tracing.refusals import Untraceable, line_in, refuse
from graphkiln.training.optimizers.tracing.tape import Tape, Term
from graphkiln.training.optimizers.tracing.tensor_calls import TensorCalls

# Makes a new value for a place, from the results of the tape.
Maker = Callable[[Sequence[Any]], Any]
_IMPLEMENTATIONS = "foreach", "fused"  # PyTorch's optimizers have a plain loop with the same meaning.
_STORED_AS_THEY_ARE = torch.Tensor | torch.Size | torch.dtype | torch.device | int | float | str | None


class TracedUpdate:
    """The graph takes `tensors`, then the gradients of `trained`, then `numbers`. Its results are for `written`."""

    imported: Imported

    def __init__(self, optimizer: torch.optim.Optimizer, state: PythonState, trained: Sequence[torch.Tensor]) -> None:
        """Raises `Untraceable` or `Unsupported`. Either way, nothing has changed."""
        if state.unknown:
            raise Untraceable(f"uses {state.unknown[0]}, whose state no guard can follow")
        self._optimizer, self._state, self.tensors, self.trained = optimizer, state, state.tensors, list(trained)
        spare = 16
        while not self._try_trace(spare):
            spare = 4 * max(spare, len(trained))
        if self.imported.signature.slots:
            raise Untraceable("gives a number to an op that must know it in advance")
        self._results: Sequence[Any] = ()

    def _try_trace(self, spare: int) -> bool:
        inputs = [tensor.detach() for tensor in (*self.tensors, *self.trained)]
        inputs += [torch.zeros((), dtype=torch.float64, device="cpu")] * spare
        try:
            self.imported = trace(self._run, inputs, inputs).imported
        except TooManyNumbers:
            return False
        return True

    def holds(self) -> bool:
        """Whether the optimizer would now do the same. If so, `numbers` is up to date."""
        results = self._replay(self._state.numbers)
        if results is not None:
            self._results = results
            self.numbers[:] = array("d", results[: len(self.numbers)])
        return results is not None

    def commit(self) -> None:
        """Call it once the program has run."""
        for place, make in self.writes:
            place.write(make(self._results))

    def _run(self, *fakes: torch.Tensor) -> list[torch.Tensor]:
        state, optimizer = self._state, self._optimizer
        count, spare = len(self.tensors), len(self.tensors) + len(self.trained)
        numbers = Numbers(Tape(state.numbers), fakes[spare:])
        inputs = dict(zip(map(id, self.tensors), fakes[:count], strict=True))
        gradients = dict(zip(map(id, self.trained), fakes[count:spare], strict=True))
        with ExitStack() as stack:
            stack.callback(current_source.reset, current_source.set(type(optimizer).__name__ + UPDATE))
            stack.callback(state.restore)
            calls = TensorCalls(numbers, inputs, gradients, set(map(id, parameters_of(optimizer))))
            _install(numbers, state)
            before = [place.reader()() for place in state.places]
            try:
                with _functions_traced(state), torch.no_grad(), autocast_disabled(), calls:
                    optimizer.step() if has_replaced_step(optimizer) else type(optimizer).step(optimizer)
            except Unsupported:
                raise
            except Exception as error:
                summary = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise Untraceable(f"raised {summary}", line_in(traceback.extract_tb(error.__traceback__))) from error
            if state.has_resized_sequence():
                raise Untraceable("or its hook changes the length of a list or a set at each step")
            ends = _Ends(calls, numbers, state, before)
        self.written, self.writes, self.new_tensors = ends.written, ends.writes, ends.new_tensors
        self._replay = numbers.tape.replay([*numbers.inputs, *ends.terms])
        self.numbers = array("d", [0] * len(numbers.inputs))
        self.read_on_host = [constant for constant in self._replay.constants if isinstance(constant, torch.Tensor)]
        return ends.values


def _install(numbers: Numbers, state: PythonState) -> None:
    tape = numbers.tape

    def stand_in(term: Term) -> Any:
        if type(term.value) is not tuple:
            return TracedNumber(numbers, term, None, type(term.value))
        tape.pin(tape.call(_kinds, term))
        return tuple(stand_in(tape.call(tuple.__getitem__, term, tape.constant(i))) for i in range(len(term.value)))

    for place, term in zip(state.numeric_places, tape.inputs, strict=True):
        place.write(stand_in(term))
    for optimizer in state.optimizers:
        if any(_is_stock_algorithm(base) for base in type(optimizer).__mro__):
            for group in optimizer.param_groups:
                group.update({key: False for key in _IMPLEMENTATIONS if key in group})


def _kinds(numbers: tuple[Any, ...]) -> list[type]:
    return list(map(type, numbers))


def _is_stock_algorithm(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim") and kind is not torch.optim.Optimizer


@contextmanager
def _functions_traced(state: PythonState) -> Iterator[None]:
    """In the globals of the optimizer's own code, `max`, `float` and `math` become forms that take traced numbers."""
    with ExitStack() as stack:
        stack.enter_context(patch_logging(lambda *_: refuse("calls a logger")))
        for place in state.globals:
            value = place.reader()()
            if stand_in := STAND_INS.get(id(vars(builtins).get(place.key) if value is ABSENT else value)):
                stack.callback(place.write, value)
                place.write(stand_in)
        yield


def _key(key: Any) -> Any:
    if type(key) is FakeTensor:
        raise Untraceable("uses a temporary tensor as a key")
    return tuple(map(_key, key)) if type(key) is tuple else key.pinned() if type(key) is TracedNumber else key


class _Ends:
    """What a traced step has left behind: new values for tensors, and new objects for places."""

    def __init__(self, calls: TensorCalls, numbers: Numbers, state: PythonState, before: Sequence[Any]) -> None:
        self._calls, self._numbers = calls, numbers
        self.writes: list[tuple[Place, Maker]] = []
        self.terms: list[Term] = []
        self.new_tensors: list[torch.Tensor] = []
        self._values = {id(tensor): (tensor, calls.value_of(tensor)) for tensor in calls.changed()}
        self._fresh: dict[int, torch.Tensor] = {}  # by the id of a fake
        holders = Counter(map(id, state.values))
        for place, old in [*zip(state.places, before, strict=True), *((place, ABSENT) for place in state.new_places())]:
            if (new := place.reader()()) is old:
                continue
            if isinstance(old, torch.Tensor) and holders[id(old)] == 1 and not old.requires_grad and is_like(new, old):
                self._values[id(old)] = old, calls.value_of(new)  # The old one keeps its place, and so its address.
            else:
                self.writes.append((Place(place.holder, _key(place.key)), self._maker(new)))
        kept = [calls.value_of(tensor) for tensor in calls.used() if id(tensor) not in self._values]
        self.written, self.values = [pair[0] for pair in self._values.values()], [x for _, x in self._values.values()]
        if len(set(map(storage_address, (*kept, *self.values)))) < len(kept) + len(self.values):
            raise Untraceable("keeps two tensors that share memory")

    def _maker(self, value: Any) -> Maker:
        kind = type(value)
        if kind in (list, tuple):
            items = list(map(self._maker, value))
            return lambda results: kind(make(results) for make in items)
        if kind in (dict, OrderedDict, defaultdict):
            makers, empty = {_key(key): self._maker(item) for key, item in value.items()}, value.copy()
            empty.clear()
            return lambda results: empty | {key: make(results) for key, make in makers.items()}
        return self._leaf_maker(value)

    def _leaf_maker(self, leaf: Any) -> Maker:
        if type(leaf) is TracedNumber and leaf.term and leaf.tensor is None:
            position = len(self.terms)
            self.terms.append(leaf.term)
            return lambda results: results[position - len(self.terms)]
        if type(leaf) is TracedNumber:
            scalar, kind = self._new_tensor(self._numbers.tensor_of(leaf).clone()), leaf.kind
            return lambda results: kind(scalar.item())
        if type(leaf) is FakeTensor:
            if id(leaf) not in self._fresh:
                self.new_tensors.append(tensor := self._new_tensor(leaf))
                self._fresh[id(leaf)] = tensor
            leaf = self._fresh[id(leaf)]
        elif leaf is not ABSENT and not isinstance(leaf, _STORED_AS_THEY_ARE):
            raise Untraceable(f"stores a {type(leaf).__name__}")
        return lambda results: leaf

    def _new_tensor(self, fake: torch.Tensor) -> torch.Tensor:
        strides = torch.empty_like(fake).stride()
        with modes_disabled():
            tensor = torch.empty_strided(fake.shape, strides, dtype=fake.dtype, device=fake.device)
        self._values[id(tensor)] = tensor, fake
        return tensor
