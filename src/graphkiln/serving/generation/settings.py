"""The arguments of `generate`, as transformers names them, over the model's generation config."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.frontends.errors import InputError

# Features that are not built, with the value that leaves each off.
_LACKING = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("return_timestamps", "token_healing", "remove_invalid_values", "penalty_alpha"), False),
    **dict.fromkeys(
        ("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings", "top_h", "dola_layers"), None
    ),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "constraints"), None),
}
# These change no token here: they are about speed, or about features that are off.
_HARMLESS = {"use_cache", "cache_implementation", "early_stopping", "length_penalty", "renormalize_logits"}


class Filters(NamedTuple):
    """Which steps of choosing a token are on. Each combination is one compiled program."""

    penalizes: bool
    samples: bool
    top_k: bool
    top_p: bool
    min_p: bool


class Settings(NamedTuple):
    """The defaults are transformers'."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    num_return_sequences: int = 1
    bos_token_id: int | None = None
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    return_dict_in_generate: bool = False

    @property
    def stop_tokens(self) -> list[int]:
        return token_list(self.eos_token_id)

    @property
    def padding(self) -> int:
        return next(iter(self.stop_tokens), 0) if self.pad_token_id is None else self.pad_token_id

    @property
    def filters(self) -> Filters:
        is_on = self.top_k > 0, self.top_p < 1, self.min_p > 0
        return Filters(self.repetition_penalty != 1, self.do_sample, *(self.do_sample and on for on in is_on))


def token_list(tokens: Any) -> list[int]:
    return [] if tokens is None else list(map(int, np.ravel(tokens)))


def settings_from(config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """None turns a setting off, as in transformers."""
    if unknown := sorted(given.keys() - {*Settings._fields, *_LACKING, *_HARMLESS}):
        raise InputError(f"Generator does not take {unknown[0]}. Use transformers' own generate for it.")
    merged = {**config, **given}
    for name, off in _LACKING.items():
        if merged.get(name) not in (None, off):
            origin = "" if name in given else f" It comes from the model's generation config: pass {name}={off}."
            raise InputError(f"Generator does not take {name}={merged[name]!r}.{origin}")
    chosen = {name: merged[name] for name in Settings._fields if merged.get(name) is not None}
    chosen |= {"top_k": 0} if given.get("top_k", 0) is None else {}
    settings = Settings(**chosen)
    ranges: dict[str, tuple[float, float]] = {
        "max_new_tokens": (1, math.inf),
        "num_return_sequences": (1, math.inf),
        "top_k": (0, math.inf),
    }
    ranges |= {"top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-30, math.inf)}
    for name, (low, high) in (ranges | ({"temperature": (1e-30, math.inf)} if settings.do_sample else {})).items():
        if name in chosen and not low <= chosen[name] <= high:
            wanted = f"from {low} to {high}" if high < math.inf else "above 0" if low else "0 or more"
            raise InputError(f"{name} must be {wanted}, not {chosen[name]!r}.")
    if settings.num_return_sequences > 1 and not settings.do_sample:
        raise InputError("num_return_sequences above 1 needs do_sample=True.")
    return settings
