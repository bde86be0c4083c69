"""Physics-informed networks, whose losses hold second derivatives of the network with respect to its inputs."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.workloads import Adapter, Workload

ADAM = partial(torch.optim.Adam, lr=1e-3)


def _network(*widths: int) -> nn.Module:
    layers = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)[0]


def _burgers_loss(net: nn.Module, inside: Tensor, edge: Tensor, known: Tensor) -> Tensor:
    inside = inside.clone().requires_grad_()
    u = net(inside)[:, 0]
    u_t, u_x = _gradient(u, inside).unbind(1)
    u_xx = _gradient(u_x, inside)[:, 1]
    residual: Tensor = u_t + u * u_x - 0.01 / torch.pi * u_xx
    return residual.square().mean() + nn.functional.mse_loss(net(edge), known)


def _poisson_loss(net: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    inside = inside.clone().requires_grad_()
    slopes = _gradient(net(inside), inside)
    laplacian = sum(_gradient(slopes[:, axis], inside)[:, axis] for axis in range(2))
    residual: Tensor = laplacian + (torch.pi * inside).sin().prod(1)
    return residual.square().mean() + net(edge).square().mean()


def burgers(points: int) -> Workload:
    model = Adapter(_network(2, *[20] * 8, 1), _burgers_loss)
    return Workload(model, (torch.rand(points, 2), torch.rand(100, 2), torch.rand(100, 1)), ADAM)


def poisson(points: int, width: int) -> Workload:
    model = Adapter(_network(2, *[width] * 4, 1), _poisson_loss)
    return Workload(model, (torch.rand(points, 2), torch.rand(points // 10, 2)), ADAM)


PHYSICS: dict[str, Callable[[], Workload]] = {
    "burgers": partial(burgers, 10_000),
    "burgers-small": partial(burgers, 500),
    "poisson": partial(poisson, 2000, 64),
    "poisson-wide": partial(poisson, 2000, 128),
}
