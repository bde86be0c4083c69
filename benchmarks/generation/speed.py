"""Tokens a second, beside llama.cpp and CTranslate2."""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphkiln
from benchmarks.generation.files import SMOL, converted, model_named, prepared
from benchmarks.timing import median_seconds, seconds_of

PROMPT, NEW, BATCH = 256, 64, 8
ROUNDS = 7  # The engines take turns, since the bandwidth of a shared host changes from minute to minute.
CTRANSLATE2_TYPES = {"bfloat16": "float32", "int8": "int8", "int4": "int8"}  # the nearest that it has on a CPU
FIRST_TOKEN = """import sys, time; from graphkiln import Generator; start = time.perf_counter()
Generator(sys.argv[1]).generate([list(range(5, 37))], max_new_tokens=1); print(time.perf_counter() - start)"""


def reading_bandwidth() -> float:
    """The best of several sums and dot products over one GiB, for which NumPy asks for huge pages."""
    block = torch.from_numpy(np.ones(1 << 28, np.float32))
    return block.nbytes / min(map(seconds_of, [block.sum, partial(torch.dot, *block.chunk(2))] * 3))


def rates(generate: Callable[..., Any], ids: Any) -> tuple[float, float]:
    """Tokens a second for the prompt and for decoding, over the whole batch."""

    def seconds(count: int) -> float:
        run = partial(generate, ids, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return median_seconds(run, 0.5, fewest=1)

    first, whole = seconds(1), seconds(NEW + 1)
    return ids.numel() / first, len(ids) * NEW / (whole - first)


def agreement(generator: Any, model: Any, ids: Any) -> float:
    """The share of its greedy tokens that are the float32 model's choice after the same tokens."""
    tokens = generator.generate(ids, max_new_tokens=NEW, do_sample=False, eos_token_id=None)
    with torch.no_grad():
        return float((model(tokens).logits[:, -NEW - 1 : -1].argmax(2) == tokens[:, -NEW:]).float().mean())


def llama_cpp_rates(programs: Path, file: Path) -> tuple[float, float]:
    """Each at the better of its two kinds of attention."""

    def best(*sizes: object) -> float:
        options = "-m", file, "-t", torch.get_num_threads(), "-fa", "0,1", "-r", 1, "-o", "json", *sizes
        output = subprocess.run([programs / "llama-bench", *map(str, options)], check=True, capture_output=True).stdout
        return max(run["avg_ts"] for run in json.loads(output))

    return best("-p", PROMPT, "-n", 0), best("-p", 0, "-n", NEW, "-d", PROMPT)


def ctranslate2_generator(folder: Path, kind: str) -> Callable[..., None]:
    import ctranslate2

    path = converted(SMOL, folder)
    engine = ctranslate2.Generator(path, compute_type=kind, intra_threads=torch.get_num_threads())
    words = json.loads(Path(path, "vocabulary.json").read_text())

    def generate(ids: Any, max_new_tokens: int, min_new_tokens: int, do_sample: bool) -> None:
        lengths = {"max_length": max_new_tokens, "min_length": min_new_tokens}
        engine.generate_batch([[words[n] for n in row] for row in ids], include_prompt_in_result=False, **lengths)

    return generate


def random_ids() -> Any:
    return torch.randint(5, 30000, (BATCH, PROMPT), generator=torch.Generator().manual_seed(0))


def bytes_per_token(model: Any, file: Path) -> float:
    """The weights, less an input table that is not also the output's, and the 16-bit cache at its mean length."""
    config, table = model.config, model.get_input_embeddings().weight
    is_narrow = "bfloat16" not in file.name
    unread = 0 if config.tie_word_embeddings else table.numel() * (1 if is_narrow else 2)
    cached = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * (PROMPT + NEW // 2)
    return file.stat().st_size - unread + cached


def first_token_seconds(file: Path) -> float:
    """The first run fills the cache."""
    return min(float(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, file])) for _ in range(2))


def measure(name: str, precision: str, options: Namespace) -> list[str]:
    ours, theirs = prepared(name, precision, options.folder, options.llama_cpp)
    model, generator, ids = model_named(name), graphkiln.Generator(ours), random_ids()
    agreed = agreement(generator, model, ids[:1])
    readings: list[Callable[[], Any]] = [reading_bandwidth]
    readings += (partial(rates, generator.generate, rows) for rows in (ids, ids[:1]))
    if options.llama_cpp:
        readings.append(partial(llama_cpp_rates, options.llama_cpp, theirs))
    if name == "smollm2":
        readings.append(partial(rates, ctranslate2_generator(options.folder, CTRANSLATE2_TYPES[precision]), ids[:1]))
    _, *rounds = ([read() for read in readings] for _ in range(ROUNDS + 1))  # The first one warms up.
    bandwidths, *engines = zip(*rounds, strict=True)
    bandwidth, ((_, batched), (prompt, decoding), *peers) = max(bandwidths), np.median(engines, axis=1)
    return [
        f"{agreed:.0%}",
        *(
            f"{rate:,.0f} ({', '.join(f'{rate / peer:.2f}x of {peer:,.0f}' for peer in others)})"
            for rate, *others in zip((prompt, decoding), *peers, strict=True)
        ),
        f"{decoding * bytes_per_token(model, ours) / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
        f"{batched / decoding:.1f}x",
        f"{first_token_seconds(ours):.2f}",
        " / ".join(f"{file.stat().st_size / 1e6:,.0f}" for file in (ours, theirs) if file.exists()),
    ]


def report(options: Namespace) -> None:
    print("The peers are llama.cpp, then CTranslate2.")
    print(
        f"model | weights | agreement | prompt | decoding | of the bandwidth | {BATCH} sequences | first token s | MB"
    )
    for name in options.models:
        for precision in options.precisions:
            print(name, precision, *measure(name, precision, options), sep=" | ", flush=True)
