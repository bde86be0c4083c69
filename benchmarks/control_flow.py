"""Varying shapes, loops, recurrent layers and text generation.

Run `python -m benchmarks.control_flow [NAME ...]`.
"""

import copy
import random
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import graphkiln
from benchmarks import workloads
from benchmarks.engines import eager_step
from benchmarks.timing import resident_bytes, seconds_of

Batch = tuple[Tensor, ...]


def _medians(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The runs take turns, so that a slow moment of the machine falls on all."""
    times = [{name: seconds_of(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(round_times[name] for round_times in times) for name in runs}


def _batch(size: int, length: int) -> Batch:
    return *workloads.tokens(size, length, workloads.BERT_VOCABULARY), torch.randint(2, (size,))


def _epoch() -> list[Batch]:
    """One length from each sixth of the range, and a smaller last batch."""
    rng = random.Random(0)
    lengths = [rng.randint(start, start + 40) for start in range(16, 256, 40)]
    rng.shuffle(lengths)
    return [_batch(8, length) for length in lengths[:-1]] + [_batch(5, lengths[-1])]


def _bert_step(engine: str = "graphkiln") -> Callable[..., Any]:
    torch.manual_seed(0)
    model = workloads.TRAINING["bert-mini"]().model
    optimizer = workloads.ADAMW(model.parameters(), fused=True)
    if engine == "graphkiln":
        return graphkiln.train_step(model, optimizer, strict=True)
    compiled = torch.compile(model, dynamic=True)
    return lambda *batch: eager_step(partial(compiled, *batch), optimizer)


def _through(step: Callable[..., object], batches: list[Batch]) -> Callable[[], object]:
    def run() -> object:
        return [step(*batch) for batch in batches]

    run()
    return run


def static_shapes() -> None:
    """`bert-mini` steps of one program for all shapes, beside a program compiled for each."""
    batches, step = _epoch(), _bert_step()
    _through(step, batches)()
    totals = [0.0, 0.0]
    for batch in batches:
        runs = {"dynamic": partial(step, *batch), "static": _through(_bert_step(), [batch])}
        runs["static"]()  # Dynamo traces stock BERT again at its second call.
        dynamic, static = _medians(runs, 5).values()
        totals = [totals[0] + dynamic, totals[1] + static]
        print(f"  {tuple(batch[0].shape)}: {dynamic * 1e3:.0f} ms, static {static * 1e3:.0f} ms", flush=True)
    print(f"  {totals[0] / totals[1]:.3f}x the static time, with {graphkiln.explain(step).compilations} compilations")


def varying_lengths() -> None:
    """The same batches beside Inductor with `dynamic=True`."""
    runs = {name: _through(_bert_step(name), _epoch() * 2) for name in ("graphkiln", "inductor")}
    ours, inductor = _medians(runs, 3).values()
    print(f"  {ours / 12 * 1e3:.0f} ms a step, Inductor {inductor / 12 * 1e3:.0f} ms: {inductor / ours:.2f}x")


def new_shapes() -> None:
    """What the first `bert-mini` step at a shape takes beyond the second."""
    _through(step := _bert_step(), _epoch())
    extra = []
    for length in range(16, 76):
        run = partial(step, *_batch(2, length))
        extra.append(seconds_of(run) - seconds_of(run))
    print(f"  {statistics.median(extra) * 1e3:.2f} ms")


def many_shapes() -> None:
    """Resident memory over 5,000 steps at random shapes. The model has `bert-mini`'s layers, 32 wide."""
    rng, model = random.Random(0), workloads.bert_train(4, 32, 4, batch=8, length=128).model
    step = graphkiln.train_step(model, workloads.ADAMW(model.parameters()), strict=True)
    for count in range(1, 5001):
        step(*_batch(rng.randint(2, 8), rng.randint(16, 256)))
        if count % 500 == 0:
            resident, compilations = resident_bytes() / 1e6, graphkiln.explain(step).compilations
            print(f"  {count}: {resident:.0f} MB, {compilations} compilations", flush=True)


def small_loop() -> None:
    """A `while_loop` that updates 16 floats and a counter, alone and after a kernel that uses every thread."""
    import jax

    def loop(trips: Tensor, x: Tensor, *large: Tensor) -> Any:
        start = torch.zeros_like(trips), x + sum(tensor.sum() for tensor in large)
        return torch.while_loop(lambda i, y: i < trips, lambda i, y: (i + 1, y * 0.999 + 0.5), start)[1]

    @jax.jit
    def in_jax(trips: Any, x: Any) -> Any:
        return jax.lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] * 0.999 + 0.5), (0, x))[1]

    x, ours, inductor = torch.zeros(16), torch.compile(loop, backend="graphkiln"), torch.compile(loop)
    engines: dict[str, tuple[Callable[[int], Any], int]] = {
        "graphkiln": (lambda n: ours(torch.tensor(n), x), 200_000),
        "graphkiln, among threads": (lambda n: ours(torch.tensor(n), x, torch.zeros(1 << 18)), 200_000),
        "jax": (lambda n: torch.tensor(in_jax(n, x.numpy()).tolist()), 200_000),
        "inductor": (lambda n: inductor(torch.tensor(n), x), 5_000),
    }
    for name, (run, trips) in engines.items():
        torch.testing.assert_close(run(100), x + 500 * (1 - 0.999**100), rtol=1e-4, atol=0)
        long, short = _medians({"long": partial(run, trips), "short": partial(run, 0)}, 5).values()
        print(f"  {name}: {(long - short) / trips * 1e9:.0f} ns a trip", flush=True)


