"""`graphkiln demo`: trains a small BERT-style encoder to find the topic of made-up sentences."""

import copy
import statistics
import time
import weakref
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from graphkiln.compat.dispatch import TorchDispatchMode
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.diagnostics.explain import explain
from graphkiln.training.api import train_step

VOCABULARY, LENGTH, BATCH = 2048, 64, 16
WIDTH, HEADS, LAYERS = 128, 4, 2
TOPICS = 8
DROPOUT = 0.1
LEARNING_RATE = 1e-3
EAGER_STEPS = 30


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.attention_norm, self.output_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=DROPOUT)
        x = self.attention_norm(x + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        output: Tensor = self.output_norm(x + self.dropout(self.feed_forward(x)))
        return output


class Classifier(nn.Module):
    """Reads the topic off the first position, and returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for table in (self.words, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.encoder = nn.Sequential(nn.LayerNorm(WIDTH), *(Layer() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, TOPICS)

    def forward(self, sentences: Tensor, topics: Tensor) -> Tensor:
        encoded = self.encoder(self.words(sentences) + self.positions.weight)
        return F.cross_entropy(self.head(encoded[:, 0]), topics)


def make_batch() -> tuple[Tensor, Tensor]:
    """Word `w` belongs to topic `w % TOPICS`. A third of a sentence is on its topic, and the rest is noise."""
    topics = torch.randint(TOPICS, (BATCH,))
    noise = torch.randint(VOCABULARY, (BATCH, LENGTH))
    on_topic = noise - noise % TOPICS + topics[:, None]
    return torch.where(torch.rand(BATCH, LENGTH) < 1 / 3, on_topic, noise), topics


def eager_step(model: nn.Module) -> Callable[..., Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step(*batch: Tensor) -> Tensor:
        loss: Tensor = model(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def train(name: str, step: Callable[..., Tensor], count: int) -> tuple[list[float], list[float]]:
    """Each step's seconds and loss."""
    seconds, losses = [], []
    with tqdm(range(count), desc=f"{name:9}", unit="step", mininterval=0.25) as progress:
        for _ in progress:
            batch = make_batch()
            start = time.perf_counter()
            losses.append(float(step(*batch)))
            seconds.append(time.perf_counter() - start)
            progress.set_postfix_str(f"loss {statistics.mean(losses[-20:]):.3f}", refresh=False)
    return seconds, losses


class Tally(TorchDispatchMode):
    """Counts the ops that eager PyTorch dispatches, other than views, and the peak bytes of their live results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators = self.peak_bytes = 0
        self._live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.operators += not op.is_view
        storages = _storages(result) - _storages((args, kwargs))
        self._live.update({storage: storage.nbytes() for storage in storages})
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


def run_demo(options: Namespace) -> None:
    torch.manual_seed(0)
    model = Classifier()
    eager = eager_step(copy.deepcopy(model))
    weights = sum(weight.numel() for weight in model.parameters())
    print(f"Training a {LAYERS}-layer encoder with {weights:,} weights to find the topic of made-up sentences.")
    print("The first step compiles forward, backward and AdamW into one program.", flush=True)

    step = train_step(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE), strict=True)
    start = time.perf_counter()
    first_loss = float(step(*make_batch()))
    first_seconds = time.perf_counter() - start
    seconds, losses = train("graphkiln", step, options.steps)
    eager_seconds, _ = train("eager", eager, min(options.steps, EAGER_STEPS))

    report = explain(step)
    batch = make_batch()
    with Tally() as tally:
        eager(*batch)
    ours, theirs = statistics.median(seconds), statistics.median(eager_seconds)
    table = [
        ("", "graphkiln", "eager"),
        ("step time", f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms"),
        ("working memory", f"{report.arena_bytes / 1e6:.1f} MB", f"{tally.peak_bytes / 1e6:.1f} MB"),
        ("kernels or operators", len(report.kernels), tally.operators),
        ("compile time", f"{first_seconds - ours:.1f} s", "none"),
    ]
    print(f"\nThe loss went from {first_loss:.3f} to {statistics.mean(losses[-20:]):.3f} in {len(losses)} steps.\n")
    print(*(f"{name:22}{left:>12}{right:>12}" for name, left, right in table), sep="\n")
    print(f"\nA step runs at {theirs / ours:.2f}x eager's speed.")
