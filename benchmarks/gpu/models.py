"""Large models at the sizes that people train on a GPU: stock `transformers` code with seeded random weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.workloads import ADAMW, SGD, Adapter, Workload, classify, resnet, tokens


def _language_model(model: nn.Module, batch: int, vocabulary: int) -> Workload:
    loss = Adapter(model, lambda m, ids: m(input_ids=ids, labels=ids).loss)
    return Workload(loss, tokens(batch, 1024, vocabulary)[:1], ADAMW)


def gpt2(layers: int = 12) -> Workload:
    """With no dropout, as it is pretrained."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers, use_cache=False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    return _language_model(GPT2LMHeadModel(config), 16, config.vocab_size)


def llama(layers: int = 16, with_lora: bool = False) -> Workload:
    """The sizes of Llama 3.2 1B. Under LoRA its frozen weights are bfloat16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        intermediate_size=8192,
        vocab_size=128256,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model: nn.Module = LlamaForCausalLM(config)
    if with_lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model.bfloat16(), LoraConfig(r=16, target_modules="all-linear"))
    return _language_model(model, 4, config.vocab_size)


def _images(model: nn.Module) -> tuple[Adapter, tuple[torch.Tensor, ...]]:
    return Adapter(model, classify), (torch.randn(128, 3, 224, 224), torch.randint(1000, (128,)))


def vit(layers: int = 12) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(num_hidden_layers=layers, num_labels=1000))
    return Workload(*_images(Adapter(model, lambda m, x: m(x).logits)), ADAMW)


class Large(NamedTuple):
    build: Callable[[], Workload]
    gigabytes: int  # that a peer needs, which limits how many run side by side


LARGE = {
    "gpt2": Large(gpt2, 22),
    "llama-1b": Large(llama, 34),
    "llama-1b-lora": Large(partial(llama, with_lora=True), 18),
    "vit-b": Large(vit, 11),
    "resnet50": Large(lambda: Workload(*_images(resnet(50)), SGD), 9),
}
