"""Each job trains for two epochs on the same batches of varying size, and gives the mean step time of the last."""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import graphkiln
from benchmarks.workloads import resnet

ENGINES = "eager", "inductor", "compile_trainer", "train_step"
Batches = Sequence[Any]


class Clock:
    """It ticks at the end of each step, so that all of a trainer's own work is counted."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def tick(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())

    def seconds(self) -> float:
        """The second epoch's first step also holds the end of the first epoch."""
        return statistics.mean(b - a for a, b in itertools.pairwise(self.ticks[len(self.ticks) // 2 :]))


def _require_one_program(compiled: object) -> None:
    if fallbacks := graphkiln.explain(compiled).fallbacks:
        raise RuntimeError(f"not one program: {fallbacks[0]}")


def _bare(loss: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer, batches: Batches) -> float:
    step, clock = graphkiln.train_step(loss, optimizer, clip_grad_norm=1.0), Clock()
    for batch in [*batches, *batches]:
        step(**batch)
        clock.tick()
    _require_one_program(step)
    return clock.seconds()


def _padded_tokens(count: int, rows: int, longest: int, vocabulary: int) -> list[dict[str, torch.Tensor]]:
    batches = []
    for width in torch.linspace(longest, longest // 2, count).int().tolist():
        mask = torch.arange(width) < torch.linspace(width, width // 2, rows)[:, None]
        batches.append({"input_ids": torch.randint(3, vocabulary, mask.shape) * mask, "attention_mask": mask.long()})
    return batches


def _transformers(engine: str, model: nn.Module, batches: Batches, device: str) -> float:
    model.to(device).train()
    if engine == "train_step":
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=5e-5, weight_decay=0)
        batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]
        return _bare(lambda **batch: model(**batch).loss, optimizer, batches)
    clock = Clock()

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self) -> DataLoader[Any]:
            return DataLoader(batches, batch_size=None)

    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_train_epochs": 2, "save_strategy": "no", "disable_tqdm": True, "use_cpu": device == "cpu"}
        arguments = transformers.TrainingArguments(folder, torch_compile=engine == "inductor", **settings)
        trainer = InOrder(model, arguments, callbacks=[Ticking])
        if engine == "compile_trainer":
            graphkiln.compile_trainer(trainer)
        trainer.train()
    if engine == "compile_trainer":
        _require_one_program(trainer)
    return clock.seconds()


def minilm(engine: str, steps: int, device: str, layers: int | None) -> float:
    name, depth = "sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **depth)
    batches = _padded_tokens(steps, 8, 64, model.config.vocab_size)
    return _transformers(engine, model, [batch | {"labels": torch.randint(2, (8,))} for batch in batches], device)


def smollm2_lora(engine: str, steps: int, device: str, layers: int | None) -> float:
    import peft

    name, depth = "HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False, **depth)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    batches = _padded_tokens(steps, 2, 96, model.config.vocab_size)
    labels = [batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100) for batch in batches]
    return _transformers(engine, model, [x | {"labels": y} for x, y in zip(batches, labels, strict=True)], device)


def lightning_resnet(engine: str, steps: int, device: str, layers: int | None) -> float:
    import lightning

    clock, sizes = Clock(), torch.linspace(24, 12, steps).int().tolist()
    batches = [{"images": torch.randn(size, 3, 112, 112), "labels": torch.randint(10, (size,))} for size in sizes]

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = resnet(18)

        def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return nn.functional.cross_entropy(self.net(images), labels)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            self.log("loss", loss := self.loss(**batch))
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            clock.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)

    module = Classifier().to(device)
    if engine == "train_step":
        batches = [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]
        return _bare(module.loss, module.configure_optimizers(), batches)
    if engine == "inductor":
        module.net.compile()  # `self.log` would only add a graph break.
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=2, gradient_clip_val=1.0, **quiet)
    if engine == "compile_trainer":
        graphkiln.compile_trainer(trainer)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    if engine == "compile_trainer":
        _require_one_program(trainer)
    return clock.seconds()


JOBS = {"minilm": minilm, "smollm2-lora": smollm2_lora, "lightning-resnet": lightning_resnet}


def run(job: str, engine: str, steps: int, device: str, layers: int | None) -> float:
    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        return JOBS[job](engine, steps, device, layers)
