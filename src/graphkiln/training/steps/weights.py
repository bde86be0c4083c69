"""Gathers the tensors that a program reads and writes for each weight."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from graphkiln.frontends.torch.aten.layouts import Layout, is_plain
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.lamb import Lamb
from graphkiln.training.optimizers.parameters import describe, is_like
from graphkiln.training.optimizers.rules import STEP_COUNT, Form, Group, initial_state
from graphkiln.training.steps.update import Target


@dataclass
class Weight:
    """A trained parameter, with its optimizer state and its accumulated gradient.

    With no `group`, it is another tensor that a traced optimizer uses.
    """

    parameter: torch.Tensor
    position: int | None
    group: int | None
    memory: dict[str, torch.Tensor] = field(default_factory=dict)  # by role, or by key of the state
    new_state: dict[str, torch.Tensor] = field(default_factory=dict)  # the optimizer's once a step succeeds

    def add_state(self, optimizer: torch.optim.Optimizer, group: Group, form: Form, model: torch.Tensor) -> None:
        """`model` is what the state looks like: the parameter, or this rank's shard of it."""
        if model.is_complex() and isinstance(optimizer, Lamb):
            raise Obstacle("Lamb takes no complex parameters")
        state = optimizer.state.get(self.parameter, {})
        for key in filter(None, form.state):
            value = state.get(key)
            if value is None and (not state or form.rule.marks_first_step):
                value = self.new_state[key] = initial_state(optimizer, group, model, key)
            is_count = isinstance(value, torch.Tensor) and value.ndim == 0 and value.is_floating_point()
            if value is None or not (is_count if key == STEP_COUNT else is_like(value, model)):
                raise Obstacle(f"the optimizer's {key} is missing or does not fit {describe(self.parameter)}")
            self.memory[key] = value

    @property
    def target(self) -> Target:
        layouts = tuple((name, _dense_layout(tensor)) for name, tensor in self.memory.items())
        return Target(self.position, self.group, layouts)


def _dense_layout(tensor: torch.Tensor) -> Layout:
    if not is_plain(tensor) or (layout := Layout.of(tensor)).memory_order is None:
        raise Obstacle(f"the optimizer holds {describe(tensor)} that is not a plain, dense array")
    return layout


def refuse_shared_memory(weights: Sequence[Weight]) -> None:
    tensors = {id(weight.parameter): weight.parameter for weight in weights}
    others = [tensor for weight in weights for tensor in weight.memory.values() if tensor is not weight.parameter]
    spans = sorted(_spans([*tensors.values(), *others]))
    repeats = any(n > 1 and s == 0 for x in tensors.values() for n, s in zip(x.shape, x.stride(), strict=True))
    if repeats or any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise Obstacle("parameters or optimizer state share memory")


def _spans(tensors: Iterable[torch.Tensor]) -> Iterable[tuple[int, int]]:
    for tensor in tensors:
        if length := tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).physical.nbytes:
            assert isinstance(length, int)
            yield tensor.data_ptr(), tensor.data_ptr() + length
