"""Solves the heat equation, u_t = 0.1 u_xx, with a network. Its second derivatives are part of the one program."""

import torch
from torch import nn

import graphkiln

DIFFUSION = 0.1

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))


def temperature(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    """A sine at first, and zero at both ends, whatever the network gives."""
    return (torch.pi * x).sin() + t * x * (1 - x) * net(torch.cat([x, t], 1))


def derivative(u: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(u.sum(), by, create_graph=True)[0]


def residual() -> torch.Tensor:
    x, t = torch.rand(512, 1, requires_grad=True), torch.rand(512, 1, requires_grad=True)
    u = temperature(x, t)
    return (derivative(u, t) - DIFFUSION * derivative(derivative(u, x), x)).square().mean()


step = graphkiln.train_step(residual, torch.optim.Adam(net.parameters(), lr=3e-3), strict=True)
for number in range(1001):
    loss = step()
    if number % 200 == 0:
        print(f"step {number}: residual {loss:.2e}")

x, t = torch.rand(2, 1000, 1)
exact = (torch.pi * x).sin() * (-DIFFUSION * torch.pi**2 * t).exp()
error = (temperature(x, t) - exact).abs().max()
print(f"largest error {error:.4f}")
assert error < 0.02