class Tagger(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int, layers: int) -> None:
        super().__init__()
        self.network, self.head = kind(width, width, layers), nn.Linear(width, 10)  # type: ignore[arg-type]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.head(self.network(x)[0]).flatten(0, 1), y.flatten())


def recurrent() -> None:
    """AdamW steps of a tagger whose length is symbolic, beside eager, whose LSTM is oneDNN's."""
    for kind, length, batch, width, layers in (
        (nn.LSTM, 50, 8, 64, 1),
        (nn.LSTM, 100, 32, 128, 2),
        (nn.LSTM, 64, 32, 256, 1),
        (nn.LSTM, 35, 20, 650, 2),
        (nn.GRU, 64, 32, 256, 1),
    ):
        model, inputs = (
            Tagger(kind, width, layers),
            (torch.randn(length, batch, width), torch.randint(10, (length, batch))),
        )
        twin = copy.deepcopy(model)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        runs = {
            "ours": partial(graphkiln.train_step(model, workloads.ADAMW(model.parameters()), strict=True), *inputs),
            "eager": partial(eager_step, partial(twin, *inputs), workloads.ADAMW(twin.parameters(), fused=True)),
        }
        for _ in range(3):
            torch.testing.assert_close(*(run() for run in runs.values()))
        ours, eager = _medians(runs, 11).values()
        name = f"{kind.__name__}, {layers} x {width}, batch {batch}, length {length}"
        print(f"  {name}: {ours * 1e3:.2f} ms, eager {eager * 1e3:.2f} ms: {eager / ours:.2f}x", flush=True)


PROMPTS = "The kiln was hot", "A compiler turns a program into", "In the morning, the two of them walked down to the"


def generate(backends: tuple[str, ...] = ("eager", "inductor", "graphkiln"), tokens: int = 32) -> None:
    """Greedy generation with pretrained distilgpt2, which this downloads."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    settings = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    runs, models = {}, {}
    for name in backends:
        model: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        if name != "eager":
            model.compile(backend=name)
        runs[name] = lambda model=model: [model.generate(**prompt, **settings).tolist() for prompt in prompts]
        models[name] = model
    expected = runs["eager"]()
    for name, run in runs.items():
        assert run() == expected, f"{name} gives other tokens"
    with torch.compiler.set_stance("fail_on_recompile"):
        rates = {name: tokens * len(prompts) / seconds for name, seconds in _medians(runs, 3).items()}
    report = graphkiln.explain(models["graphkiln"])
    print("  tokens a second:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))
    print(f"  {rates.pop('graphkiln') / max(rates.values()):.2f}x the better peer", end=", ")
    print(f"with {report.compilations} compilations and {len(report.fallbacks)} fallbacks")


CHECKS: dict[str, Callable[[], None]] = {
    check.__name__: check
    for check in (static_shapes, varying_lengths, new_shapes, many_shapes, small_loop, recurrent, generate)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        print(f"{name}: {CHECKS[name].__doc__}", flush=True)
        CHECKS[name]()
