"""Runs one architecture eagerly and through graphkiln, and gives a verdict."""

import copy
import functools
import inspect
import re
import warnings
from typing import NamedTuple

import torch

import graphkiln
from conformance.comparing import ERROR_MULTIPLE, Mismatch
from conformance.verdicts import COMPILED, FALLBACK, NOT_CAPTURED, SKIPPED, Verdict, summary
from conformance.zoo.shrinking import small_configurations
from conformance.zoo.tasks import TASKS

_MOST_WEIGHTS = 50_000_000
_NEW_TOKENS, _LONGEST_TEXT = 8, 32
TOLERANCE = 1e-3  # of a tensor's norm
_NOISE = 1e-5  # of the joint norm of all gradients, for those that are zero but for rounding


class Case(NamedTuple):
    model_type: str
    task: str
    label: str  # the route
    sizes: tuple
    seed: int


def _accepted(model, batch):
    parameters = inspect.signature(model.forward).parameters
    return {name: x for name, x in batch.items() if name != "attention_mask" or name in parameters}


def _trainable(case):
    """The smallest model that trains in eager, with a batch for each call. Raises the first error if none does."""
    task, errors = TASKS[case.task], []
    for make_config in small_configurations(case.model_type):
        torch.manual_seed(case.seed)
        try:
            with torch.device("meta"):
                if (count := task.model(make_config()).num_parameters()) > _MOST_WEIGHTS:
                    raise ValueError(f"it still has {count:,} weights")
            model = _without_zero_matrices(task.model(make_config()).float().train())
        except Exception as error:
            errors.append(error)
            continue
        for batches in zip(*(task.batches(model, *sizes) for sizes in case.sizes), strict=True):
            batches = [_accepted(model, batch) for batch in batches]
            try:
                _require_repeatable(model, batches)
                return model, batches
            except Exception as error:
                errors.append(error)
    raise errors[0] if errors else ValueError("its input is of an unknown kind")


def _without_zero_matrices(model):
    """They hide errors upstream, and in a router they tie all experts, among which `topk` may choose any."""
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    return model


def _require_repeatable(model, batches):
    losses = [copy.deepcopy(model)(**batch).loss for batch in (batches[0], *batches)]
    losses[0].backward()
    if not all(loss.isfinite() for loss in losses):
        raise ValueError("its loss is not finite")
    if losses[0] != losses[1]:
        raise ValueError("it draws random numbers")


def _norm(x):
    return torch.linalg.vector_norm(x.double().nan_to_num(1, 2, -2))


def compare(ours, eager, in_float64):
    """Each maps names to tensors. Where a model magnifies rounding, eager's own error sets the limit."""
    if missing := ours.keys() ^ eager.keys():
        raise Mismatch(f"only one run has {min(missing)}")
    noise = _NOISE * sum(_norm(x) ** 2 for name, x in eager.items() if "gradient" in name) ** 0.5
    exact = functools.cache(in_float64)
    for name, expected in eager.items():
        if ours[name].shape != expected.shape:
            raise Mismatch(f"{name} has another shape")
        limit = TOLERANCE * _norm(expected) + noise
        if torch.equal(ours[name], expected) or (error := _norm(ours[name] - expected)) <= limit:
            continue
        if _norm(ours[name] - exact()[name]) > limit + ERROR_MULTIPLE * _norm(expected - exact()[name]):
            raise Mismatch(f"{name} is off by {error:.3g}, with a norm of {_norm(expected):.3g}")


def _in_float64(model):
    for config in (module.config for module in model.modules() if hasattr(module, "set_experts_implementation")):
        config._experts_implementation = "eager"  # The grouped product has no float64 kernel.
    return model.double()


def _doubled(batch):
    return {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}


def _verdict(compiled):
    fallbacks = [x for x in graphkiln.explain(compiled).fallbacks if "again" not in x.what]
    reasons = dict.fromkeys(re.sub(r"\S+/site-packages/", "", str(fallback)) for fallback in fallbacks)
    return Verdict(FALLBACK, "; ".join(reasons)) if reasons else Verdict(COMPILED)


