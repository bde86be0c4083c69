"""Models of other families, with sizes that fit no tile.

`VARIED` was used to find slow paths. `UNSEEN` was drawn afterwards, and nothing is tuned to it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from benchmarks.workloads import ADAMW, SGD, Adapter, Workload, classify, tokens


def _image_classifier(model: nn.Module, batch: int, side: int, optimizer: Any) -> Workload:
    loss = Adapter(model, lambda m, x, y: m(pixel_values=x, labels=y).loss)
    return Workload(loss, (torch.randn(batch, 3, side, side), torch.randint(0, 37, (batch,))), optimizer)


def language_model(model: nn.Module, batch: int, length: int, vocabulary: int) -> Workload:
    loss = Adapter(model, lambda m, ids: m(input_ids=ids, labels=ids).loss)
    return Workload(loss, tokens(batch, length, vocabulary)[:1], ADAMW)


def _reconstruction(model: nn.Module, x: torch.Tensor) -> Workload:
    return Workload(Adapter(model, lambda m, given: F.mse_loss(m(given), given)), (x,), ADAMW)


def vit() -> Workload:
    sizes = {"hidden_size": 180, "num_attention_heads": 5, "intermediate_size": 700, "image_size": 84, "patch_size": 12}
    config = transformers.ViTConfig(num_hidden_layers=4, num_labels=37, **sizes)
    return _image_classifier(transformers.ViTForImageClassification(config), 14, 84, ADAMW)


def t5() -> Workload:
    sizes = {"d_model": 200, "d_kv": 40, "d_ff": 650, "num_layers": 2, "num_heads": 5, "vocab_size": 5003}
    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    loss = Adapter(model, lambda m, ids, mask, labels: m(input_ids=ids, attention_mask=mask, labels=labels).loss)
    return Workload(loss, (*tokens(6, 90, 5003), tokens(6, 45, 5003)[0]), ADAMW)


def mobilenet() -> Workload:
    config = transformers.MobileNetV2Config(depth_multiplier=0.75, num_labels=37)
    return _image_classifier(transformers.MobileNetV2ForImageClassification(config), 10, 92, SGD)


class UNet(nn.Module):
    def __init__(self, width: int = 20) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU())

        self.top, self.merge = block(3, width), block(2 * width, width)
        self.bottom = nn.Sequential(block(width, 3 * width, 2), block(3 * width, 3 * width))
        self.up, self.head = nn.ConvTranspose2d(3 * width, width, 4, 2, 1), nn.Conv2d(width, 3, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top = self.top(x)
        result: torch.Tensor = self.head(self.merge(torch.cat([top, self.up(self.bottom(top))], 1)))
        return result


def temporal_convolution() -> Workload:
    layers: list[nn.Module] = [nn.Conv1d(13, 70, 5, padding=2)]
    for dilation in (1, 2, 4, 8):
        layers += [nn.BatchNorm1d(70), nn.GELU(), nn.Dropout(0.1), nn.Conv1d(70, 70, 3, 1, dilation, dilation)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(70, 11))
    return Workload(Adapter(model, classify), (torch.randn(21, 13, 333), torch.randint(0, 11, (21,))), ADAMW)


def gpt2() -> Workload:
    config = transformers.GPT2Config(n_layer=3, n_embd=216, n_head=6, vocab_size=7001, n_positions=150, use_cache=False)
    return language_model(transformers.GPT2LMHeadModel(config), 5, 150, 7001)


def convnext() -> Workload:
    config = transformers.ConvNextConfig(num_stages=3, hidden_sizes=[44, 88, 172], depths=[1, 2, 2], num_labels=37)
    return _image_classifier(transformers.ConvNextForImageClassification(config), 11, 100, ADAMW)


def albert() -> Workload:
    sizes = {"embedding_size": 60, "hidden_size": 228, "num_attention_heads": 6, "intermediate_size": 810}
    config = transformers.AlbertConfig(num_hidden_layers=4, vocab_size=6007, **sizes)
    return language_model(transformers.AlbertForMaskedLM(config), 7, 75, 6007)


class MixerBlock(nn.Module):
    def __init__(self, patches: int, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.across, self.within = (
            nn.Sequential(nn.Linear(size, 3 * size), nn.GELU(), nn.Linear(3 * size, size)) for size in (patches, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.across(self.norms[0](x).mT).mT
        result: torch.Tensor = x + self.within(self.norms[1](x))
        return result


def autoencoder() -> Workload:
    widths = [617, 350, 90, 23, 90, 350]
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ELU())]
    return _reconstruction(nn.Sequential(*layers, nn.Linear(350, 617), nn.Sigmoid()), torch.rand(100, 617))


def qwen() -> Workload:
    sizes = {"hidden_size": 168, "intermediate_size": 450, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=2, vocab_size=9001, use_cache=False, **sizes)
    return language_model(transformers.Qwen2ForCausalLM(config), 3, 210, 9001)


def encoder() -> Workload:
    layer = nn.TransformerEncoderLayer(104, 4, 330, dropout=0.0, batch_first=True, norm_first=True)
    return _reconstruction(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(13, 67, 104))


def vgg() -> Workload:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([3, 28, 52, 100]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, padding=1)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2500, 17))
    return Workload(Adapter(model, classify), (torch.randn(19, 3, 44, 44), torch.randint(0, 17, (19,))), SGD)


class Interactions(nn.Module):
    """A recommender that scores the dot products of all pairs of its fields."""

    def __init__(self, fields: int = 19, width: int = 44) -> None:
        super().__init__()
        self.table = nn.Embedding(70_001, width)
        self.top = nn.Sequential(nn.Linear(fields * fields, 190), nn.ReLU(), nn.Linear(190, 5))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.table(ids) / 7
        result: torch.Tensor = self.top((rows @ rows.mT).flatten(1))
        return result


class MessagePassing(nn.Module):
    def __init__(self, nodes: int, edges: int, width: int = 75) -> None:
        super().__init__()
        self.sources, self.targets = (nn.Buffer(torch.randint(0, nodes, (edges,))) for _ in range(2))
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(torch.zeros_like(x).index_add(0, self.targets, x[self.sources]) / 6).tanh()
        return x


def _classifier(model: nn.Module, x: torch.Tensor, classes: int) -> Workload:
    return Workload(Adapter(model, classify), (x, torch.randint(0, classes, (len(x),))), ADAMW)


VARIED: dict[str, Callable[[], Workload]] = {
    "vit": vit,
    "t5": t5,
    "mobilenet": mobilenet,
    "unet": lambda: _reconstruction(UNet(), torch.randn(6, 3, 54, 70)),
    "tcn": temporal_convolution,
    "gpt2": gpt2,
    "convnext": convnext,
    "albert": albert,
    "mixer": lambda: _reconstruction(nn.Sequential(*(MixerBlock(49, 150) for _ in range(3))), torch.randn(18, 49, 150)),
    "autoencoder": autoencoder,
}
UNSEEN: dict[str, Callable[[], Workload]] = {
    "qwen": qwen,
    "encoder": encoder,
    "vgg": vgg,
    "interactions": lambda: _classifier(Interactions(), torch.randint(0, 70_001, (700, 19)), 5),
    "message-passing": lambda: _classifier(MessagePassing(3001, 18_000), torch.randn(3001, 75), 75),
}
