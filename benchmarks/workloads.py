"""The workloads that the project's speed and memory goals are stated on.

Every model is ordinary PyTorch or stock `transformers` code with seeded random weights and no download.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BERT_VOCABULARY = 30522
ADAMW = partial(torch.optim.AdamW, lr=1e-4)
SGD = partial(torch.optim.SGD, lr=1e-2, momentum=0.9)


@dataclass
class Workload:
    model: nn.Module  # returns the loss when training, one tensor when inferring
    inputs: tuple[Tensor, ...]
    optimizer: Callable[..., torch.optim.Optimizer] | None = None  # None when inferring
    is_one_program: bool = True  # Otherwise it has graph breaks, under every compiler.


class Adapter(nn.Module):
    """Gives a model a positional signature and a single tensor result."""

    def __init__(self, inner: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.inner, *inputs)


def classify(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def tokens(batch: int, length: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(1, vocabulary, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, length * 3 // 4 :] = 0
    return ids, mask


def bert_sizes(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }


def bert_train(layers: int, width: int, heads: int, batch: int, length: int) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(**bert_sizes(layers, width, heads)))
    loss = Adapter(model, lambda m, ids, mask, y: m(input_ids=ids, attention_mask=mask, labels=y).loss)
    return Workload(loss, (*tokens(batch, length, BERT_VOCABULARY), torch.randint(0, 2, (batch,))), ADAMW)


def bert_infer(layers: int, width: int, heads: int, batch: int, length: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**bert_sizes(layers, width, heads)), add_pooling_layer=False)
    hidden = Adapter(model, lambda m, ids, mask: m(input_ids=ids, attention_mask=mask).last_hidden_state)
    return Workload(hidden.eval(), tokens(batch, length, BERT_VOCABULARY))


def llama_train(scale: int = 1) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=704,
        vocab_size=16000,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    loss = Adapter(LlamaForCausalLM(config), lambda m, ids: m(input_ids=ids, labels=ids).loss)
    return Workload(loss, tokens(4 * scale, 256, config.vocab_size)[:1], ADAMW)


def resnet(depth: int) -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    basic = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    settings: dict[str, Any] = {"num_labels": 1000, **(basic if depth == 18 else {})}
    config = ResNetConfig(**settings)
    return Adapter(ResNetForImageClassification(config), lambda m, x: m(x).logits)


def resnet_train(scale: int = 1) -> Workload:
    inputs = torch.randn(16 * scale, 3, 112, 112), torch.randint(0, 1000, (16 * scale,))
    return Workload(Adapter(resnet(18), classify), inputs, SGD)


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
    )


def mlp_train(scale: int = 1) -> Workload:
    return Workload(Adapter(mlp(), classify), (torch.randn(64 * scale, 64), torch.randint(0, 10, (64 * scale,))), ADAMW)


class Recurrent(nn.Module):
    """A layer-normalised gated cell in a Python loop: no vendor kernel exists for it."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gates, self.norm = nn.Linear(2 * width, 4 * width), nn.LayerNorm(4 * width)
        self.head = nn.Linear(width, 10)

    def forward(self, xs: Tensor) -> Tensor:
        h = c = torch.zeros_like(xs[0])
        for x in xs:
            i, f, g, o = self.norm(self.gates(torch.cat([x, h], 1))).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        logits: Tensor = self.head(h)
        return logits


def recurrent_train(scale: int = 1) -> Workload:
    inputs = torch.randn(24, 32 * scale, 64), torch.randint(0, 10, (32 * scale,))
    return Workload(Adapter(Recurrent(), classify), inputs, ADAMW)


class WideAndDeep(nn.Module):
    def __init__(self, rows: int = 200_000, fields: int = 26, width: int = 32) -> None:
        super().__init__()
        self.wide, self.table = nn.Embedding(rows, 1), nn.Embedding(rows, width)
        self.deep = nn.Sequential(
            nn.Linear(fields * width, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor, clicked: Tensor) -> Tensor:
        logit = self.wide(ids).sum(1) + self.deep(self.table(ids).flatten(1))
        return F.binary_cross_entropy_with_logits(logit[:, 0], clicked)


def wide_and_deep_train(scale: int = 1) -> Workload:
    inputs = torch.randint(0, 200_000, (512 * scale, 26)), torch.randint(0, 2, (512 * scale,)).float()
    return Workload(WideAndDeep(), inputs, ADAMW)


# Each takes a factor for its batch.
TRAINING: dict[str, Callable[..., Workload]] = {
    "mlp": mlp_train,
    "recurrent": recurrent_train,
    "wide-deep": wide_and_deep_train,
    "bert-mini": lambda scale=1: bert_train(4, 256, 4, batch=8 * scale, length=128),
    "llama-mini": llama_train,
    "resnet18": resnet_train,
    "bert-base": lambda scale=1: bert_train(12, 768, 12, batch=4 * scale, length=128),
}
INFERENCE: dict[str, Callable[[], Workload]] = {
    "mlp": lambda: Workload(mlp().eval(), (torch.randn(1, 64),)),
    "minilm-1x16": lambda: bert_infer(6, 384, 12, batch=1, length=16),
    "minilm-8x128": lambda: bert_infer(6, 384, 12, batch=8, length=128),
    "bert-base-1x128": lambda: bert_infer(12, 768, 12, batch=1, length=128),
    "resnet50": lambda: Workload(resnet(50).eval(), (torch.randn(1, 3, 224, 224),)),
}
