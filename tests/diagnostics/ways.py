"""Small models, and each way of compiling them."""

import inspect

import torch
from torch import nn

import graphkiln

TRITON = {"target": "triton"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.fc(x)  # line: fc
        return torch.tanh(hidden) + x  # line: tanh


class Net(nn.Module):
    """A `shift` of -9 makes NaN in the forward pass, and a `scale` of 0 an infinity in the backward pass alone."""

    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, x, shift, scale):
        y = torch.log(self.layers(x).sigmoid() + shift)  # line: log
        return (y.square().mean() * scale).sqrt()  # line: sqrt


def inputs(shift=1.0, scale=1.0):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(0)), torch.tensor(shift), torch.tensor(scale)


def line(marker):
    lines = inspect.getsource(inspect.getmodule(Net)).splitlines()
    return f"{__file__}:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# line: {marker}'))}"


class Compiled:
    """A model in one way in. Calling it runs a backward pass too, where there is one."""

    def __init__(self, way, model=None, example=None):
        torch.manual_seed(0)
        self.way, options = way.removesuffix("-triton"), TRITON if way.endswith("-triton") else None
        self.model = model or Net()
        if self.way == "step":
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
            self.target = graphkiln.train_step(self.model, self.optimizer, strict=True, options=options)
        elif self.way == "compile":
            self.target = torch.compile(self.model, backend="graphkiln", options=options)
        else:
            self.target = graphkiln.export(self.model, example or inputs())

    def __call__(self, *arguments):
        result = self.target(*arguments)
        if self.way == "compile" and result.requires_grad:
            result.backward()
        return result
