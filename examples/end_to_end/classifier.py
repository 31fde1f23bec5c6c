"""The model and its input, as training, checking and serving all need them."""

import numpy as np
import torch
from torch import nn

SIDE = 32


def build(classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * (SIDE // 8) ** 2, classes)
    return nn.Sequential(*stage(3, 16), *stage(16, 32), *stage(32, 32), *head)


def to_tensor(image) -> torch.Tensor:
    return torch.tensor(np.asarray(image.resize((SIDE, SIDE)))).permute(2, 0, 1) / 255
