"""The workloads by suite and name."""

import torch
from torch import nn

from benchmarks.architectures import ARCHITECTURES
from benchmarks.other_models import UNSEEN, VARIED
from benchmarks.physics import PHYSICS
from benchmarks.pretrained import PRETRAINED
from benchmarks.workloads import INFERENCE, TRAINING, Workload

SUITES = {
    "training": TRAINING,
    "inference": INFERENCE,
    "varied": VARIED,
    "unseen": UNSEEN,
    "pretrained": PRETRAINED,
    "physics": PHYSICS,
    "architectures": ARCHITECTURES,
}


def build(suite: str, name: str, dropout: bool = True, scale: int = 1) -> Workload:
    """The same weights and inputs at every call."""
    torch.manual_seed(0)
    workload = TRAINING[name](scale) if suite == "training" else SUITES[suite][name]()
    if not dropout:
        drop_dropout(workload.model)
    return workload


def drop_dropout(model: nn.Module) -> bool:
    """Sets every rate to zero, and tells whether any was not."""
    found = False
    for module in model.modules():
        rates = [name for name, value in vars(module).items() if name.endswith("dropout") and isinstance(value, float)]
        rates += ["p"] * isinstance(module, nn.Dropout)  # Some layers keep only the rate.
        found |= any(vars(module)[name] for name in rates)
        vars(module).update(dict.fromkeys(rates, 0.0))
    return found
