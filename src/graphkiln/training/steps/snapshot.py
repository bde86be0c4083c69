"""The optimizers' groups and state at one moment, with a quick test of whether they are still the same."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from operator import attrgetter, is_
from typing import Any

import torch

from graphkiln.compat.training import gradient_hooks_of
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.training.loss.obstacles import Obstacle
from graphkiln.training.optimizers.rules import rule_for
from graphkiln.training.optimizers.tracing.tracer import OptimizerTracer

_address_of = torch.Tensor.data_ptr
_gradient_of = attrgetter("grad")
_flatten = chain.from_iterable


def _members(optimizers: Iterable[torch.optim.Optimizer], with_rules: Iterable[torch.optim.Optimizer]) -> list[Any]:
    """Every object whose replacement makes an address stale. Without a rule, a tracer watches the state."""
    members: list[Any] = []
    for optimizer in with_rules:
        members += optimizer.state
        members += _flatten(map(dict.values, optimizer.state.values()))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            members.append(group)
            members += group["params"]
    return members


def _has_address(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value)


class Snapshot:
    """Guards the addresses that programs hold, and keeps the hyperparameters in an array that they read."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], tracers: Sequence[OptimizerTracer]) -> None:
        """Each optimizer comes with a tracer, which is used only if it has no rule."""
        self._optimizers, self._rules = optimizers, list(map(rule_for, optimizers))
        self.tracers = [tracer for tracer, rule in zip(tracers, self._rules, strict=True) if not rule]
        self.groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        owners = [optimizer for optimizer, _ in self.groups]
        self.traced_groups = {tracer: owners.index(tracer.optimizer) for tracer in self.tracers}  # the first of each
        self._parameters = [weight for _, group in self.groups for weight in group["params"]]
        self.group_numbers = {id(x): n for n, (_, group) in enumerate(self.groups) for x in group["params"]}
        if len(self.group_numbers) < len(self._parameters):
            raise Obstacle("the optimizer lists a parameter twice")
        if any(group.get("differentiable") for _, group in self.groups):
            raise Obstacle("the optimizer is differentiable")
        rules = [(rule_for(optimizer), group) for optimizer, group in self.groups]
        self._ruled = [(rule, group) for rule, group in rules if rule]
        self.forms = tuple(rule.form(group) if rule else None for rule, group in rules)
        self._settings = [(rule.settings, group, rule.settings(group)) for rule, group in self._ruled]
        counts = (len(rule.numbers(group)) if rule else 0 for rule, group in rules)
        self.number_starts = tuple(accumulate(counts, initial=0))
        self._with_rules = list(filter(rule_for, optimizers))
        self._members = _members(optimizers, self._with_rules)
        self._tensors = list(dict.fromkeys(filter(_has_address, self._members)))
        self._addresses = list(map(_address_of, self._tensors))
        # While these live, no other tensor can take their place at the same address.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._accumulators: dict[torch.Tensor, Any] = {}
        self._accumulator_hooks: list[Any] = []
        self._no_gradients = [None] * len(self._parameters)
        self.numbers = self._read_numbers()

    def is_current(self) -> bool:
        for read, group, settings in self._settings:
            if read(group) != settings:
                return False
        members = _members(self._optimizers, self._with_rules)
        return (
            list(map(rule_for, self._optimizers)) == self._rules
            and len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and list(map(_address_of, self._tensors)) == self._addresses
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
        numbers = array("d")
        for rule, group in self._ruled:
            numbers.extend(rule.numbers(group))
        return numbers
