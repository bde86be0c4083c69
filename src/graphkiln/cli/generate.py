"""`graphkiln generate`: streams a language model's answer to a prompt."""

import importlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from graphkiln.frontends.errors import InputError
from graphkiln.serving.generation.generator import Generator

_SETTINGS = "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def _opened(options: Namespace, transformers: Any) -> Generator:
    model = options.model
    if not Path(model).is_file() and not model.endswith(".kiln"):
        has_encoder = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(model, dtype="float32" if options.precision else "auto")
    return Generator(model, options.max_length, options.precision, options.threads)


def generate(options: Namespace) -> None:
    transformers = importlib.import_module("transformers")
    generator = _opened(options, transformers)
    if options.save:
        generator.save(options.save)
    if not (source := options.tokenizer or (generator.name if Path(options.model).is_file() else options.model)):
        raise InputError("The file does not name its model on the hub. Pass --tokenizer with a name or a folder.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if tokenizer.chat_template and not options.raw:
        turn = {"role": "user", "content": options.prompt}
        ids = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(options.prompt)["input_ids"]
    settings = {name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None}
    if options.temperature == 0 or settings.keys() & _SETTINGS[1:5]:
        settings["do_sample"] = options.temperature != 0
    if options.max_new_tokens is None:
        settings |= {"max_new_tokens": None, "max_length": generator.max_length}
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    generator.generate([ids], attention_mask=[[1] * len(ids)], streamer=streamer, **settings)
