"""Tokens a second of `Generator`, beside llama.cpp: `python -m benchmarks.generation`."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import graphkiln
from benchmarks.timing import median_seconds, seconds_of

PROMPT, NEW, BATCH = 256, 64, 8
GGUF_TYPES = {"bfloat16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BILLION = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
)
MODELS: dict[str, Callable[[], Any]] = {
    "smollm2": partial(transformers.AutoModelForCausalLM.from_pretrained, SMOL, dtype="float32"),
    "llama-1b": lambda: transformers.LlamaForCausalLM(BILLION).eval(),
}
FIRST_TOKEN = """import sys, time; from graphkiln import Generator; start = time.perf_counter()
Generator(sys.argv[1]).generate([list(range(5, 37))], max_new_tokens=1); print(time.perf_counter() - start)"""


@cache
def model_named(name: str) -> Any:
    torch.manual_seed(0)
    return MODELS[name]()


def reading_bandwidth() -> float:
    """The best of several sums of one GiB, for which NumPy asks for huge pages."""
    block = torch.from_numpy(np.ones(1 << 28, np.float32))
    return block.nbytes / min(seconds_of(block.sum) for _ in range(20))


def rates(generate: Callable[..., Any], ids: Any) -> tuple[float, float]:
    """Tokens a second for the prompt and for decoding, over the whole batch."""

    def seconds(count: int) -> float:
        run = partial(generate, ids, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        run()
        return median_seconds(run, 1)

    first, whole = seconds(1), seconds(NEW + 1)
    return ids.numel() / first, len(ids) * NEW / (whole - first)


def agreement(generator: Any, model: Any, ids: Any) -> float:
    """The share of its greedy tokens that are the float32 model's choice after the same tokens."""
    tokens = generator.generate(ids, max_new_tokens=NEW, do_sample=False, eos_token_id=None)
    with torch.no_grad():
        return float((model(tokens).logits[:, -NEW - 1 : -1].argmax(2) == tokens[:, -NEW:]).float().mean())


def write_gguf(model: Any, path: Path) -> None:
    """For timing alone: it has no tokenizer, and the rows of the rotary projections keep transformers' order."""
    import gguf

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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        array = weight.detach().to(torch.float16 if weight.ndim > 1 else torch.float32).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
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


def llama_cpp_rates(programs: Path, file: Path) -> tuple[float, float]:
    """Each at the better of its two kinds of attention."""

    def best(*sizes: object) -> float:
        options = "-m", file, "-t", torch.get_num_threads(), "-fa", "0,1", "-r", 3, "-o", "json", *sizes
        output = subprocess.run([programs / "llama-bench", *map(str, options)], check=True, capture_output=True).stdout
        return max(run["avg_ts"] for run in json.loads(output))

    return best("-p", PROMPT, "-n", 0), best("-p", 0, "-n", NEW, "-d", PROMPT)


def bytes_per_token(model: Any, file: Path) -> float:
    """The weights, less an input table that is not also the output's, and the 16-bit cache at its mean length."""
    config, table = model.config, model.get_input_embeddings().weight
    is_narrow = "bfloat16" not in file.name
    unread = 0 if config.tie_word_embeddings else table.numel() * (1 if is_narrow else 2)
    cached = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * (PROMPT + NEW // 2)
    return file.stat().st_size - unread + cached


def measure(name: str, ours: Path, theirs: Path, programs: Path | None, bandwidth: float) -> list[str]:
    model, generator = model_named(name), graphkiln.Generator(ours)
    ids = torch.randint(5, 30000, (BATCH, PROMPT), generator=torch.Generator().manual_seed(0))
    agreed = agreement(generator, model, ids[:1])
    (prompt, decoding), (_, batched) = rates(generator.generate, ids[:1]), rates(generator.generate, ids)
    first_token = float(subprocess.check_output([sys.executable, "-c", FIRST_TOKEN, ours]))
    peers = llama_cpp_rates(programs, theirs) if programs else (np.nan, np.nan)
    return [
        f"{agreed:.0%}",
        *(
            f"{rate:,.0f} ({rate / peer:.2f}x of {peer:,.0f})"
            for rate, peer in zip((prompt, decoding), peers, strict=True)
        ),
        f"{decoding * bytes_per_token(model, ours) / bandwidth:.0%}",
        f"{batched / decoding:.1f}x",
        f"{first_token:.2f}",
        " / ".join(f"{file.stat().st_size / 1e6:,.0f}" for file in (ours, theirs) if file.exists()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--folder", type=Path, default=Path("build/generation"), help="keeps the models' files")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    bandwidth = reading_bandwidth()
    print(f"reading: {bandwidth / 1e9:.0f} GB/s")
    print(
        f"model | weights | agreement | prompt | decoding | of the bandwidth | {BATCH} sequences | first token s | MB"
    )
    for name in options.models:
        for precision in options.precisions:
            files = prepared(name, precision, options.folder, options.llama_cpp)
            print(name, precision, *measure(name, *files, options.llama_cpp, bandwidth), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
