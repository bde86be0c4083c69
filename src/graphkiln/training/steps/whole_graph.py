"""Runs a step as one compiled program. Addresses and programs are cached while the optimizer's structure holds."""

import traceback
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphkiln.compat.pytrees import tree_leaves
from graphkiln.compat.tensors import increment_versions, storage_address
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.capture import exception_handlers
from graphkiln.frontends.torch.tracing.executable import Binding, Picker, picker
from graphkiln.frontends.torch.tracing.trace import Executable
from graphkiln.ir.locations import place_of
from graphkiln.training.loss.graph import Backward, LossGraph
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.parameters import describe, is_like
from graphkiln.training.steps import update
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.snapshot import Snapshot
from graphkiln.training.steps.weights import Weight, refuse_shared_memory

_FALSE, _TRUE = array("d", [0]), array("d", [1])


def _address(numbers: "array[float]", index: int = 0) -> int:
    return numbers.buffer_info()[0] + index * numbers.itemsize


@dataclass(slots=True)
class Launch:
    """A compiled step, with the addresses of the optimizer state and the other memory that it updates."""

    executable: Executable
    weights: list[Weight]
    addresses: list[int]
    tensors: list[torch.Tensor]
    storages: set[int]
    other_inputs: Picker  # the tensors that are not trained
    needs_bookkeeping: bool | None  # whether Python changes state after the program; None until `review` knows


