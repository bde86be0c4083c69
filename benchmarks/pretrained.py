"""Fine-tuning of pretrained models from the Hugging Face hub, as `from_pretrained` loads them, on random batches."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import SGD, Adapter, Workload, tokens

ADAMW = partial(torch.optim.AdamW, lr=2e-5)
CLASSES = 10


def _fine_tuning(model: nn.Module, optimizer: Callable[..., torch.optim.Optimizer], **batch: Tensor) -> Workload:
    names = tuple(batch)
    loss = Adapter(model.train(), lambda m, *inputs: m(**dict(zip(names, inputs, strict=True))).loss)
    return Workload(loss, tuple(batch.values()), optimizer)


def distilbert() -> Workload:
    model = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    ids, mask = tokens(8, 128, model.config.vocab_size)
    return _fine_tuning(model, ADAMW, input_ids=ids, attention_mask=mask, labels=torch.randint(2, (8,)))


def language_model(name: str, batch: int) -> Workload:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids, _ = tokens(batch, 128, model.config.vocab_size)
    return _fine_tuning(model, ADAMW, input_ids=ids, labels=ids)


def t5_small() -> Workload:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    (ids, mask), (labels, _) = tokens(8, 128, 32000), tokens(8, 32, 32000)
    return _fine_tuning(model, ADAMW, input_ids=ids, attention_mask=mask, labels=labels)


def image_classifier(name: str, batch: int, optimizer: Callable[..., torch.optim.Optimizer]) -> Workload:
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = load(name, num_labels=CLASSES, ignore_mismatched_sizes=True)
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(CLASSES, (batch,))
    return _fine_tuning(model, optimizer, pixel_values=images, labels=labels)


def whisper_tiny() -> Workload:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    return _fine_tuning(model, ADAMW, input_features=torch.randn(2, 80, 3000), labels=tokens(2, 48, 50000)[0])


PRETRAINED: dict[str, Callable[[], Workload]] = {
    "distilbert": distilbert,
    "distilgpt2": partial(language_model, "distilbert/distilgpt2", 4),
    "t5-small": t5_small,
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M", 1),
    "vit": partial(image_classifier, "google/vit-base-patch16-224", 2, ADAMW),
    "resnet-50": partial(image_classifier, "microsoft/resnet-50", 8, SGD),
    "whisper-tiny": whisper_tiny,
}
