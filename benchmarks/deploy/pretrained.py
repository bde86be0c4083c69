"""Published ONNX files with free sizes, and calls of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

_MINILM = "Xenova/all-MiniLM-L6-v2"
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SENTENCES = (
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
    f"{name}-{batch}x{length}": PretrainedCase(_MINILM, f"onnx/{file}.onnx", batch, length)
    for name, file in (("minilm", "model"), ("minilm-int8", "model_quantized"))
    for batch, length in ((1, 9), (1, 50), (5, 37), (32, 24), (8, 128), (2, 400))
} | {f"piper-{length}": PretrainedCase(*_VOICE, 1, length) for length in (30, 150)}


def _inputs(case: PretrainedCase) -> list[Any]:
    if case.repository != _MINILM:
        phonemes = np.random.default_rng(0).integers(3, 130, (1, case.length))
        return [phonemes, np.array([case.length]), np.array([0, 1, 0], np.float32)]  # Both noise scales are zero.
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(case.length)
    tokenizer.enable_padding(length=case.length)
    texts = [" ".join(np.roll(_SENTENCES * 8, row)[: 32 if row == 0 else 1 + row * 5 % 9]) for row in range(case.batch)]
    rows = tokenizer.encode_batch(texts)
    return [np.array([getattr(row, field) for row in rows]) for field in ("ids", "attention_mask", "type_ids")]


def write_files(name: str, folder: Path) -> None:
    """A quantised model is held to the float model's results."""
    case = CASES[name]
    (folder / "model.onnx").unlink(missing_ok=True)
    (folder / "model.onnx").symlink_to(hf_hub_download(case.repository, case.file))
    session = onnxruntime.InferenceSession(hf_hub_download(case.repository, case.file.replace("_quantized", "")))
    feed = {port.name: array for port, array in zip(session.get_inputs(), _inputs(case), strict=True)}
    np.savez(folder / "call.npz", *feed.values(), expected=session.run(None, feed)[0])