class WholeStep:
    """Finds or compiles the program for a captured loss graph and the optimizer's state, and runs it."""

    emitter = update.UpdateEmitter

    def __init__(self, context: StepContext) -> None:
        self._optimizer, self._accumulation, self._options = context.optimizer, context.accumulation, context.options
        self._deferral, self._reach, self._memory_budget = context.deferral, context.reach, context.memory_budget
        self._limit = None if context.limit is None else array("d", [context.limit])
        self._snapshot: Snapshot | None = None
        self._launches: dict[Hashable, list[Launch]] = {}  # They hold while the snapshot is current.
        self._programs: dict[tuple[Hashable, update.Recipe], update.StepProgram] = {}
        self.latest: Executable | None = None
        self.recompiles: list[Fallback] = []
        self.unreviewed: tuple[Launch, Sequence[Any]] | None = None

    @property
    def executables(self) -> list[Executable]:
        return [program.executable for program in self._programs.values()]

    def forget_addresses(self) -> None:
        self._launches = {}

    def run(self, graph: LossGraph, inputs: Sequence[Any]) -> Sequence[Any]:
        """Gives the graph's outputs, or raises `Unsupported` with nothing changed."""
        if graph.recompiles:
            self.recompiles.append(graph.recompiles.pop())
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            self._snapshot, self._launches = None, {}
            snapshot = self._snapshot = self._new_snapshot()
        _refuse_gradient_hooks(snapshot)
        snapshot.refresh_numbers()
        launch, binding = self._launch_for(graph, inputs, snapshot)
        if not launch.storages.isdisjoint(map(storage_address, launch.other_inputs(inputs))):
            raise Obstacle("the loss function reads optimizer state, or a weight that only earlier calls trained")
        if not (has_gradients := snapshot.has_gradients()) and launch.needs_bookkeeping is False:
            return self._execute(launch, binding, inputs)
        self._deferral.begin(until_pause=True)
        outputs = self._execute(launch, binding, inputs)
        self._record_success(launch)
        if has_gradients:
            self._optimizer.zero_grad()
        self.unreviewed = (launch, outputs) if launch.needs_bookkeeping is None else None
        return outputs

    def review(self, result: Any) -> None:
        """An output that the call has not returned went into an attribute of the user's, or into an input's `grad`."""
        assert self.unreviewed
        (launch, outputs), self.unreviewed = self.unreviewed, None
        launch.needs_bookkeeping = not set(map(id, outputs)) <= set(map(id, tree_leaves(result)))

    def _new_snapshot(self) -> Snapshot:
        return Snapshot(self._optimizer)

    def _backward_for(self, graph: LossGraph, inputs: Sequence[Any]) -> Backward:
        return graph.backward_for(inputs, self._accumulation.period)

    def _also_trained(self) -> Iterable[torch.Tensor]:
        """What an update covers even if this call gives it no gradient."""
        return self._accumulation.pending

    def _state_model(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter

    def _exchange_for(self, weights: list[Weight]) -> Hashable:
        return None

    def _execute(self, launch: Launch, binding: Binding, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            outputs = launch.executable.run(binding, inputs, launch.addresses)
            increment_versions(launch.tensors)
        except (IndexError, RuntimeError, FloatingPointError):  # A check has failed, and nothing has changed.
            raise
        except BaseException:  # A signal's handler may raise just after native code has changed everything.
            increment_versions([*launch.tensors, *(inputs[position] for position in launch.executable.written)])
            raise
        self.latest = launch.executable
        return outputs

    def _record_success(self, launch: Launch) -> None:
        for weight in launch.weights:
            if weight.new_state:
                self._optimizer.state[weight.parameter].update(weight.new_state)
        self._accumulation.advance(weight.parameter for weight in launch.weights)

    def _key(self, graph: LossGraph, inputs: Sequence[Any]) -> Hashable:
        """Another model of the same shape passes Dynamo's guards, so weights are matched at each call."""
        accumulation = self._accumulation
        return graph, accumulation.is_due, *map(id, graph.trained_inputs(inputs)), *map(id, accumulation.pending)

    def _launch_for(self, graph: LossGraph, inputs: Sequence[Any], snapshot: Snapshot) -> tuple[Launch, Binding]:
        for launch in self._launches.get(self._key(graph, inputs), ()):
            if binding := launch.executable.binding_for(inputs):
                return launch, binding
        require_owned(graph.trained_inputs(inputs), snapshot)  # Spares a trace that would be of no use.
        launch = self._new_launch(self._backward_for(graph, inputs), inputs, snapshot)
        if not any(weight.new_state for weight in launch.weights):
            self._launches.setdefault(self._key(graph, inputs), []).append(launch)
        binding = launch.executable.binding_for(inputs)
        assert binding, "the trace was chosen for these inputs"
        return launch, binding

    def _new_launch(self, backward: Backward, inputs: Sequence[Any], snapshot: Snapshot) -> Launch:
        weights = self._gather_weights(backward, inputs, snapshot)
        for weight in weights:
            snapshot.watch_accumulator(weight.parameter)
        _refuse_gradient_hooks(snapshot)
        program = self._program_for(backward, weights, snapshot)
        tensors = [tensor for weight in weights for tensor in weight.memory.values()]
        layouts = enumerate(backward.imported.signature.layouts)
        return Launch(
            program.executable,
            weights,
            [self._address_for(role, weights, snapshot) for role in program.roles],
            tensors,
            set(map(storage_address, tensors)),
            picker([i for i, layout in layouts if layout and i not in backward.gradients]),
            needs_bookkeeping=True if self._accumulation.period > 1 or _is_repeated_on_failure() else None,
        )

    def _gather_weights(self, backward: Backward, inputs: Sequence[Any], snapshot: Snapshot) -> list[Weight]:
        accumulation, groups = self._accumulation, snapshot.group_numbers
        positions: dict[torch.Tensor, int | None] = {inputs[position]: position for position in backward.gradients}
        require_owned(list(positions), snapshot)
        self._reach.check(positions)
        if accumulation.is_due:
            positions |= {
                parameter: None
                for parameter in self._also_trained()
                if parameter not in positions and id(parameter) in groups
            }
        weights = [Weight(parameter, position, groups[id(parameter)]) for parameter, position in positions.items()]
        for weight in weights:
            if weight.position is None:
                weight.memory[update.WEIGHT] = weight.parameter
            if accumulation.period > 1:
                weight.memory[update.SUM] = accumulation.sum_for(weight.parameter)
                if not is_like(weight.memory[update.SUM], weight.parameter):
                    raise Obstacle(f"the accumulated gradient does not fit {describe(weight.parameter)}")
            if accumulation.is_due:
                weight.add_state(
                    self._optimizer, snapshot.rule, snapshot.forms[weight.group], self._state_model(weight.parameter)
                )
        return weights

    def _program_for(self, backward: Backward, weights: list[Weight], snapshot: Snapshot) -> update.StepProgram:
        recipe = update.Recipe(
            targets=tuple(weight.target for weight in weights),
            forms=snapshot.forms if self._accumulation.is_due else None,
            numbers_per_group=len(snapshot.numbers) // len(snapshot.forms),
            clips=self._limit is not None,
            memory_budget=self._memory_budget,
            target=self._options.target,
            exchange=self._exchange_for(weights),
        )
        refuse_shared_memory(weights)
        if {layout.device for target in recipe.targets for _, layout in target.memory} - {
            "cpu",
            backward.imported.device,
        }:
            raise Obstacle("the optimizer holds tensors on a GPU that the loss function does not use")
        if (key := (backward.name, recipe)) not in self._programs:
            earlier = [other for name, other in self._programs if name == backward.name]
            self._programs[key] = self.emitter(backward, recipe, snapshot.rule).finish()
            self.recompiles += [Fallback("the step was compiled again", _change(x, recipe)) for x in earlier[-1:]]
        program = self._programs[key]
        if self._options.strict and (fallbacks := program.executable.fallbacks):
            raise Obstacle(f"{fallbacks[0].name} has no generated code", place_of(fallbacks[0].source))
        return program

    def _address_for(self, role: update.Role, weights: list[Weight], snapshot: Snapshot) -> int:
        index, name = role
        match name:
            case update.NUMBER:
                return _address(snapshot.numbers, index)
            case update.LIMIT:
                assert self._limit
                return _address(self._limit)
            case update.SUM_IS_PENDING:
                return _address(_TRUE if weights[index].parameter in self._accumulation.pending else _FALSE)
            case update.STATE_IS_NEW:
                return _address(_TRUE if weights[index].new_state else _FALSE)
        return weights[index].memory[name].data_ptr()


def _change(old: update.Recipe, new: update.Recipe) -> str:
    if (old.forms is None) != (new.forms is None):
        return "calls that accumulate and calls that update have a program each"
    if old.forms != new.forms:
        return "a setting of the optimizer changed that decides its formula"
    return "the trained parameters, or the layout of their state, changed"


def _is_repeated_on_failure() -> bool:
    """For the loss function's own `except`. An error from a signal's handler would then repeat a finished update."""
    return any(frame.f_globals is vars(exception_handlers) for frame, _ in traceback.walk_stack(None))


def _refuse_gradient_hooks(snapshot: Snapshot) -> None:
    if snapshot.has_gradient_hooks():
        raise Obstacle("a parameter has a gradient hook")


def require_owned(trained: Sequence[torch.Tensor], snapshot: Snapshot) -> None:
    for tensor in trained:
        if id(tensor) not in snapshot.group_numbers:
            raise Obstacle(f"{describe(tensor)} needs a gradient, but is not one of the optimizer's parameters")
