"""How each known optimizer's settings and state map onto its update in the IR."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.optim import lr_scheduler

from graphkiln.compat.training import GLOBAL_STEP_HOOKS, step_hooks_of
from graphkiln.ir import Node
from graphkiln.ir.library import optimizers
from graphkiln.training.optimizers.lamb import Lamb, step_count_dtype

Group = dict[str, Any]
Update = Callable[..., tuple[Node, ...]]
STEP_COUNT = "step"


class Form(NamedTuple):
    """The settings of a parameter group that change the compiled update. The others are run-time scalars."""

    rule: "Rule"
    state: tuple[str | None, ...]  # keys of `optimizer.state`, as the update takes them; None where unused
    decays: bool
    switches: tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """`update` takes the weight, the gradient, the state, the numbers and, by name, the switches."""

    update: Update
    numbers: Callable[[Group], tuple[Any, ...]]  # The last is the weight decay.
    state: Callable[[Group], tuple[str | None, ...]]
    switches: Mapping[str, str]  # the group's key for each
    marks_first_step: bool = False  # `update` is also told whether the state is new

    def settings(self, group: Group) -> tuple[Any, ...]:
        """What the form follows from. Each call reads it."""
        return self.state(group), bool(group["weight_decay"]), *map(group.__getitem__, self.switches.values())

    def form(self, group: Group) -> Form:
        state, decays, *switches = self.settings(group)
        return Form(self, state, decays, tuple(map(bool, switches)))


def _adam_numbers(group: Group) -> tuple[Any, ...]:
    beta1, beta2 = group["betas"]
    return group["lr"], beta1, beta2, group["eps"], group["weight_decay"]


_MOMENTS = STEP_COUNT, "exp_avg", "exp_avg_sq"
_MAXIMIZE = {"maximize": "maximize"}
_ADAM = Rule(
    optimizers.adam,
    numbers=_adam_numbers,
    state=lambda group: (*_MOMENTS, "max_exp_avg_sq" if group["amsgrad"] else None),
    switches={"decoupled": "decoupled_weight_decay", **_MAXIMIZE},
)
RULES: dict[type[torch.optim.Optimizer], Rule] = {
    torch.optim.SGD: Rule(
        optimizers.sgd,
        numbers=itemgetter("lr", "momentum", "dampening", "weight_decay"),
        state=lambda group: ("momentum_buffer" if group["momentum"] else None,),
        switches={"nesterov": "nesterov", **_MAXIMIZE},
        marks_first_step=True,
    ),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: Rule(
        optimizers.rmsprop,
        numbers=itemgetter("lr", "alpha", "eps", "momentum", "weight_decay"),
        state=lambda group: (
            STEP_COUNT,
            "square_avg",
            "momentum_buffer" if group["momentum"] > 0 else None,
            "grad_avg" if group["centered"] else None,
        ),
        switches=_MAXIMIZE,
    ),
    torch.optim.Adagrad: Rule(
        optimizers.adagrad,
        numbers=itemgetter("lr", "lr_decay", "eps", "weight_decay"),
        state=lambda group: (STEP_COUNT, "sum"),
        switches=_MAXIMIZE,
    ),
    Lamb: Rule(optimizers.lamb, numbers=_adam_numbers, state=lambda group: _MOMENTS, switches=_MAXIMIZE),
}


def rule_for(optimizer: torch.optim.Optimizer) -> Rule | None:
    """None if its `step` may do anything else than the rule, and so has to be traced."""
    if type(optimizer) not in RULES or any(step_hooks_of(optimizer)) or any(GLOBAL_STEP_HOOKS):
        return None
    return None if "step" in optimizer.__dict__ and has_replaced_step(optimizer) else RULES[type(optimizer)]


def has_replaced_step(optimizer: torch.optim.Optimizer) -> bool:
    """A stock scheduler wraps `step` only to note that it was called."""
    step: Any = optimizer.step
    is_schedulers = getattr(step, "__globals__", None) is lr_scheduler.__dict__
    return getattr(step, "__wrapped__" if is_schedulers else "__func__", None) is not type(optimizer).step


def initial_state(optimizer: torch.optim.Optimizer, group: Group, parameter: torch.Tensor, key: str) -> torch.Tensor:
    if key == STEP_COUNT:
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.zeros((), dtype=step_count_dtype(group), device=device)
    value = optimizer.defaults["initial_accumulator_value"] if key == "sum" else 0
    return torch.full_like(parameter, complex(value, value) if parameter.is_complex() else value)
