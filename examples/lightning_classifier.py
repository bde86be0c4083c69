"""Trains a small convolutional network with Lightning to find the bright quarter of an image."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphkiln


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def training_step(self, batch):
        images, labels = batch
        logits = self.net(images)
        self.log("accuracy", self.accuracy(logits, labels), prog_bar=True, on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
labels = torch.randint(4, (500,))
bright = nn.functional.one_hot(labels).view(-1, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
loader = DataLoader(TensorDataset(torch.randn(500, 1, 8, 8) + bright, labels), batch_size=32, shuffle=True)

trainer = lightning.Trainer(max_epochs=3, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
graphkiln.compile_trainer(trainer, strict=True)
trainer.fit(Classifier(), loader)

print(graphkiln.explain(trainer))
assert trainer.callback_metrics["accuracy"] > 0.9
