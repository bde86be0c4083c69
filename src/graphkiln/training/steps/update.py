"""Extends a traced forward and backward pass with accumulation, clipping and the optimizer's update."""

from collections.abc import Hashable
from typing import NamedTuple

from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.tracing.aliases import Alias
from graphkiln.frontends.torch.tracing.trace import Executable, Trace
from graphkiln.ir import DType, Node, Ref, Tensor, located, ops
from graphkiln.ir.library.optimizers import clipped_by_norm, squared_norm
from graphkiln.ir.locations import UPDATE
from graphkiln.training.loss.graph import Backward
from graphkiln.training.optimizers.rules import Form, Rule, Update

# What an extra parameter of the program stands for: (a weight's or a number's index, a role or a key of the state).
Role = tuple[int, str]
NUMBER, LIMIT = "@number", "@limit"
WEIGHT, SUM, SUM_IS_PENDING, STATE_IS_NEW = "@weight", "@sum", "@sum_is_pending", "@state_is_new"


class Target(NamedTuple):
    """One weight to train."""

    position: int | None  # among the inputs; None if its whole gradient comes from earlier calls
    group: int
    memory: tuple[tuple[str, Layout], ...]  # the tensors that come beside the inputs, by role or key


class Recipe(NamedTuple):
    """The cache key of a step's program, beside its trace."""

    targets: tuple[Target, ...]
    forms: tuple[Form, ...] | None  # None on a call that only accumulates
    numbers_per_group: int
    clips: bool
    memory_budget: int | None
    target: str | None
    exchange: Hashable  # what other ranks add, if there are any


class StepProgram(NamedTuple):
    executable: Executable
    roles: list[Role]  # of the executable's extra parameters


class UpdateEmitter:
    """Emits the IR for accumulation, clipping and the update after a backward pass, and compiles the whole."""

    def __init__(self, backward: Backward, recipe: Recipe, rule: Rule) -> None:
        self._backward, self._recipe, self._rule = backward, recipe, rule
        self._trace = Trace(backward.imported, backward.gradients if recipe.forms else ())
        self._extras: dict[Role, Node] = {}
        self._tensors: dict[Role, Alias] = {}

    def finish(self) -> StepProgram:
        recipe = self._recipe
        gradients = self._gradients()
        if recipe.forms and recipe.clips and gradients:
            with located("clip_grad_norm"):
                clipped = clipped_by_norm([*gradients.values()], self._scalar(0, LIMIT), self._squared_norm(gradients))
            gradients = dict(zip(gradients, clipped, strict=True))
        self._apply(gradients)
        executable = self._trace.finish(
            range(self._backward.output_count),
            list(self._extras.values()),
            memory_budget=recipe.memory_budget,
            target=recipe.target,
        )
        return StepProgram(executable, list(self._extras))

    def _gradients(self) -> dict[int, Node]:
        return {index: self._total_gradient(index) for index in range(len(self._recipe.targets))}

    def _squared_norm(self, gradients: dict[int, Node]) -> Node:
        return squared_norm([*gradients.values()])

    def _apply(self, gradients: dict[int, Node]) -> None:
        recipe = self._recipe
        for index, gradient in gradients.items():
            with located(self._name(index) + (UPDATE if recipe.forms else "/accumulate")):
                if recipe.forms:
                    self._update(index, gradient, recipe.forms[recipe.targets[index].group])
                else:
                    self._write(index, SUM, gradient)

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

    def _update(self, index: int, gradient: Node, form: Form) -> None:
        group, count = self._recipe.targets[index].group, self._recipe.numbers_per_group
        *numbers, decay = (self._scalar(group * count + offset, NUMBER) for offset in range(count))
        weight, *state = self._formula(index)(
            self._weight(index),
            gradient,
            *(key and self._read(index, key) for key in form.state),
            *numbers,
            decay if form.decays else None,
            *([self._scalar(index, STATE_IS_NEW)] if self._rule.marks_first_step else []),
            **dict(zip(self._rule.switches, form.switches, strict=True)),
        )
        self._set_weight(index, weight)
        for key, value in zip(filter(None, form.state), state, strict=True):
            self._write(index, key, value)

    def _formula(self, index: int) -> Update:
        return self._rule.update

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
            name = f"{key}{index}" if role[1] in (NUMBER, LIMIT) else f"{self._name(index)}/{key}"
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
