"""The KL divergence of SmolLM2's next tokens from the float32 model's, beside that of llama.cpp's weights."""

import copy
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np
import torch
import transformers

import graphkiln
from benchmarks.generation.files import SMOL, gguf_weights, model_named, prepared

PASSAGES, LENGTH = ("objects", "execmodel", "exceptions", "debugger"), 256  # of Python's language reference


def passages() -> Any:
    texts = [" ".join(topics[name].split()) for name in PASSAGES]
    return torch.tensor([ids[:LENGTH] for ids in transformers.AutoTokenizer.from_pretrained(SMOL)(texts).input_ids])


def saved_logits(file: Path, ids: Any) -> Any:
    """A session runs the generator's own step, one token at a time, and gives its logits and its new cache."""
    session, rows = graphkiln.Session(file), []
    mask = np.ones(ids.shape, np.int64)
    states = []
    for port in session.get_inputs()[3:]:
        shape = [size if isinstance(size, int) else LENGTH for size in port.shape[1:]]
        states.append(np.zeros((len(ids), *shape), port.dtype.numpy))
    for position, tokens in enumerate(ids.numpy().T):
        logits, *states = session(tokens[:, None], position, mask, *states)
        rows.append(logits)
    return torch.from_numpy(np.stack(rows, 1))


def peers_logits(file: Path, model: Any, ids: Any) -> list[Any]:
    """With llama.cpp's weights alone, and then with each product's activations rounded as it rounds them."""
    weights = gguf_weights(model := copy.deepcopy(model))
    for stored in gguf.GGUFReader(file).tensors:
        weights[stored.name].copy_(torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)))
    plain, kind = model(ids).logits, gguf.GGMLQuantizationType["F16" if "float" in file.name else "Q8_0"]

    def rounded(layer: Any, inputs: tuple[Any]) -> Any:
        return torch.tensor(gguf.dequantize(gguf.quantize(inputs[0].numpy(), kind), kind))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(rounded)
    return [plain, model(ids).logits]


def divergence(logits: Any, exact: Any) -> float:
    return float(
        torch.nn.functional.kl_div(logits.log_softmax(2), exact, reduction="none", log_target=True).sum(2).mean()
    )


@torch.no_grad()
def report(options: Namespace) -> None:
    model, ids = model_named("smollm2"), passages()
    exact = model(ids).logits.log_softmax(2)
    print("weights | KL divergence | of llama.cpp's weights | with its activations | MB | llama.cpp's MB")
    for precision in options.precisions:
        files = ours, theirs = prepared("smollm2", precision, options.folder, options.llama_cpp)
        found = [saved_logits(ours, ids), *(peers_logits(theirs, model, ids) if theirs.exists() else ())]
        sizes = (f"{file.stat().st_size / 1e6:.0f}" for file in files if file.exists())
        print(precision, *(f"{divergence(logits, exact):.3g}" for logits in found), *sizes, sep=" | ", flush=True)
