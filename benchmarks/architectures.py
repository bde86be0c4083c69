"""Architectures that need more than matrix multiplications, convolutions and attention, at small realistic sizes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from benchmarks.other_models import language_model
from benchmarks.workloads import ADAMW, Adapter, Workload, tokens

_VOCABULARY = 8000
_DECODER = {"vocab_size": _VOCABULARY, "hidden_size": 256, "num_hidden_layers": 4, "use_cache": False}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


def mixture_of_experts() -> Workload:
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    config = transformers.Qwen3MoeConfig(**_DECODER, **_HEADS, **experts)
    return language_model(transformers.Qwen3MoeForCausalLM(config), 8, 128, _VOCABULARY)


def linear_attention() -> Workload:
    """Three layers of Gated DeltaNet, and one of full attention."""
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    widths = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "intermediate_size": 768}
    config = transformers.Qwen3_5TextConfig(**_DECODER, **_HEADS, **heads, **widths)
    return language_model(transformers.Qwen3_5ForCausalLM(config), 4, 256, _VOCABULARY)


def mamba() -> Workload:
    return language_model(transformers.MambaForCausalLM(transformers.MambaConfig(**_DECODER)), 4, 64, _VOCABULARY)


def wav2vec2_ctc() -> Workload:
    """Without LayerDrop and SpecAugment, which draw their numbers in Python."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.Wav2Vec2Config(conv_dim=[128] * 7, layerdrop=0.0, mask_time_prob=0.0, **sizes)
    labels, mask = tokens(4, 30, config.vocab_size)
    loss = Adapter(transformers.Wav2Vec2ForCTC(config), lambda m, sound, text: m(sound, labels=text).loss)
    return Workload(loss, (torch.randn(4, 32_000), labels.masked_fill(mask == 0, -100)), ADAMW)


class FourierLayer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes, self.local = modes, nn.Conv2d(width, width, 1)
        shape = width, width, modes, modes
        self.low, self.high = (nn.Parameter(torch.rand(shape, dtype=torch.complex64) / width**2) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.modes
        mixed = torch.zeros_like(spectrum)
        for rows, weight in ((slice(modes), self.low), (slice(-modes, None), self.high)):
            mixed[:, :, rows, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, rows, :modes], weight)
        return F.gelu(torch.fft.irfft2(mixed, x.shape[-2:]) + self.local(x))


def neural_operator() -> Workload:
    layers = [FourierLayer(32, 12) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 32, 1), *layers, nn.Conv2d(32, 128, 1), nn.GELU(), nn.Conv2d(128, 1, 1))
    loss = Adapter(model, lambda m, x, y: F.mse_loss(m(x), y))
    return Workload(loss, (torch.randn(8, 3, 64, 64), torch.randn(8, 1, 64, 64)), ADAMW)


class GraphAttention(nn.Module):
    def __init__(self, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, heads * width)
        self.attention = nn.Parameter(torch.randn(2, heads, width) / width**0.5)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        x = self.project(x).unflatten(1, self.attention.shape[1:])
        outgoing, incoming = ((x * vector).sum(-1) for vector in self.attention)
        scores = F.leaky_relu(outgoing[sources] + incoming[targets], 0.2)
        places = targets[:, None].expand_as(scores)
        peaks = torch.zeros_like(incoming).scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[targets]).exp()
        weights = weights / torch.zeros_like(incoming).index_add(0, targets, weights)[targets]
        return torch.zeros_like(x).index_add(0, targets, x[sources] * weights[..., None]).flatten(1)


def graph_attention() -> Workload:
    def loss(layers: nn.ModuleList, x: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(layers[1](F.elu(layers[0](x, *edges)), *edges), labels)

    layers, nodes = nn.ModuleList([GraphAttention(128, 8, 16), GraphAttention(128, 1, 40)]), 10_000
    inputs = torch.randn(nodes, 128), torch.randint(nodes, (2, 10 * nodes)), torch.randint(40, (nodes,))
    return Workload(Adapter(layers, loss), inputs, ADAMW)


def detr() -> Workload:
    """Its loss matches boxes with SciPy, so the step runs in pieces."""
    stages = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "out_features": ["stage4"]}
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024}
    backbone = transformers.ResNetConfig(layer_type="basic", **stages)
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=20, **sizes)

    def loss(model: nn.Module, images: Tensor, *targets: Tensor) -> Tensor:
        labels = [{"class_labels": x, "boxes": y} for x, y in zip(targets[::2], targets[1::2], strict=True)]
        return model(images, labels=labels).loss

    targets = [x for n in (3, 7, 2, 5) for x in (torch.randint(20, (n,)), torch.rand(n, 4) / 4 + 0.25)]
    inputs = torch.randn(4, 3, 224, 224), *targets
    model = transformers.DetrForObjectDetection(config)
    # Fresh queries predict almost the same box, so rounding would decide which of them is matched.
    nn.init.normal_(model.model.query_position_embeddings.weight, std=10)
    return Workload(Adapter(model, loss), inputs, ADAMW, is_one_program=False)


ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    "mixture-of-experts": mixture_of_experts,
    "linear-attention": linear_attention,
    "mamba": mamba,
    "wav2vec2-ctc": wav2vec2_ctc,
    "neural-operator": neural_operator,
    "graph-attention": graph_attention,
    "detr": detr,
}
