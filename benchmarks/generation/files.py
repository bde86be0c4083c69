"""The models, and each engine's files of them, which later runs reuse."""

import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import graphkiln

GGUF_TYPES = {"bfloat16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BILLION = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
)
MODELS: dict[str, Callable[[], Any]] = {
    "smollm2": partial(transformers.AutoModelForCausalLM.from_pretrained, SMOL, dtype="float32"),
    "llama-1b": lambda: transformers.LlamaForCausalLM(BILLION).eval(),
}


@cache
def model_named(name: str) -> Any:
    torch.manual_seed(0)
    return MODELS[name]()


def gguf_weights(model: Any) -> dict[str, Any]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {names.get_name(name, try_suffixes=(".weight",)): weight for name, weight in model.named_parameters()}


def write_gguf(model: Any, path: Path) -> None:
    """It has no tokenizer, and the rows of the rotary projections keep transformers' order."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in gguf_weights(model).items():
        array = weight.detach().to(torch.float16 if weight.ndim > 1 else torch.float32).numpy()
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepared(name: str, precision: str, folder: Path, programs: Path | None) -> tuple[Path, Path]:
    """graphkiln's file and llama.cpp's, which later runs reuse."""
    ours, theirs, whole = (folder / f"{name}-{end}" for end in (f"{precision}.kiln", f"{precision}.gguf", "all.gguf"))
    if not ours.exists():
        graphkiln.Generator(model_named(name), precision=precision).save(ours)
    if programs and not theirs.exists():
        if not whole.exists():
            write_gguf(model_named(name), whole)
        subprocess.run(
            [programs / "llama-quantize", whole, theirs, GGUF_TYPES[precision]], check=True, capture_output=True
        )
    return ours, theirs


def converted(source: str, folder: Path) -> str:
    """CTranslate2's folder, in float32. It narrows the weights as it loads them."""
    from ctranslate2.converters import TransformersConverter

    if not (path := folder / f"{source.rpartition('/')[2]}-ctranslate2").exists():
        TransformersConverter(source).convert(str(path))
    return str(path)
