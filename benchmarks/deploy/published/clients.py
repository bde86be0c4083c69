"""Packages that load ONNX models, used as their own documentation shows. Each function gives numbers to compare."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.deploy.pretrained import MINILM, SENTENCES, VOICE
from benchmarks.deploy.published.files import T5, exported


def _minilm() -> str:
    return snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])


def _fastembed(folder: Path) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    return list(TextEmbedding(MINILM, str(folder), threads=2, specific_model_path=_minilm()).embed(SENTENCES))


def _optimum(folder: Path) -> Any:
    """Generation with a merged decoder, and then an encoder through IO binding."""
    from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(T5), ORTModelForSeq2SeqLM.from_pretrained(exported(T5, folder))
    prompts = tokenizer(
        [f"translate English to German: {text}" for text in SENTENCES], padding=True, return_tensors="pt"
    )
    encoder = ORTModelForFeatureExtraction.from_pretrained(_minilm(), subfolder="onnx", use_io_binding=True)
    hidden = encoder(**AutoTokenizer.from_pretrained(_minilm())(list(SENTENCES), padding=True, return_tensors="pt"))
    return np.concatenate([model.generate(**prompts, max_new_tokens=24).ravel() / 1000, hidden[0].ravel()])


def _sentence_transformers(folder: Path) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(_minilm(), backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"}).encode(
        SENTENCES
    )


def _piper(folder: Path) -> Any:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(hf_hub_download(*VOICE), hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))
    chunks = voice.synthesize(" ".join(SENTENCES[:2]), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def _speech(folder: Path) -> Any:
    """A second of silence, then sentences at 16 kHz, in whole frames. The first engine to need them speaks them."""
    if not (path := folder / "speech.npy").exists():
        audio = _piper(folder)
        audio = np.interp(np.arange(0, audio.size, 22050 / 16000), np.arange(audio.size), audio)
        np.save(path, np.pad(audio, (16384, -audio.size % 512)).astype(np.float32))
    return np.load(path)


def _silero_vad(folder: Path) -> Any:
    import torch
    from silero_vad import load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(_speech(folder))
    return torch.cat([model.audio_forward(audio[:: 16000 // rate], rate) for rate in (16000, 8000)], 1)


def _rapidocr(folder: Path) -> Any:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (1100, 300), "white")
    ImageDraw.Draw(page).text((30, 30), "\n\n".join(SENTENCES), "black", ImageFont.load_default(26))
    found = RapidOCR()(page)
    return np.concatenate([found.boxes.ravel(), found.scores, list(" ".join(found.txts).encode())])


def _magika(folder: Path) -> Any:
    from magika import Magika

    results = Magika().identify_paths([__file__, hf_hub_download(MINILM, "config.json"), hf_hub_download(*VOICE)])
    return np.concatenate([[result.score, *result.output.label.encode()] for result in results])


def _faster_whisper(folder: Path) -> Any:
    from faster_whisper.vad import get_vad_model

    return get_vad_model()(_speech(folder))


CLIENTS: dict[str, Callable[[Path], Any]] = {
    "fastembed": _fastembed,
    "optimum": _optimum,
    "sentence-transformers": _sentence_transformers,
    "piper": _piper,
    "silero-vad": _silero_vad,
    "rapidocr": _rapidocr,
    "magika": _magika,
    "faster-whisper": _faster_whisper,
}


def results_of(client: str, folder: Path, is_switched: bool) -> Any:
    """For a new process. It is an error if graphkiln leaves a model to ONNX Runtime."""
    if is_switched:
        import warnings

        import graphkiln

        warnings.filterwarnings("ignore", "graphkiln cannot honour")
        warnings.filterwarnings("error", "(?s).*ONNX Runtime runs this model instead")
        graphkiln.replace_onnxruntime()
    return np.asarray(CLIENTS[client](folder), np.float64)
