"""What all trainers share: choosing how much of a step is compiled, making that step, and reporting on it."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report
from graphkiln.diagnostics.torch_reports import report_on
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.ir.locations import captured
from graphkiln.runtime.collectives.transfers import name_of
from graphkiln.training.api import new_step
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.steps import advice
from graphkiln.training.steps.accumulation import Accumulation
from graphkiln.training.steps.context import Settings
from graphkiln.training.steps.step import TrainStep

NO_UPDATE = "the trainer clips and updates"  # and the forward and the backward pass are still one program
NO_STEP = "the trainer runs the whole step"


class Plan(NamedTuple):
    """The trainer's present settings. Other ones need another step."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    clip_grad_norm: float | None
    clip_grad_value: float | None
    has_ranks: bool


def overrides(what: str, owner: object, base: type, names: Sequence[str]) -> Iterator[Fallback]:
    """The methods among `names` that are not those of `base`."""
    for name in names:
        method = getattr(owner, name, None)
        if method is not None and getattr(method, "__func__", method) is not getattr(base, name, None):
            code = getattr(inspect.unwrap(method), "__code__", None)
            source = code and captured(f"{code.co_filename}:{code.co_firstlineno}")
            yield Fallback(what, f"{type(owner).__name__} has its own {name}", source)


def base_named(value: object, name: str) -> type:
    """The framework's own class, which is the last of that name among the bases."""
    return next(base for base in reversed(type(value).__mro__) if base.__name__ == name)


@contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(owner)
    earlier, attributes[name] = attributes.get(name), method
    try:
        yield
    finally:
        attributes.pop(name) if earlier is None else attributes.update({name: earlier})


class TrainerSteps(Inspectable):
    """A framework's subclass calls `prepare` between two groups of accumulated batches, and `run` for each batch."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self.settings = trainer, settings
        self._fallbacks: dict[Fallback, None] = {}  # an ordered set
        self._step: TrainStep | None = None
        self._key: Any = None
        self.compiles_step = self.compiles_update = False

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles a trainer to start other ranks."""
        return vars(self) | {"_step": None, "_key": None}

    def prepare(self, loss_fn: Callable[..., Any], plan: Plan, fallbacks: Sequence[Fallback]) -> None:
        self.compiles_update = not fallbacks
        # With no update of ours, nothing would exchange the gradients.
        self.compiles_step = not any(plan.has_ranks or fallback.what == NO_STEP for fallback in fallbacks)
        self._note([replace(x, what=NO_UPDATE if self.compiles_step else NO_STEP) for x in fallbacks])
        if self.compiles_step and (key := (plan, self.compiles_update, self.settings)) != self._key:
            self._accumulation = Accumulation(1)
            self._step, self._key = self._new_step(loss_fn, plan), key
        if self._step:
            self._step.zero_grad()

    def _note(self, fallbacks: Sequence[Fallback]) -> None:
        if new := [fallback for fallback in fallbacks if fallback not in self._fallbacks]:
            causes = "; ".join(advice.located(replace(x, source=x.source or self.settings.source)) for x in new)
            message = f"compile_trainer cannot make one compiled program: {causes}. Do without that if you can."
            if self.settings.options.strict:
                raise Unsupported(f"{message} Without strict=True, {new[0].what}.")
            budget = None if self.compiles_step else self.settings.memory_budget
            warnings.warn(f"{message} {advice.consequence(new[0].what, budget)}", stacklevel=2)
            self._fallbacks |= dict.fromkeys(new)

    def _new_step(self, loss_fn: Callable[..., Any], plan: Plan) -> TrainStep:
        settings = self.settings._replace(
            grad_scaler=plan.scaler, clip_grad_norm=plan.clip_grad_norm, clip_grad_value=plan.clip_grad_value
        )
        # A step that never updates needs an optimizer only to list the parameters.
        optimizer = (
            plan.optimizer if self.compiles_update else torch.optim.SGD(OptimizerList(plan.optimizer).parameters())
        )
        group = name_of(torch.distributed.group.WORLD) if plan.has_ranks else None
        self._listing = OptimizerList(optimizer)
        return new_step(group, False, loss_fn, self._listing, self._accumulation, settings)

    @property
    def step(self) -> TrainStep:
        assert self._step, "`prepare` has made it"
        return self._step

    def run(self, is_due: bool, *arguments: Any) -> Any:
        self._accumulation.schedule(is_due and self.compiles_update)
        if self.compiles_update:
            return self.step(*arguments)
        gradients = {parameter: parameter.grad for parameter in self._listing.parameters()}
        try:  # A step would take the trainer's sums for stale ones.
            return self.step(*arguments)
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    def report(self) -> Report:
        report = self._step.report() if self._step else report_on([], [], [], [], [])
        return replace(report, fallbacks=[*self._fallbacks, *report.fallbacks])

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: object) -> Any:
        raise TypeError("check takes no trainer. Check a train_step of its model and optimizer.")
