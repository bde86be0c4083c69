"""Each way to train on a GPU. A PyTorch peer has its whole step, with a fused optimizer, in one CUDA graph."""

import inspect
import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import graphkiln
from benchmarks.agreement import Array
from benchmarks.engines import JAX_WORKLOADS, eager_step
from benchmarks.runner import Runner
from benchmarks.workloads import Workload

OURS, TUNED, REFERENCE = "graphkiln", "autotuned", "eager"
PEERS = (REFERENCE, "inductor", "max-autotune", "jax")
_SAMPLES = 4096


def supports(engine: str, workload: str, precision: str) -> bool:
    return engine != "jax" or (workload in JAX_WORKLOADS and precision == "float32")


def sampled(weights: list[torch.Tensor]) -> list[Array]:
    """Evenly spaced elements, since a large model's would take long to copy and to compare."""
    stride = sum(weight.numel() for weight in weights) // _SAMPLES | 1
    parts = [weight.detach().flatten()[weight.numel() // 2 % stride :: stride].float() for weight in weights]
    return [torch.cat(parts).cpu().numpy()]


def in_cuda_graph(step: Callable[[], torch.Tensor], plain_calls: int) -> Callable[[], torch.Tensor]:
    stream, graph, losses = torch.cuda.Stream(), torch.cuda.CUDAGraph(), list[torch.Tensor]()

    def run() -> torch.Tensor:
        if len(losses) < plain_calls:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                losses.append(step())
            torch.cuda.synchronize()
            return losses[-1]
        if len(losses) == plain_calls:
            with torch.cuda.graph(graph, stream=stream):
                losses.append(step())
        graph.replay()
        return losses[-1]

    return run


def _jax(name: str, workload: Workload) -> Runner:
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    from benchmarks.jax_engine import jax_runner

    on_host = Workload(workload.model.cpu(), tuple(x.cpu() for x in workload.inputs), workload.optimizer)
    runner = jax_runner(name, on_host, waits=False)
    return Runner(runner.step, lambda: sampled([torch.from_numpy(np.array(x)) for x in runner.weights()]), list)


def load(engine: str, name: str, workload: Workload, is_half: bool, plain_calls: int = 1) -> tuple[Runner, object]:
    """Also gives what runs the model. A peer's first `plain_calls` steps come before its CUDA graph."""
    if engine == "jax":
        return _jax(name, workload), None
    if engine == TUNED:
        engine, os.environ["GRAPHKILN_AUTOTUNE_SECONDS"] = OURS, "60"
    assert workload.optimizer
    model, inputs, options = workload.model, workload.inputs, {"fused": True}
    if engine != OURS:
        model.to(memory_format=torch.channels_last)
        inputs = tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)
        options |= {"capturable": True} if "capturable" in inspect.signature(workload.optimizer).parameters else {}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = workload.optimizer(trained, **options)
    call: Callable[..., torch.Tensor] = model
    if engine == OURS:
        call = graphkiln.train_step(model, optimizer, strict=True)
    elif engine != REFERENCE:
        call = torch.compile(model, mode="max-autotune-no-cudagraphs" if engine == "max-autotune" else None)
    step: Callable[[], torch.Tensor] = partial(call, *inputs)
    step = torch.autocast("cuda", torch.bfloat16)(step) if is_half else step
    step = step if engine == OURS else in_cuda_graph(partial(eager_step, step, optimizer), plain_calls)
    state = optimizer.state.values()
    return Runner(step, partial(sampled, trained), lambda: [x for entries in state for x in entries.values()]), call
