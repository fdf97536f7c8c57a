"""Your own model: python examples/own_model.py

From the command line, it is `--model examples/own_model.py:tiny_resnet`.
"""

import torch
from torch import Tensor, nn

from fedrbn_ray import api


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


def tiny_resnet(num_classes: int) -> nn.Module:
    """Any network from (N, 3, H, W) to logits. Its BatchNorm layers are made dual for you."""
    stem = [nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*stem, Residual(16), nn.Flatten(), nn.Linear(16 * 7 * 7, num_classes))


if __name__ == "__main__":
    run = api.train(model=tiny_resnet, rounds=8, lr=0.03, momentum=0.9, lr_schedule="cosine")
    exported = torch.load(api.export(run, user=3), weights_only=False)
    print(exported(torch.rand(1, 3, 28, 28)))
