"""`compile_trainer` inside transformers' `Trainer`, against the plain trainer."""

import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from trainer_runs import IN_SWEEP, assert_same_runs, language_model, padded, sentences, train

import graphkiln

pytestmark = pytest.mark.cpu_only


def trainer_for(folder, model=None, kind=transformers.Trainer, callbacks=None, **settings):
    """Seven batches an epoch, of which the last is short and alone in its group."""
    torch.manual_seed(0)
    defaults = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    defaults |= {"logging_steps": 1, "save_steps": 3, "eval_strategy": "epoch", "disable_tqdm": True, "use_cpu": True}
    defaults |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "warmup_steps": 2, "max_grad_norm": 0.5}
    arguments = transformers.TrainingArguments(str(folder), **defaults | settings)
    return kind(
        model() if model else language_model(),
        arguments,
        data_collator=padded,
        train_dataset=sentences(20),
        eval_dataset=sentences(4),
        callbacks=callbacks,
    )


def test_two_epochs_and_a_resume_equal_the_plain_trainers(tmp_path):
    plain = train(trainer_for(tmp_path / "plain"))
    compiled = train(graphkiln.compile_trainer(trainer_for(tmp_path / "compiled"), dynamic=True, strict=True))
    assert_same_runs(compiled, plain)
    assert compiled.state.global_step == 8 and graphkiln.explain(compiled).kernels
    for name in ("checkpoint-3", "checkpoint-6"):
        ours, theirs = tmp_path / "compiled" / name, tmp_path / "plain" / name
        assert sorted(x.name for x in ours.iterdir()) == sorted(x.name for x in theirs.iterdir())
        assert_close(load_file(ours / "model.safetensors"), load_file(theirs / "model.safetensors"))
        assert_close(*(torch.load(folder / "optimizer.pt")["state"] for folder in (ours, theirs)))
    resumed = graphkiln.compile_trainer(trainer_for(tmp_path / "resumed"), dynamic=True, strict=True)
    assert_same_runs(train(resumed, resume_from_checkpoint=str(tmp_path / "plain" / "checkpoint-3")), plain)


class Halving(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad.mul_(0.5)


class Twice(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs) + super().training_step(*args, **kwargs)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        pytest.param({"callbacks": [Halving]}, "own on_pre_optimizer_step.*trainer clips and updates", marks=IN_SWEEP),
        ({"kind": Twice}, "Twice has its own training_step.*the trainer runs the whole step"),
    ],
    ids=["callback", "subclass"],
)
def test_what_needs_the_gradients_runs_the_trainers_way(tmp_path, settings, words):
    settings = settings | {"max_steps": 2, "save_strategy": "no", "eval_strategy": "no"}
    with pytest.warns(UserWarning, match=words) as caught:
        compiled = graphkiln.compile_trainer(trainer_for(tmp_path, **settings), dynamic=True)
        compiled.train()
    assert sum("cannot make one" in str(warning.message) for warning in caught) == 1
    assert_same_runs(compiled, train(trainer_for(tmp_path, **settings)), fallbacks=1)
    with pytest.raises(graphkiln.Unsupported, match=words):
        graphkiln.compile_trainer(trainer_for(tmp_path, **settings), strict=True).train()


def with_lora():
    import peft

    return peft.get_peft_model(language_model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))


class Averaging(transformers.Trainer):
    """Its loss is a mean over the batch, so the trainer divides it by the length of the group."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits[:, 0], labels[:, 1])


VARIANTS = {
    "lora": {"model": with_lora, "gradient_checkpointing": True},
    "smoothing": {"label_smoothing_factor": 0.1, "max_grad_norm": 0, "gradient_accumulation_steps": 1},
    "adafactor": {"optim": "adafactor"},
    "schedule_free": {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "warmup_steps": 0},
}


@IN_SWEEP
@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings(tmp_path, name):
    compiled = train(graphkiln.compile_trainer(trainer_for(tmp_path, **VARIANTS[name])))
    assert_same_runs(compiled, train(trainer_for(tmp_path, **VARIANTS[name])))


@IN_SWEEP
def test_a_loss_of_the_users_own_is_divided_by_the_length_of_its_group(tmp_path):
    compiled, plain = (trainer_for(tmp_path, kind=Averaging, eval_strategy="no") for _ in range(2))
    compiled.model_accepts_loss_kwargs = plain.model_accepts_loss_kwargs = False
    assert_same_runs(train(graphkiln.compile_trainer(compiled)), train(plain))


@IN_SWEEP
def test_bfloat16(tmp_path):
    compiled, plain = (trainer_for(tmp_path, bf16=True, max_steps=3) for _ in range(2))
    assert_same_runs(train(graphkiln.compile_trainer(compiled)), train(plain), rtol=3e-2, atol=1e-2)


@IN_SWEEP
@pytest.mark.parametrize(("optim", "schedules"), [("adamw_torch", 2), ("adamw_torch_fused", 3)])
def test_an_overflow_under_a_gradient_scaler(tmp_path, optim, schedules):
    """Accelerate makes a scaler only for a GPU, so these get one by hand."""
    compiled, plain = trainers = [trainer_for(tmp_path, max_steps=3, eval_strategy="no", optim=optim) for _ in range(2)]
    for trainer in trainers:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=3e38, backoff_factor=2.0**-100)
        trainer.accelerator.unscale_gradients = lambda x=trainer: x.accelerator.scaler.unscale_(x.optimizer.optimizer)
        trainer.model.lm_head.weight.data *= 1000
    train(graphkiln.compile_trainer(compiled, dynamic=True)), train(plain)
    assert compiled.lr_scheduler.last_epoch == plain.lr_scheduler.last_epoch == schedules
    assert compiled.accelerator.scaler.state_dict() == plain.accelerator.scaler.state_dict()
    assert_close(compiled.model.state_dict(), plain.model.state_dict(), rtol=1e-3, atol=1e-4)


def test_other_objects_and_old_releases_are_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="not this Linear"):
        graphkiln.compile_trainer(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"only after graphkiln\.compile_trainer"):
        graphkiln.explain(trainer := trainer_for(tmp_path))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.9.2")
    with pytest.raises(RuntimeError, match=r"needs transformers 4\.57 or newer, not 4\.9\.2"):
        graphkiln.compile_trainer(trainer)


def test_accelerates_optimizer_is_seen_through():
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    graphkiln.train_step(lambda x: model(x).sum(), optimizer, strict=True)(torch.ones(2))
    with warnings.catch_warnings(action="error"):
        scheduler.step()
    assert optimizer.state[model.bias]["step"] == 1
