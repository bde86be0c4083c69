"""An optimizer's groups and state at one moment, with a quick test of whether they are still the same."""

from array import array
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from graphkiln.compat.training import gradient_hooks_of
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.optimizers.rules import RULES

_address_of = torch.Tensor.data_ptr
_gradient_of = attrgetter("grad")
_flatten = chain.from_iterable


def _members(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Every object whose replacement makes an address stale."""
    state = optimizer.state
    members = [*state, *_flatten(map(dict.values, state.values()))]
    for group in optimizer.param_groups:
        members.append(group)
        members += group["params"]
    return members


def _has_address(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value)


class Snapshot:
    """Guards the addresses that programs hold, and keeps the hyperparameters in an array that they read."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.rule = RULES[type(optimizer)]
        self._optimizer, self._groups = optimizer, list(optimizer.param_groups)
        self._parameters = parameters_of(optimizer)
        self.group_numbers = {id(weight): n for n, group in enumerate(self._groups) for weight in group["params"]}
        if len(self.group_numbers) < len(self._parameters):
            raise Obstacle("the optimizer lists a parameter twice")
        if any(group.get("differentiable") or group.get("capturable") for group in self._groups):
            raise Obstacle("the optimizer is differentiable or capturable")
        self.forms = tuple(map(self.rule.form, self._groups))
        self._members = _members(optimizer)
        self._tensors = list(dict.fromkeys(filter(_has_address, self._members)))
        self._addresses = list(map(_address_of, self._tensors))
        # While these live, no other tensor can take their place at the same address.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._accumulators: dict[torch.Tensor, Any] = {}
        self._accumulator_hooks: list[Any] = []
        self._no_gradients = [None] * len(self._parameters)
        self.numbers = self._read_numbers()

    def is_current(self) -> bool:
        members = _members(self._optimizer)
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and list(map(_address_of, self._tensors)) == self._addresses
            and tuple(map(self.rule.form, self._groups)) == self.forms
        )

    def has_gradient_hooks(self) -> bool:
        return any(_flatten(map(gradient_hooks_of, self._parameters))) or any(self._accumulator_hooks)

    def watch_accumulator(self, parameter: torch.Tensor) -> None:
        """An autograd node does not list its hooks, but the handle of a new one leads to them."""
        if parameter.requires_grad and parameter not in self._accumulators:
            node = self._accumulators[parameter] = torch.autograd.graph.get_gradient_edge(parameter).node
            for register in (node.register_prehook, node.register_hook):
                with register(lambda *_: None) as handle:
                    self._accumulator_hooks.append(handle.hooks_dict_ref())

    def has_gradients(self) -> bool:
        return list(map(_gradient_of, self._parameters)) != self._no_gradients

    def refresh_numbers(self) -> None:
        """Overwrites `numbers` in place, since programs hold its addresses."""
        self.numbers[:] = self._read_numbers()

    def _read_numbers(self) -> "array[float]":
        return array("d", [*_flatten(map(self.rule.numbers, self._groups))])
