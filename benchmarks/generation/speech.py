"""Whisper-base in int8 beside faster-whisper, on sentences that a Piper voice speaks."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import faster_whisper
import numpy as np
import piper
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

import graphkiln
from benchmarks.deploy.pretrained import SENTENCES, VOICE
from benchmarks.generation.files import converted
from benchmarks.timing import median_seconds

WHISPER, RATE = "openai/whisper-base", 16_000


def spoken() -> list[np.ndarray]:
    """Each sentence, and then all of them as one recording."""
    repository, file = VOICE
    voice = piper.PiperVoice.load(hf_hub_download(repository, file), hf_hub_download(repository, f"{file}.json"))
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    sounds = [np.concatenate([x.audio_float_array for x in voice.synthesize(text, steady)]) for text in SENTENCES]
    sounds = [resample_poly(np.pad(sound, 4000), RATE, voice.config.sample_rate) for sound in sounds]
    return [*sounds, np.concatenate(sounds)]


def transcribers(folder: Path) -> dict[str, Callable[[np.ndarray], str]]:
    """Each goes from the samples to the text, greedily."""
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype="float32")
    if not (file := folder / "whisper-base-int8.kiln").exists():
        graphkiln.Generator(model, precision="int8").save(file)
    processor.tokenizer.backend_tokenizer.save(f"{(path := converted(WHISPER, folder))}/tokenizer.json")
    peer = faster_whisper.WhisperModel(path, "cpu", compute_type="int8", cpu_threads=torch.get_num_threads())

    def through(engine: object, sound: np.ndarray) -> str:
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = engine.generate(features, language="en", task="transcribe", max_new_tokens=200)
        return processor.decode(tokens[0], skip_special_tokens=True).strip()

    def through_peer(sound: np.ndarray) -> str:
        segments, _ = peer.transcribe(sound, "en", beam_size=1, temperature=0, without_timestamps=True)
        return "".join(segment.text for segment in segments).strip()

    ours = partial(through, graphkiln.Generator(file))
    return {"transformers": partial(through, model), "graphkiln": ours, "faster-whisper": through_peer}


def report(options: Namespace) -> None:
    sounds, engines = spoken(), transcribers(options.folder)
    expected = list(map(engines.pop("transformers"), sounds))
    print(f"engine | transformers' transcripts | ms, for {' and '.join(f'{len(x) / RATE:.0f}' for x in sounds[-2:])} s")
    for name, transcribe in engines.items():
        same = sum(transcribe(sound) == text for sound, text in zip(sounds, expected, strict=True))
        times = (f"{1e3 * median_seconds(partial(transcribe, sound), 2):.0f}" for sound in sounds[-2:])
        print(name, f"{same} of {len(sounds)}", *times, sep=" | ", flush=True)
