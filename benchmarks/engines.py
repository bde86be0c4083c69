"""Each way to run a workload, behind one interface."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import graphkiln
from benchmarks.runner import Runner, weights_of
from benchmarks.workloads import Workload

OURS = ("graphkiln", "graphkiln-compile")
CLIPPED = "graphkiln-clipped"  # runs only when it is named
# A tuned peer lays images and filters out channels-last, and Inductor then also compiles the optimizer.
TORCH_PEERS = ("eager", "eager-tuned", "inductor", "inductor-tuned")
PEERS = (*TORCH_PEERS, "jax")
ENGINES = (*OURS, *PEERS)
JAX_WORKLOADS = ("mlp", "recurrent", "wide-deep")


def supports(engine: str, suite: str, name: str, autocast: bool = False) -> bool:
    if engine == "jax":
        return suite == "training" and name in JAX_WORKLOADS and not autocast
    return suite != "inference" or engine not in ("graphkiln", CLIPPED)


def load(engine: str, name: str, workload: Workload, autocast: torch.dtype | None = None) -> Runner:
    """Imports the engine, so that loading it counts toward neither compile time nor memory.

    `autocast` covers the forward pass alone.
    """
    if engine == "jax":
        from benchmarks.jax_engine import jax_runner

        return jax_runner(name, workload)
    model = workload.model
    engine, _, is_tuned = engine.partition("-") if engine in PEERS else (engine, "", "")
    if is_tuned:
        model.to(memory_format=torch.channels_last)
        workload.inputs = tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in workload.inputs)
    compiles_optimizer = engine == "inductor" and bool(is_tuned)
    is_fused = not compiles_optimizer and not any(x.is_complex() for x in model.parameters())  # PyTorch refuses those.
    optimizer = workload.optimizer(model.parameters(), fused=is_fused or None) if workload.optimizer else None
    if optimizer and compiles_optimizer:
        optimizer.step = torch.compile(optimizer.step)
    step: Callable[[], Any]
    if engine in ("graphkiln", CLIPPED):
        assert optimizer
        limit = 1e6 if engine == CLIPPED else None  # Too high to change the results, which eager checks.
        compiled = graphkiln.train_step(model, optimizer, clip_grad_norm=limit, strict=workload.is_one_program)
        step = _under(autocast, partial(compiled, *workload.inputs))
    else:
        forward = _under(autocast, partial(_compiled(engine, workload), *workload.inputs))
        step = partial(eager_step, forward, optimizer) if optimizer else torch.no_grad()(forward)
    return Runner(
        step,
        weights=partial(weights_of, model),
        state=lambda: (
            [x for parameter in model.parameters() for x in optimizer.state[parameter].values()] if optimizer else []
        ),
    )


def _under(autocast: torch.dtype | None, run: Callable[[], Any]) -> Callable[[], Any]:
    return torch.autocast("cpu", autocast)(run) if autocast else run


def _compiled(engine: str, workload: Workload) -> Callable[..., torch.Tensor]:
    model = workload.model
    if engine == "inductor":
        importlib.import_module("torch._inductor.compile_fx")

        return torch.compile(model)
    if engine == "graphkiln-compile":
        return torch.compile(model, backend="graphkiln", options={"strict": workload.is_one_program})
    return model


def eager_step(forward: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> torch.Tensor:
    loss = forward()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