def _eager_step(loss_fn, optimizer):
    def step(batch):
        optimizer.zero_grad()
        (loss := loss_fn(batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def _trained(model, batches, make_step):
    """The step, and what it did. The weights stay, so that errors do not grow. The momentum shows the gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    step = make_step(lambda batch: model(**batch).loss, optimizer)
    seen = {f"the loss of call {number}": step(batch) for number, batch in enumerate(batches)}
    for name, parameter in model.named_parameters():
        if parameter in optimizer.state:
            seen[f"the gradient of {name}"] = optimizer.state[parameter]["momentum_buffer"]
    return step, seen | dict(model.named_buffers())


def _train(model, batches):
    step, ours = _trained(copy.deepcopy(model), batches, graphkiln.train_step)
    _, eager = _trained(copy.deepcopy(model), batches, _eager_step)
    compare(ours, eager, lambda: _trained(_in_float64(model), map(_doubled, batches), _eager_step)[1])
    return _verdict(step)


class _Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if takes_cache else {}

    def forward(self, batch):
        return self.model(**batch, **self.options).logits


@torch.no_grad()
def _logits(model, batches):
    return {f"the logits of call {number}": model(batch) for number, batch in enumerate(batches)}


def _export(model, batches):
    for batch in batches:
        labels = batch.pop("labels")
        if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
            batch["decoder_input_ids"] = labels.clamp(min=0)
    module, first = _Logits(model), batches[0]
    varying = {
        name: {
            axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size != batches[-1][name].shape[axis]
        }
        for name, x in first.items()
    }
    try:
        session = graphkiln.export(module, (first,), (varying,))
    except Exception as error:
        return Verdict(NOT_CAPTURED, summary(error))
    try:
        ours = _logits(lambda batch: session(*batch.values()), batches)
    except ValueError as error:
        return Verdict(NOT_CAPTURED, f"it is exported for some sizes only: {summary(error)}")
    compare(ours, _logits(module, batches), lambda: _logits(_in_float64(module), map(_doubled, batches)))
    return _verdict(session)


def _spread_out(model):
    """With its stock weights, a small model only repeats its last token. BERT's kind must be told to decode."""
    if not model.config.is_encoder_decoder and not getattr(model.config, "is_decoder", True):
        model.config.is_decoder = True
        model = _without_zero_matrices(type(model)(model.config))
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data *= 1 / (weight.data.std().nan_to_num(1) * weight.shape[-1] ** 0.5).clamp(min=1e-3)
    return model.eval()


def _prompt(model, batch):
    prompt = {name: x for name, x in batch.items() if name != "labels"}
    if not model.config.is_encoder_decoder and "attention_mask" in prompt:
        prompt["attention_mask"] = prompt["attention_mask"].flip(1)  # The padding goes on the left.
    return prompt


def _generate(model, batches):
    """A padded batch and, given more calls, its first row alone. Eager's own `generate` must work."""
    settings = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1}
    settings |= {"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0}
    model = _spread_out(model)
    prompts = [padded := _prompt(model, batches[0]), {name: x[:1] for name, x in padded.items()}]
    prompts = prompts[: len(batches)]
    try:
        expected = [model.generate(**prompt, **settings) for prompt in prompts]
    except Exception as error:
        return Verdict(SKIPPED, summary(error))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            generator = graphkiln.Generator(model, max_length=_LONGEST_TEXT)
        found = [generator.generate(**prompt, **settings) for prompt in prompts]
    except (graphkiln.Unsupported, graphkiln.InputError, graphkiln.ModelError) as error:
        return Verdict(NOT_CAPTURED, summary(error))
    if not all(map(torch.equal, found, expected)):
        uncached = [model.generate(**prompt, **settings, use_cache=False) for prompt in prompts]
        if not all(map(torch.equal, found, uncached)):
            raise Mismatch("the greedy tokens differ")
        return Verdict(FALLBACK, "transformers' cache changes its own tokens, and these are the ones without it")
    if any("whole sequence" in str(warning.message) for warning in caught):
        return Verdict(FALLBACK, "it runs the whole sequence again for each token")
    return _verdict(generator)


ROUTES = {"train": _train, "export": _export, "generate": _generate}


def _judge(case):
    try:
        model, batches = _trainable(case)
    except Exception as error:
        return Verdict(SKIPPED, summary(error))
    return ROUTES[case.label](model, batches)


def judge(case):
    """Rounding can flip one ReLU, or send one token to another expert. That does not repeat with new weights."""
    try:
        return _judge(case)
    except Mismatch:
        return _judge(case._replace(seed=case.seed + 1))
