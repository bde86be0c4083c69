"""Extends a traced forward and backward pass with accumulation, clipping and the optimizer's update."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.tracing.aliases import Alias
from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.trace import Executable, Trace
from graphkiln.ir import DType, Graph, Node, Ref, Tensor, located, ops
from graphkiln.ir.library import optimizers
from graphkiln.ir.locations import UPDATE
from graphkiln.training.loss.graph import Backward
from graphkiln.training.optimizers.rules import Form, Rule, Update

# What an extra parameter of the program stands for: (a weight's or a number's index, a role or a key of the state).
Role = tuple[int, str]
NUMBER, TRACED_NUMBER = "@number", "@traced_number"
LIMIT, VALUE_LIMIT, INVERSE_SCALE, NORM, OVERFLOW = "@limit", "@value_limit", "@inverse_scale", "@norm", "@overflow"
WEIGHT, GRADIENT = "@weight", "@gradient"
SUM, SUM_IS_PENDING, STATE_IS_NEW = "@sum", "@sum_is_pending", "@state_is_new"
_OF_NO_WEIGHT = NUMBER, TRACED_NUMBER, LIMIT, VALUE_LIMIT, INVERSE_SCALE, NORM, OVERFLOW
_SEED_STEP = 0x2545F4914F6CDD1D  # A traced optimizer must not draw the loss function's random numbers.


class Target(NamedTuple):
    """One weight to train, or with no group, another tensor that a traced optimizer uses."""

    position: int | None  # among the inputs; None if its whole gradient comes from earlier calls
    group: int | None
    memory: tuple[tuple[str, Layout], ...]  # the tensors that come beside the inputs, by role or key


class Traced(NamedTuple):
    """The update of an optimizer that has no rule."""

    text: str  # of its graph
    inputs: tuple[Role | None, ...]  # None, or left off the end, where the graph does not use one
    written: tuple[int, ...]  # the target of each result
    first_group: int


class Treatment(NamedTuple):
    """What happens to the gradients before an update."""

    unscales: bool
    skips: bool
    norm: DType | None  # in which it is reported
    clips: bool
    clips_values: bool


class Recipe(NamedTuple):
    """The cache key of a step's program, beside its trace."""

    targets: tuple[Target, ...]
    forms: tuple[Form | None, ...] | None  # of each group that has a rule; None on a call that only accumulates
    number_starts: tuple[int, ...]  # of each group
    traced: tuple[Traced, ...]
    treatment: Treatment
    memory_budget: int | None
    target: str | None
    exchange: Hashable  # what other ranks add, if there are any


class StepProgram(NamedTuple):
    executable: Executable
    roles: list[Role]  # of the executable's extra parameters


