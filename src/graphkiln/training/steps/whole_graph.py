"""Runs a step as one compiled program. Addresses and programs are cached while the optimizer's structure holds."""

import traceback
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from graphkiln.compat.pytrees import tree_leaves
from graphkiln.compat.tensors import increment_versions, storage_address
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.capture import exception_handlers
from graphkiln.frontends.torch.tracing.executable import Binding, picker
from graphkiln.frontends.torch.tracing.trace import Executable
from graphkiln.ir.locations import place_of
from graphkiln.training.loss.graph import Backward, LossGraph
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.parameters import describe, is_like
from graphkiln.training.optimizers.tracing.tracer import OptimizerTracer
from graphkiln.training.steps import update
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.launches import Launch, reports_for, treatment_for
from graphkiln.training.steps.snapshot import Snapshot
from graphkiln.training.steps.traced_updates import Connections, refusals_as_obstacles, update_for
from graphkiln.training.steps.weights import Weight, refuse_shared_memory

_FALSE, _TRUE = array("d", [0]), array("d", [1])


def _address(numbers: "array[float]", index: int = 0) -> int:
    return numbers.buffer_info()[0] + index * numbers.itemsize


class WholeStep:
    """Finds or compiles the program for a captured loss graph and the optimizer's state, and runs it."""

    emitter = update.UpdateEmitter

    def __init__(self, context: StepContext) -> None:
        self._optimizers, self._accumulation, self._context = context.optimizers, context.accumulation, context
        self._deferral, self._reach, self._options = context.deferral, context.reach, context.settings.options
        self._scaling, self._outcome = context.scaling, context.outcome
        self._tracers = list(map(OptimizerTracer, context.optimizers))
        scalars = {update.LIMIT: context.settings.clip_grad_norm, update.VALUE_LIMIT: context.settings.clip_grad_value}
        self._scalars = {name: array("d", [x or 0]) for name, x in (scalars | {update.INVERSE_SCALE: 1}).items()}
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
        if snapshot is None or (snapshot.tracers and not _are_current(snapshot.tracers)) or not snapshot.is_current():
            self._snapshot, self._launches = None, {}
            snapshot = self._snapshot = self._new_snapshot()
        for tracer in snapshot.tracers:
            if tracer.is_doubtful:
                with refusals_as_obstacles(tracer):
                    tracer.require_hope()
        _refuse_gradient_hooks(snapshot)
        snapshot.refresh_numbers()
        if self._scaling:
            self._scalars[update.INVERSE_SCALE][0] = self._scaling.inverse_scale()
        launch, binding = self._launch_for(graph, inputs, snapshot)
        if not launch.storages.isdisjoint(map(storage_address, launch.other_inputs(inputs))):
            raise Obstacle("the loss function reads optimizer state, or a weight that only earlier calls trained")
        if not (has_gradients := snapshot.has_gradients()) and launch.needs_bookkeeping is False:
            return self._execute(launch, binding, inputs)
        self._deferral.begin(until_pause=True)
        outputs = self._execute(launch, binding, inputs)
        self._record_success(launch, snapshot)
        if has_gradients:
            for optimizer in self._optimizers:
                optimizer.zero_grad()
        self.unreviewed = (launch, outputs) if launch.needs_bookkeeping is None else None
        return outputs

    def review(self, result: Any) -> None:
        """An output that the call has not returned went into an attribute of the user's, or into an input's `grad`."""
        assert self.unreviewed
        (launch, outputs), self.unreviewed = self.unreviewed, None
        launch.needs_bookkeeping = not set(map(id, outputs)) <= set(map(id, tree_leaves(result)))

    def _new_snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._optimizers.members, self._tracers)
        _are_current(snapshot.tracers)
        return snapshot

    def _backward_for(self, graph: LossGraph, inputs: Sequence[Any]) -> Backward:
        return graph.backward_for(inputs, self._accumulation.divisor)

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
        if launch.norm is not None:
            self._outcome.norm = launch.norm
        return outputs

    def _record_success(self, launch: Launch, snapshot: Snapshot) -> None:
        overflowed = launch.overflow is not None and bool(launch.overflow)
        if not overflowed:
            for weight in launch.weights:
                if weight.new_state:
                    optimizer, _ = snapshot.groups[snapshot.group_numbers[id(weight.parameter)]]
                    optimizer.state[weight.parameter].update(weight.new_state)
            for tracer, traced in zip(snapshot.tracers, launch.traced, strict=False):
                tracer.commit(traced)
        if launch.overflow is not None:
            self._context.note_overflow(overflowed)
        self._accumulation.advance(weight.parameter for weight in launch.weights)

    def _key(self, graph: LossGraph, inputs: Sequence[Any]) -> Hashable:
        """Another model of the same shape passes Dynamo's guards, so weights are matched at each call."""
        accumulation = self._accumulation
        return graph, accumulation.is_due, *map(id, graph.trained_inputs(inputs)), *map(id, accumulation.pending)

    def _launch_for(self, graph: LossGraph, inputs: Sequence[Any], snapshot: Snapshot) -> tuple[Launch, Binding]:
        for launch in self._launches.get(self._key(graph, inputs), ()):
            if (binding := launch.executable.binding_for(inputs)) and (not launch.traced or launch.traces_hold(inputs)):
                return launch, binding
        require_owned(graph.trained_inputs(inputs), snapshot)  # Spares a trace that would be of no use.
        launch = self._new_launch(self._backward_for(graph, inputs), inputs, snapshot)
        if not launch.makes_state:
            self._launches.setdefault(self._key(graph, inputs), []).append(launch)
        binding = launch.executable.binding_for(inputs)
        assert binding, "the trace was chosen for these inputs"
        return launch, binding

    def _new_launch(self, backward: Backward, inputs: Sequence[Any], snapshot: Snapshot) -> Launch:
        weights = self._gather_weights(backward, inputs, snapshot)
        for weight in weights:
            snapshot.watch_accumulator(weight.parameter)
        _refuse_gradient_hooks(snapshot)
        trained, is_due = [weight.parameter for weight in weights], self._accumulation.is_due
        for tracer in snapshot.tracers:
            if not (is_due or tracer.has_succeeded):  # One that turns out to need a closure needs this batch too.
                update_for(tracer, trained)
        connections = Connections(snapshot.traced_groups if is_due else {}, weights, backward, inputs)
        reports = reports_for(self._context, trained) if is_due else {}
        program = self._program_for(backward, weights, snapshot, connections, treatment_for(self._context, reports))
        numbers = [_address(traced.numbers, n) for traced in connections.updates for n in range(len(traced.numbers))]
        memory = [tensor for weight in weights for tensor in weight.memory.values()]
        shared = {x.position: x.parameter for x in weights[len(trained) :] if x.position is not None}
        only_read = {id(weight.parameter) for weight in weights[len(trained) :]}
        only_read -= {id(tensor) for traced in connections.updates for tensor in traced.written}
        layouts = enumerate(backward.imported.signature.layouts)
        has_writes = update.OVERFLOW in reports or any(traced.writes for traced in connections.updates)
        return Launch(
            program.executable,
            weights,
            [self._address_for(role, weights, snapshot, numbers, reports) for role in program.roles],
            [tensor for tensor in memory if id(tensor) not in only_read],
            set(map(storage_address, memory)),
            picker([i for i, layout in layouts if layout and i not in backward.gradients]),
            True if has_writes or self._accumulation.keeps_sums or _is_repeated_on_failure() else None,
            connections.updates,
            list(shared.items()),
            reports.get(update.NORM),
            reports.get(update.OVERFLOW),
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
            if accumulation.keeps_sums:
                weight.memory[update.SUM] = accumulation.sum_for(weight.parameter)
                if not is_like(weight.memory[update.SUM], weight.parameter):
                    raise Obstacle(f"the accumulated gradient does not fit {describe(weight.parameter)}")
            group = groups[id(weight.parameter)]
            if accumulation.is_due and (form := snapshot.forms[group]):
                weight.add_state(*snapshot.groups[group], form, self._state_model(weight.parameter))
        return weights

    def _program_for(
        self,
        backward: Backward,
        weights: list[Weight],
        snapshot: Snapshot,
        connections: Connections,
        treatment: update.Treatment,
    ) -> update.StepProgram:
        recipe = update.Recipe(
            targets=tuple(weight.target for weight in weights),
            forms=snapshot.forms if self._accumulation.is_due else None,
            number_starts=snapshot.number_starts,
            traced=connections.recipes,
            treatment=treatment,
            memory_budget=self._context.settings.memory_budget,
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
            graphs = [traced.imported for traced in connections.updates]
            self._programs[key] = self.emitter(backward, recipe, graphs).finish()
            self.recompiles += [Fallback("the step was compiled again", _change(x, recipe)) for x in earlier[-1:]]
        program = self._programs[key]
        if self._options.strict and (fallbacks := program.executable.fallbacks):
            raise Obstacle(f"{fallbacks[0].name} has no generated code", place_of(fallbacks[0].source))
        return program

    def _address_for(
        self,
        role: update.Role,
        weights: list[Weight],
        snapshot: Snapshot,
        traced_numbers: list[int],
        reports: dict[str, torch.Tensor],
    ) -> int:
        index, name = role
        match name:
            case update.NUMBER:
                return _address(snapshot.numbers, index)
            case update.TRACED_NUMBER:
                return traced_numbers[index]
            case update.LIMIT | update.VALUE_LIMIT | update.INVERSE_SCALE:
                return _address(self._scalars[name])
            case update.NORM | update.OVERFLOW:
                return reports[name].data_ptr()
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
    if old.traced != new.traced:
        return "the optimizer's step took another path, as it does once it has made its state"
    return "the trained parameters, or the layout of their state, changed"


def _is_repeated_on_failure() -> bool:
    """For the loss function's own `except`. An error from a signal's handler would then repeat a finished update."""
    return any(frame.f_globals is vars(exception_handlers) for frame, _ in traceback.walk_stack(None))


def _are_current(tracers: Sequence[OptimizerTracer]) -> bool:
    """Asks all of them, since each then drops what is stale."""
    return min(map(OptimizerTracer.is_current, tracers), default=True)


def _refuse_gradient_hooks(snapshot: Snapshot) -> None:
    if snapshot.has_gradient_hooks():
        raise Obstacle("a parameter has a gradient hook")


def require_owned(trained: Sequence[torch.Tensor], snapshot: Snapshot) -> None:
    for tensor in trained:
        if id(tensor) not in snapshot.group_numbers:
            raise Obstacle(f"{describe(tensor)} needs a gradient, but is not one of the optimizer's parameters")
