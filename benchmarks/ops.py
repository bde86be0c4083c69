"""Single ops and small fused groups through `torch.compile`, beside eager, on a small and a large input."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import graphkiln
from benchmarks.timing import median_seconds

SHAPES = {"small": (24, 100), "large": (2000, 3000)}
SECONDS = 0.25


def _image(x: Tensor) -> Tensor:
    return x.view(4, 50, x.shape[0] // 4, -1)


def _heads(x: Tensor) -> Tensor:
    return x.view(2, -1, x.shape[0] // 4, 50)


OPS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "add": lambda x, y: x + y,
    "exp": lambda x, y: x.exp(),
    "tanh": lambda x, y: x.tanh(),
    "gelu": lambda x, y: F.gelu(x),
    "sin": lambda x, y: x.sin(),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "to bfloat16": lambda x, y: x.bfloat16(),
    "transpose": lambda x, y: x.T.contiguous(),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "sum": lambda x, y: x.sum(),
    "row sums": lambda x, y: x.sum(1),
    "column sums": lambda x, y: x.sum(0),
    "argmax": lambda x, y: x.argmax(1),
    "variance": lambda x, y: x.var(1),
    "cumsum": lambda x, y: x.cumsum(1),
    "softmax": lambda x, y: x.softmax(1),
    "layer norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    "dropout": lambda x, y: F.dropout(x, 0.1),
    "embedding": lambda x, y: F.embedding(torch.arange(len(x)) * 7 % len(x), x),
    "index_add": lambda x, y: x.index_add(0, torch.arange(len(x)) // 3, y),
    "matrix-vector": lambda x, y: x @ y[0],
    "matmul": lambda x, y: x @ y[:300].T,
    "convolution": lambda x, y: F.conv2d(_image(x), y.flatten()[:2250].view(5, 50, 3, 3), padding=1),
    "max pool": lambda x, y: F.max_pool2d(_image(x), 2),
    "attention": lambda x, y: F.scaled_dot_product_attention(_heads(x), _heads(y), _heads(y)),
    "bias, gelu, residual": lambda x, y: F.gelu(x + y[0]) + y,
    "rms norm, silu gate": lambda x, y: F.rms_norm(x, x.shape[1:]) * F.silu(y),
}


def compare(name: str, shape: tuple[int, int]) -> tuple[float, float, float]:
    """Eager's seconds, the compiled call's, and the part of that which its kernels take."""
    torch._dynamo.reset()
    inputs = torch.randn(shape), torch.randn(shape)
    function = torch.compile(OPS[name], backend="graphkiln", options={"strict": True})
    eager, compiled = partial(OPS[name], *inputs), partial(function, *inputs)
    result, expected = compiled(), eager()
    if name != "dropout":
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-2)
    times = median_seconds(eager, SECONDS), median_seconds(compiled, SECONDS)
    with graphkiln.profile():
        median_seconds(compiled, SECONDS / 4)
    return *times, sum(row.seconds for row in graphkiln.explain(function).profile)


def main(names: list[str]) -> None:
    print(f"{'microseconds':22}" + "".join(f"{size + ' eager':>14}{'compiled':>10}{'kernels':>9}" for size in SHAPES))
    for name in names or OPS:
        rows = (compare(name, shape) for shape in SHAPES.values())
        print(f"{name:22}" + "".join(f"{a * 1e6:14.0f}{b * 1e6:10.0f}{c * 1e6:9.0f}" for a, b, c in rows), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
