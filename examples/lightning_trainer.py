"""A Lightning Trainer that saves memory, and survives preemption. Needs the extra `pl`, and scikit-learn's digits.

luciola python examples/lightning_trainer.py run ++ --suspend_seconds 5    rehearses a preemption
luciola python examples/lightning_trainer.py run                           goes on from there
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import luciola
from luciola.ffrecord.torch import DataLoader
from luciola.pl import ModelCheckpointHF


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        stages = (nn.Sequential(nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for n in (1, 32))
        self.network = nn.Sequential(*stages, nn.Flatten(), nn.Linear(32 * 8 * 8, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=50)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = torch.utils.data.TensorDataset(images.float().view(-1, 1, 8, 8) / 16, labels)
    callback = ModelCheckpointHF(dirpath=arguments.folder)
    trainer = lightning.Trainer(max_epochs=arguments.epochs, callbacks=[callback], logger=False)
    trainer.fit(luciola.optimize(Classifier()), DataLoader(digits, batch_size=64, shuffle=True))
    print(f"Finished after {trainer.global_step} steps")
