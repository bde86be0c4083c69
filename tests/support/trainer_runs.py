"""Small models and data for transformers' `Trainer`, and the comparison of two of its runs."""

import os
import warnings

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import graphkiln

IN_SWEEP = pytest.mark.skipif(not os.environ.get("GRAPHKILN_SWEEP"), reason="it runs in `make test-trainers`")


def language_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, pad_token_id=0, **sizes))


def sentences(count):
    generator = torch.Generator().manual_seed(count)
    return [{"input_ids": torch.randint(3, 40, (4 + number % 7,), generator=generator)} for number in range(count)]


def padded(examples):
    ids = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def train(trainer, **arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(cannot make one|lr_scheduler.step|optimizer.step)")
        trainer.train(**arguments)
    return trainer


def _log_of(trainer):
    entries = trainer.state.log_history[:-1]  # The last sums up a run, which may have been resumed.
    return [{key: float(x) for key, x in entry.items() if not key.endswith(("second", "runtime"))} for entry in entries]


def assert_same_runs(compiled, plain, fallbacks=0, rtol=1e-4, atol=1e-5):
    assert_close(_log_of(compiled), _log_of(plain), rtol=rtol, atol=atol)
    assert_close(compiled.model.state_dict(), plain.model.state_dict(), rtol=rtol, atol=atol)
    assert compiled.state.global_step == plain.state.global_step and "grad_norm" in _log_of(compiled)[0]
    assert len(graphkiln.explain(compiled).fallbacks) == fallbacks
