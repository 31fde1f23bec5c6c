"""The run whose suspension the samples hold, so it must not change."""

import os

import lightning
import torch

from luciola.pl import ModelCheckpointHF


class Model(lightning.LightningModule):
    def __init__(self, suspends_at):
        super().__init__()
        self.suspends_at, self.weight = suspends_at, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        if index == self.suspends_at:
            os.environ.update(HFAI_SIMULATE="1", SIMULATE_SUSPEND="0")
        return (self.weight - batch - torch.rand(())).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def fit(folder, seed=0, suspends_at=None):
    torch.manual_seed(seed)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[ModelCheckpointHF(folder)], **quiet)
    trainer.fit(model := Model(suspends_at), torch.utils.data.DataLoader(torch.arange(6.0), shuffle=True))
    return model.weight.item()
