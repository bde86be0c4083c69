"""A small network's step with each of PyTorch's dense optimizers: in eager, traced, and by its rule if it has one."""

from collections.abc import Iterator

import torch
from torch import nn, optim

import graphkiln
from benchmarks.timing import median_seconds
from graphkiln.training.optimizers.rules import RULES

KINDS = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, graphkiln.Lamb),
    *(optim.NAdam, optim.RAdam, optim.Adafactor, optim.Adadelta, optim.Adamax, optim.ASGD, optim.Rprop, optim.Muon),
)
WARM_STEPS = 8  # RAdam changes its formula at the sixth.


def _seconds(kind: type[optim.Optimizer], compiles: bool, device: str, duration: float) -> float:
    torch.manual_seed(0)
    layers = nn.Linear(256, 512, bias=False), nn.GELU(), nn.Linear(512, 256, bias=False)  # Muon takes only matrices.
    model, x = nn.Sequential(*layers).to(device), torch.randn(64, 256, device=device)
    optimizer = kind(model.parameters(), lr=1e-3, **{"momentum": 0.9} if issubclass(kind, optim.SGD) else {})

    def loss() -> torch.Tensor:
        return nn.functional.mse_loss(model(x), x)

    def eager() -> torch.Tensor:
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return value

    step = graphkiln.train_step(loss, optimizer, strict=True) if compiles else eager
    for _ in range(WARM_STEPS):
        step()
    return median_seconds(lambda: step().item(), duration)


def rows(names: list[str] | None, device: str, duration: float) -> Iterator[str]:
    yield "| optimizer | eager, ms | traced, ms | rule, ms | `train_step` over eager |\n| --- | --- | --- | --- | --- |"
    for kind in KINDS:
        if not names or kind.__name__ in names:
            eager = _seconds(kind, False, device, duration)
            traced = _seconds(type(kind.__name__, (kind,), {}), True, device, duration)  # A subclass has no rule.
            rule = _seconds(kind, True, device, duration) if kind in RULES else None
            times = " | ".join(f"{1e3 * seconds:.3f}" if seconds else "" for seconds in (eager, traced, rule))
            yield f"| {kind.__name__} | {times} | {eager / (rule or traced):.2f}x |"
