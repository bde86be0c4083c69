"""Three workloads in JAX: the whole step in one `jit`, with donated state and `scan`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.runner import Runner
from benchmarks.workloads import Workload

Weights = dict[str, Array]
State = tuple[Weights, Weights, Weights, Array]  # weights, first and second moments, step count


def linear(weights: Weights, layer: str, x: Array) -> Array:
    return x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]


def layer_norm(weights: Weights, layer: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return scaled * weights[f"{layer}.weight"] + weights[f"{layer}.bias"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def mlp(weights: Weights, x: Array, labels: Array) -> Array:
    x = layer_norm(weights, "inner.2", jax.nn.gelu(linear(weights, "inner.0", x), approximate=False))
    x = jax.nn.gelu(linear(weights, "inner.3", x), approximate=False)
    return cross_entropy(linear(weights, "inner.5", x), labels)


def recurrent(weights: Weights, xs: Array, labels: Array) -> Array:
    def cell(carried: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], None]:
        h, c = carried
        gates = layer_norm(weights, "inner.norm", linear(weights, "inner.gates", jnp.concatenate([x, h], 1)))
        i, f, g, o = jnp.split(gates, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    (h, _), _ = jax.lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)
    return cross_entropy(linear(weights, "inner.head", h), labels)


def wide_and_deep(weights: Weights, ids: Array, clicked: Array) -> Array:
    x = weights["table.weight"][ids].reshape(len(ids), -1)
    x = jax.nn.relu(linear(weights, "deep.2", jax.nn.relu(linear(weights, "deep.0", x))))
    logit = (weights["wide.weight"][ids].sum(1) + linear(weights, "deep.4", x))[:, 0]
    return (jax.nn.softplus(logit) - logit * clicked).mean()


LOSSES: dict[str, Callable[..., Array]] = {"mlp": mlp, "recurrent": recurrent, "wide-deep": wide_and_deep}


def jax_runner(name: str, workload: Workload, waits: bool = True) -> Runner:
    """Starts from the PyTorch workload's weights, inputs and AdamW settings."""
    assert workload.optimizer
    settings = workload.optimizer(workload.model.parameters()).defaults
    rate, (beta1, beta2), eps, decay = (settings[key] for key in ("lr", "betas", "eps", "weight_decay"))

    @partial(jax.jit, donate_argnums=0)
    def update(state: State, *batch: Array) -> tuple[State, Array]:
        weights, first, second, count = state
        loss, gradients = jax.value_and_grad(LOSSES[name])(weights, *batch)
        count += 1
        first = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, first, gradients)
        second = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, second, gradients)

        def moved(w: Array, m: Array, v: Array) -> Any:
            direction = m / (jnp.sqrt(v / (1 - beta2**count)) + eps)
            return w * (1 - rate * decay) - rate / (1 - beta1**count) * direction

        return (jax.tree.map(moved, weights, first, second), first, second, count), loss

    initial = {key: jnp.array(parameter.detach().numpy()) for key, parameter in workload.model.named_parameters()}
    inputs = [jnp.array(tensor.numpy()) for tensor in workload.inputs]
    state: State | None = None

    def step() -> Any:
        nonlocal state
        if state is None:  # Made in the first step, as PyTorch does, so that memory is measured alike.
            first, second = (jax.tree.map(jnp.zeros_like, initial) for _ in range(2))
            state = initial, first, second, jnp.zeros((), jnp.float32)
        state, loss = update(state, *inputs)
        return loss.block_until_ready() if waits else loss

    return Runner(
        step,
        weights=lambda: [np.array((state[0] if state else initial)[key]) for key in initial],
        state=lambda: jax.tree.leaves(state[1:]),
    )
