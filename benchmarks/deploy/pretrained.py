"""Published ONNX files with free sizes, and calls of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "The kiln was fired overnight, and the glaze came out a deep green.",
    "A compiler turns a graph of tensor operations into a few native kernels.",
    "Trains to the coast leave every half hour from the second platform.",
    "She asked whether the results would be the same on another machine.",
)


class PretrainedCase(NamedTuple):
    """A published model file, and the size of the batch to run it on."""

    repository: str
    file: str
    batch: int
    length: int


CASES = {
    f"{name}-{batch}x{length}": PretrainedCase(MINILM, f"onnx/{file}.onnx", batch, length)
    for name, file in (("minilm", "model"), ("minilm-int8", "model_quantized"))
    for batch, length in ((1, 9), (1, 50), (5, 37), (32, 24), (8, 128), (2, 400))
} | {f"piper-{length}": PretrainedCase(*VOICE, 1, length) for length in (30, 150)}


def voice_inputs(length: int) -> list[Any]:
    phonemes = np.random.default_rng(0).integers(3, 130, (1, length))
    return [phonemes, np.array([length]), np.array([0, 1, 0], np.float32)]  # Both noise scales are zero.


def sentence_inputs(batch: int, length: int) -> list[Any]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    texts = [" ".join(np.roll(SENTENCES * 8, row)[: 32 if row == 0 else 1 + row * 5 % 9]) for row in range(batch)]
    rows = tokenizer.encode_batch(texts)
    return [np.array([getattr(row, field) for row in rows]) for field in ("ids", "attention_mask", "type_ids")]


def write_files(name: str, folder: Path) -> None:
    """A quantised model is held to the float model's results."""
    case = CASES[name]
    (folder / "model.onnx").unlink(missing_ok=True)
    (folder / "model.onnx").symlink_to(hf_hub_download(case.repository, case.file))
    session = onnxruntime.InferenceSession(hf_hub_download(case.repository, case.file.replace("_quantized", "")))
    inputs = sentence_inputs(case.batch, case.length) if case.repository == MINILM else voice_inputs(case.length)
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    np.savez(folder / "call.npz", *feed.values(), expected=session.run(None, feed)[0])
