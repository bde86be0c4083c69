"""What the manual's examples take for granted: the README's model and data, and an ONNX file."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import onnx
import torch
from torch import nn

from graphkiln.frontends.torch.lowerings import LOWERINGS

ENCODER = """<ir_version: 10, opset_import: ["": 21]>
main (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length] hidden) {
    kept = Mul(input_ids, attention_mask)
    hidden = Cast<to = 1>(kept)
}"""


class Output(NamedTuple):
    loss: torch.Tensor


class Model(nn.Linear):
    """Given labels, it returns a loss, as a model of `transformers` does."""

    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else Output(nn.functional.cross_entropy(logits, labels))


@contextmanager
def made_up_names():
    """It writes into the current folder. Whatever an example registers is taken back afterwards."""
    torch.manual_seed(0)
    model, x, y = Model(4, 3), torch.randn(5, 4), torch.randint(3, (5,))
    onnx.save(onnx.parser.parse_model(ENCODER), "model.onnx")
    with mock.patch.dict(LOWERINGS):
        yield {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
            "loader": [{"x": x, "labels": y}] * 4,
            "example": x,
        }
