"""Trains a small convolutional net, with batch norm and a one-cycle schedule, to tell which way stripes run."""

import torch
import torch.nn.functional as F
from torch import nn

import graphkiln

DIRECTIONS, SIDE, STEPS = 4, 24, 60


def noisy_stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(DIRECTIONS, (count,))
    angles = (labels * torch.pi / DIRECTIONS).view(-1, 1, 1, 1)
    across = torch.arange(SIDE) * angles.cos() + torch.arange(SIDE)[:, None] * angles.sin()
    return (across + torch.rand(count, 1, 1, 1) * 7).sin() + torch.randn(count, 1, SIDE, SIDE), labels


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


torch.manual_seed(0)
model = nn.Sequential(block(1, 16), block(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, DIRECTIONS))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=STEPS)
step = graphkiln.train_step(lambda images, labels: F.cross_entropy(model(images), labels), optimizer, strict=True)

for _ in range(STEPS):
    step(*noisy_stripes(32))
    schedule.step()

images, labels = noisy_stripes(500)
with torch.no_grad():
    accuracy = (torch.compile(model.eval(), backend="graphkiln")(images).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.1%}\n{graphkiln.explain(step)}")
assert accuracy > 0.95
