"""Models that PyTorch builds, and the files that the other engines read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

import graphkiln
from benchmarks.other_models import UNet
from benchmarks.workloads import INFERENCE, Adapter, Workload, tokens


def _images(model: nn.Module, batch: int, side: int) -> Workload:
    return Workload(Adapter(model, lambda m, x: m(pixel_values=x).logits), (torch.randn(batch, 3, side, side),))


def _vit() -> Workload:
    config = transformers.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=100)
    return _images(transformers.ViTForImageClassification(config), 1, 224)


def _regnet() -> Workload:
    return _images(transformers.RegNetForImageClassification(transformers.RegNetConfig(num_labels=100)), 1, 224)


def _llama() -> Workload:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=6, vocab_size=8000, use_cache=False, **sizes)
    return Workload(Adapter(transformers.LlamaForCausalLM(config), lambda m, x: m(x).logits), tokens(1, 200, 8000)[:1])


def _whisper() -> Workload:
    encoder = transformers.WhisperModel(transformers.WhisperConfig(encoder_layers=2, decoder_layers=1)).encoder
    return Workload(Adapter(encoder, lambda m, x: m(x).last_hidden_state), (torch.randn(1, 80, 3000),))


OTHERS: dict[str, Callable[[], Workload]] = {
    "vit-tiny": _vit,
    "regnet-y": _regnet,
    "llama-prompt": _llama,
    "whisper-encoder": _whisper,
    "unet": lambda: Workload(UNet(48), (torch.randn(1, 3, 120, 136),)),
}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    workload = (INFERENCE | OTHERS)[name]()
    workload.model.eval()
    return workload


@torch.no_grad()
def write_files(name: str, folder: Path) -> None:
    """The ONNX file is kept between runs. The export is made anew, since it depends on graphkiln."""
    workload = build(name)
    graphkiln.export(workload.model, workload.inputs).save(folder / "model.kiln")
    if not (folder / "model.onnx").exists():
        torch.onnx.export(workload.model, workload.inputs, folder / "model.onnx", external_data=False, verbose=False)
    np.savez(folder / "call.npz", *workload.inputs, expected=workload.model(*workload.inputs))
