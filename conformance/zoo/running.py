"""Runs one architecture eagerly and through graphkiln, and gives a verdict."""

import copy
import inspect
import re
from typing import NamedTuple

import torch

import graphkiln
from conformance.comparing import Mismatch
from conformance.verdicts import COMPILED, FALLBACK, NOT_CAPTURED, SKIPPED, Verdict, summary
from conformance.zoo.shrinking import small_configurations
from conformance.zoo.tasks import TASKS

_MOST_WEIGHTS = 50_000_000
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
            model = task.model(make_config()).float().train()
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


def _require_repeatable(model, batches):
    losses = [copy.deepcopy(model)(**batch).loss for batch in (batches[0], *batches)]
    losses[0].backward()
    if not all(loss.isfinite() for loss in losses):
        raise ValueError("its loss is not finite")
    if losses[0] != losses[1]:
        raise ValueError("it draws random numbers")


def _compare(name, ours, eager, noise=0.0):
    if ours is None or eager is None or ours.shape != eager.shape:
        if ours is not eager:
            raise Mismatch(f"{name} is absent from one run, or has another shape")
    elif not torch.equal(ours, eager):
        error, norm = (torch.linalg.vector_norm(x.double().nan_to_num(1, 2, -2)) for x in (ours - eager, eager))
        if error > TOLERANCE * norm + noise:
            raise Mismatch(f"{name} is off by {error:.3g}, with a norm of {norm:.3g}")


def _verdict(compiled):
    fallbacks = [x for x in graphkiln.explain(compiled).fallbacks if "again" not in x.what]
    reasons = dict.fromkeys(re.sub(r"\S+/site-packages/", "", str(fallback)) for fallback in fallbacks)
    return Verdict(FALLBACK, "; ".join(reasons)) if reasons else Verdict(COMPILED)


def _train(model, batches):
    """The weights stay as they are, so that errors do not grow. The momentum shows the gradients."""
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(x.parameters(), lr=0.0, momentum=0.5) for x in (model, twin))
    step = graphkiln.train_step(lambda batch: model(**batch).loss, ours)
    for batch in batches:
        theirs.zero_grad()
        (loss := twin(**batch).loss).backward()
        theirs.step()
        _compare("the loss", step(batch), loss.detach())
    found = {name: ours.state[x].get("momentum_buffer") for name, x in model.named_parameters()}
    expected = {name: theirs.state[x].get("momentum_buffer") for name, x in twin.named_parameters()}
    noise = _NOISE * torch.nn.utils.get_total_norm([x for x in expected.values() if x is not None])
    for name, gradient in expected.items():
        _compare(f"the gradient of {name}", found[name], gradient, noise)
    for name, buffer in twin.named_buffers():
        _compare(name, model.get_buffer(name), buffer, _NOISE)
    return _verdict(step)


class _Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if takes_cache else {}

    def forward(self, batch):
        return self.model(**batch, **self.options).logits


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
    for batch in batches:
        with torch.no_grad():
            expected = module(batch)
        try:
            logits = session(*batch.values())
        except ValueError as error:
            return Verdict(NOT_CAPTURED, f"it is exported for some sizes only: {summary(error)}")
        _compare("the logits", logits, expected)
    return _verdict(session)


ROUTES = {"train": _train, "export": _export}


def judge(case):
    try:
        model, batches = _trainable(case)
    except Exception as error:
        return Verdict(SKIPPED, summary(error))
    return ROUTES[case.label](model, batches)
