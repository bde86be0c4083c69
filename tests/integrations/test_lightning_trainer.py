"""`compile_trainer` inside Lightning, against the plain trainer."""

import copy
import warnings
from functools import partial

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from trainer_runs import IN_SWEEP

import graphkiln

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|Checkpoint directory)")]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.accuracy, self.losses = torchmetrics.Accuracy("multiclass", num_classes=3), []

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log_dict({"accuracy": self.accuracy(logits, batch[1]), "largest": logits.max()})
        self.log("running", self.accuracy, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        return {"loss": loss, "logits": logits.detach()}

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())
        self.losses.clear()

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Recorder(lightning.pytorch.loggers.Logger):
    name = version = "recorder"

    def __init__(self):
        self.entries = []

    def log_metrics(self, metrics, step):
        self.entries.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


def fit(folder, compiles, kind=Classifier, extra=(), resume=None, **settings):
    """Seven batches an epoch, of which the last is short and alone in its group."""
    torch.manual_seed(0)
    module, data = kind(), TensorDataset(torch.randn(33, 6), torch.randint(3, (33,)))
    saving = callbacks.ModelCheckpoint(folder, filename="{step}", save_top_k=-1)
    defaults = {"max_epochs": 2, "accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "log_every_n_steps": 1}
    defaults |= {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        logger=Recorder(),
        callbacks=[saving, callbacks.LearningRateMonitor(), *(make() for make in extra)],
        **defaults | settings,
    )
    if compiles:
        graphkiln.compile_trainer(trainer, dynamic=True)
    trainer.fit(module, DataLoader(data, batch_size=5), DataLoader(data, batch_size=40), ckpt_path=resume)
    return trainer


def assert_same_runs(compiled, plain, fallbacks=0, **tolerances):
    entries, tolerances = compiled.logger.entries, tolerances or {"rtol": 1e-4, "atol": 1e-5}
    assert_close(entries, plain.logger.entries[-len(entries) :], **tolerances)
    assert_close(compiled.lightning_module.state_dict(), plain.lightning_module.state_dict(), **tolerances)
    assert compiled.global_step == plain.global_step > 0
    assert len(graphkiln.explain(compiled).fallbacks) == fallbacks


@pytest.mark.filterwarnings("error:.*(cannot make one|lr_scheduler.step)")
def test_two_epochs_and_a_resume_equal_the_plain_trainers(tmp_path):
    compiled, plain = fit(tmp_path / "compiled", True), fit(tmp_path / "plain", False)
    assert len(compiled.logger.entries) == len(plain.logger.entries)
    assert_same_runs(compiled, plain)
    assert graphkiln.explain(compiled).compilations <= 3
    for name in ("step=3.ckpt", "step=6.ckpt"):
        ours, theirs = (torch.load(tmp_path / run / name) for run in ("compiled", "plain"))
        assert ours["loops"] == theirs["loops"] and ours["lr_schedulers"] == theirs["lr_schedulers"]
        assert_close(*([x["state_dict"], x["optimizer_states"][0]["state"]] for x in (ours, theirs)))
    assert_same_runs(fit(tmp_path / "resumed", True, resume=tmp_path / "compiled" / "step=3.ckpt"), plain)


class Measuring(Classifier):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx)["loss"])
        self.optimizers().step()
        self.optimizers().zero_grad()


class Searching(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


UNCLIPPED = {"accumulate_grad_batches": 1, "gradient_clip_val": None}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kind": Measuring}, "Measuring has its own on_before_optimizer_step.*the trainer clips and updates"),
        ({"kind": Manual, **UNCLIPPED}, "manual optimization"),
        pytest.param({"kind": Searching, "max_steps": 2, **UNCLIPPED}, "LBFGS needs a closure", marks=IN_SWEEP),
    ],
    ids=["hook", "manual", "closure"],
)
def test_what_needs_the_gradients_runs_the_trainers_way(tmp_path, settings, words):
    with pytest.warns(UserWarning, match=words) as caught:
        compiled = fit(tmp_path, True, **settings)
    assert sum("cannot make one" in str(warning.message) for warning in caught) == 1
    assert_same_runs(compiled, fit(tmp_path, False, **settings), fallbacks=1)


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (2, 3) else super().training_step(batch, batch_idx)


VARIANTS = {
    "value": {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
    "skipping": {"kind": Skipping},
    "schedule": {"accumulate_grad_batches": 1, "extra": [partial(callbacks.GradientAccumulationScheduler, {1: 2})]},
    "average": {"extra": [lambda: callbacks.EMAWeightAveraging()]},
    "swa": {"max_epochs": 3, "extra": [partial(callbacks.StochasticWeightAveraging, 0.01, 1, 1)]},
    "double": {"precision": "64-true"},
}


@IN_SWEEP
@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings(tmp_path, name):
    assert_same_runs(fit(tmp_path, True, **VARIANTS[name]), fit(tmp_path, False, **VARIANTS[name]))


@IN_SWEEP
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(tmp_path, precision):
    def run(compiles):
        scaler = (
            torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-30)
            if precision == "16-mixed"
            else None
        )
        plugin = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
        return fit(tmp_path, compiles, plugins=[plugin], max_epochs=1)

    compiled, plain = run(True), run(False)
    assert_same_runs(compiled, plain, rtol=3e-2, atol=3e-2)
    assert compiled.precision_plugin.state_dict() == plain.precision_plugin.state_dict()


def test_lightnings_optimizer_is_seen_through(tmp_path):
    class Wired(Manual):
        def on_train_start(self):
            loss = lambda x, y: nn.functional.cross_entropy(self.net(x), y)  # noqa: E731
            self.step = graphkiln.train_step(loss, self.optimizers(), strict=True)

        def training_step(self, batch):
            self.losses.append(self.step(*batch))

    with warnings.catch_warnings(action="ignore"):
        trainer = fit(tmp_path, False, Wired, max_steps=3, **UNCLIPPED)
    assert trainer.global_step == 3 and (tmp_path / "step=3.ckpt").exists()


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-mixed", 2e-3)])
def test_a_step_takes_fabrics_module_and_optimizer(precision, tolerance):
    fabric, batches = lightning.Fabric(accelerator="cpu", precision=precision), torch.randn(3, 8, 6)
    models = [model := torch.nn.Linear(6, 2), copy.deepcopy(model)]
    (ours, our_optimizer), (theirs, optimizer) = (fabric.setup(x, torch.optim.SGD(x.parameters(), 0.1)) for x in models)
    step = graphkiln.train_step(lambda x: ours(x).square().mean(), our_optimizer, strict=True)
    for x in batches:
        step(x)
        fabric.backward(theirs(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=tolerance, rtol=0)
    assert not lightning.fabric.wrappers._in_fabric_backward
