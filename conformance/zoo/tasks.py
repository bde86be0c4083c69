"""The model classes of each task, and batches for them."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers.models.auto import modeling_auto

from conformance.zoo.shrinking import IMAGE_SIZE

SIZES = (2, 12), (3, 20), (5, 17)  # of the batch, and of a sequence
_SAMPLES_PER_FRAME = 640


def _tokens(count, length):
    return torch.randint(5, 30, (count, length))


def _text(model, count, length):
    """The last row is padded."""
    ids, mask = _tokens(count, length), torch.ones(count, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _translation(model, count, length):
    takes_targets = model.config.is_encoder_decoder
    return _text(model, count, length) | ({"labels": _tokens(count, length - 2)} if takes_targets else {})


def _images(model, count, length):
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        return {"input_ids": _tokens(count, length), "labels": torch.randint(2, (count,))}
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", IMAGE_SIZE)
    shape = size if isinstance(size, list | tuple) else (size, size)
    return {"pixel_values": torch.randn(count, 3, *shape), "labels": torch.randint(2, (count,))}


def _sounds(model, count, length):
    """The ways in which speech models take their input."""
    config = getattr(model.config, "encoder_config", model.config)
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "feature_size"
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    name = "input_values" if "input_values" in inspect.signature(model.forward).parameters else "input_features"
    if name == "input_values":
        yield {name: torch.randn(count, length * _SAMPLES_PER_FRAME)}
    if bins:
        frames = torch.randn(count, 8 * length, bins)
        yield {name: frames, "attention_mask": torch.ones(frames.shape[:2], dtype=torch.int64)}
        yield {name: torch.randn(count, bins, 2 * getattr(config, "max_source_positions", 4 * length))}


def _transcripts(model, count, length):
    return [sound | {"labels": _tokens(count, length // 3)} for sound in _sounds(model, count, length)]


class Task(NamedTuple):
    title: str
    classes: str  # the name of transformers' table
    auto_class: str
    batches: Callable  # (model, batch size, length) -> batches, of which a model takes at least one
    generates: bool = False

    @property
    def architectures(self):
        return getattr(modeling_auto, f"MODEL_FOR_{self.classes}_MAPPING_NAMES")

    def model(self, config):
        return getattr(modeling_auto, f"AutoModelFor{self.auto_class}").from_config(config)


def _only(batch):
    return lambda *arguments: [batch(*arguments)]


TASKS = {
    "causal": Task("causal language models", "CAUSAL_LM", "CausalLM", _only(_text), True),
    "masked": Task("masked language models", "MASKED_LM", "MaskedLM", _only(_text)),
    "seq2seq": Task("sequence-to-sequence", "SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM", _only(_translation), True),
    "image": Task("image classification", "IMAGE_CLASSIFICATION", "ImageClassification", _only(_images)),
    "ctc": Task("speech recognition with CTC", "CTC", "CTC", _transcripts),
    "speech": Task("speech to text", "SPEECH_SEQ_2_SEQ", "SpeechSeq2Seq", _transcripts, True),
}