class UpdateEmitter:
    """Emits the IR for accumulation, clipping and the update after a backward pass, and compiles the whole."""

    def __init__(self, backward: Backward, recipe: Recipe, graphs: Sequence[Imported]) -> None:
        """`graphs` are those of the recipe's traced updates."""
        self._backward, self._recipe, self._graphs = backward, recipe, graphs
        written = (recipe.targets[index].position for traced in recipe.traced for index in traced.written)
        writes = [*backward.gradients, *(position for position in written if position is not None)]
        self._trace = Trace(backward.imported, writes if recipe.forms else ())
        self._extras: dict[Role, Node] = {}
        self._tensors: dict[Role, Alias] = {}
        self._is_finite: Node | None = None

    def finish(self) -> StepProgram:
        recipe = self._recipe
        gradients = self._gradients()
        self._apply(self._treated(gradients) if recipe.forms and gradients else gradients)
        executable = self._trace.finish(
            range(self._backward.output_count),
            list(self._extras.values()),
            memory_budget=recipe.memory_budget,
            target=recipe.target,
        )
        return StepProgram(executable, list(self._extras))

    def _gradients(self) -> dict[int, Node]:
        targets = enumerate(self._recipe.targets)
        return {index: self._total_gradient(index) for index, target in targets if target.group is not None}

    def _total(self, measure: Callable[[Sequence[Node]], Node], gradients: dict[int, Node]) -> Node:
        return measure([*gradients.values()])

    def _treated(self, gradients: dict[int, Node]) -> dict[int, Node]:
        treatment = self._recipe.treatment

        def mapped(function: Callable[[Node, Node], Node], scalar: Node) -> dict[int, Node]:
            return {index: function(gradient, scalar) for index, gradient in gradients.items()}

        with located("skip_nonfinite"):
            if treatment.unscales:
                gradients = mapped(optimizers.scaled, self._scalar(0, INVERSE_SCALE))
            if treatment.skips:
                count = self._total(optimizers.nonfinite_count, gradients)
                self._report(OVERFLOW, count)
                self._is_finite = count < 0.5
        with located("clip_grad_norm"):
            if treatment.norm:
                norm = ops.elementwise("sqrt", self._total(optimizers.squared_norm, gradients))
                self._report(NORM, ops.cast(norm, treatment.norm))
            if treatment.clips:
                gradients = mapped(optimizers.scaled, optimizers.clipping_factor(norm, self._scalar(0, LIMIT)))
            if treatment.clips_values:
                gradients = mapped(optimizers.clipped_by_value, self._scalar(0, VALUE_LIMIT))
        return gradients

    def _report(self, name: str, value: Node) -> None:
        self._trace.effects.assign(self._extra((0, name), Ref(value.tensor)), value)

    def _apply(self, gradients: dict[int, Node]) -> None:
        """Optimizers take their turns, since a hook of one may read the weights of another."""
        recipe, first_group, first_number = self._recipe, 0, 0
        for order, (traced, imported) in enumerate(zip(recipe.traced, self._graphs, strict=True), 1):
            self._apply_rules(gradients, range(first_group, first_group := traced.first_group))
            self._update_as_traced(traced, imported, gradients, first_number, order)
            first_number += sum(role is not None and role[1] == TRACED_NUMBER for role in traced.inputs)
        self._apply_rules(gradients, range(first_group, len(recipe.number_starts)))

    def _apply_rules(self, gradients: dict[int, Node], groups: range) -> None:
        recipe = self._recipe
        for index, gradient in gradients.items():
            if (group := recipe.targets[index].group) is not None and group in groups:
                with located(self._name(index) + (UPDATE if recipe.forms else "/accumulate")):
                    if not recipe.forms:
                        self._write(index, SUM, gradient)
                    elif form := recipe.forms[group]:
                        self._update(index, gradient, form, range(*recipe.number_starts[group : group + 2]))

    def _name(self, index: int) -> str:
        position = self._recipe.targets[index].position
        return f"weight{index}" if position is None else str(self._trace.parameters[position].attrs["name"])

    def _total_gradient(self, index: int) -> Node:
        target = self._recipe.targets[index]
        if target.position is None:
            return self._read(index, SUM)
        gradient: Node = self._trace.results[self._backward.gradients[target.position]]
        return gradient + self._pending_sum(index) if SUM in dict(target.memory) else gradient

    def _pending_sum(self, index: int) -> Node:
        return ops.select(self._scalar(index, SUM_IS_PENDING) > 0, self._read(index, SUM), 0)

    def _update(self, index: int, gradient: Node, form: Form, number_indices: range) -> None:
        *numbers, decay = (self._scalar(number, NUMBER) for number in number_indices)
        old_weight = self._weight(index)
        weight, *state = self._formula(index, form.rule)(
            old_weight,
            gradient,
            *(key and self._read(index, key) for key in form.state),
            *numbers,
            decay if form.decays else None,
            *([self._scalar(index, STATE_IS_NEW)] if form.rule.marks_first_step else []),
            **dict(zip(form.rule.switches, form.switches, strict=True)),
        )
        self._set_weight(index, self._unless_skipped(weight, old_weight))
        for key, value in zip(filter(None, form.state), state, strict=True):
            self._write(index, key, self._unless_skipped(value, self._read(index, key)))

    def _update_as_traced(
        self, traced: Traced, imported: Imported, gradients: dict[int, Node], first_number: int, order: int
    ) -> None:
        def memory(role: Role | None, layout: Layout | None) -> Node:
            assert layout
            if role is None:
                return ops.constant(0, layout.dtype, layout.physical.shape)
            index, name = role
            if name == TRACED_NUMBER:
                return self._scalar(first_number + index, name)
            value = self._weight(index) if name == WEIGHT else ops.cast(gradients[index], layout.dtype)
            return Alias.holding(value, layout).memory().read()

        graph, seed = imported.graph, self._backward.imported.graph.parameters[-1]
        memories = list(itertools.starmap(memory, itertools.zip_longest(traced.inputs, imported.signature.layouts)))
        seed = ops.elementwise("xor", seed, ops.constant(_SEED_STEP // order, DType.I64))
        ends = Graph(graph.parameters, [*graph.outputs, *graph.effects]).inlined([*memories, seed])
        self._trace.effects.include(ends[len(graph.outputs) :])
        for index, result in zip(traced.written, imported.results, strict=True):
            with located(self._name(index) + UPDATE):
                self._set_weight(index, self._unless_skipped(ends[result.value], self._weight(index)))

    def _unless_skipped(self, new: Node, old: Node) -> Node:
        return ops.select(self._is_finite, new, old) if self._is_finite else new

    def _formula(self, index: int, rule: Rule) -> Update:
        return rule.update

    def _weight(self, index: int) -> Node:
        position = self._recipe.targets[index].position
        return self._read(index, WEIGHT) if position is None else self._trace.value(position)

    def _set_weight(self, index: int, value: Node) -> None:
        if (position := self._recipe.targets[index].position) is None:
            self._write(index, WEIGHT, value)
        else:
            self._trace.assign(position, value)

    def _extra(self, role: Role, kind: Tensor | Ref) -> Node:
        if role not in self._extras:
            index, key = role[0], role[1].removeprefix("@")
            name = f"{key}{index}" if role[1] in _OF_NO_WEIGHT else f"{self._name(index)}/{key}"
            self._extras[role] = ops.parameter(name, kind)
        return self._extras[role]

    def _scalar(self, index: int, name: str) -> Node:
        return self._extra((index, name), Tensor(DType.F64, ()))

    def _read(self, index: int, name: str) -> Node:
        layout = dict(self._recipe.targets[index].memory)[name]
        memory = self._trace.effects.load(self._extra((index, name), Ref(layout.physical)))
        self._tensors[index, name] = Alias.over(memory, layout)
        return self._tensors[index, name].read()

    def _write(self, index: int, name: str, value: Node) -> None:
        tensor = self._tensors[index, name]
        tensor.write(value)
        self._trace.effects.assign(self._extras[index, name], tensor.root.read())
