"""`small` with a residual block after each convolution: nine convolutions in place of three."""

import torch
from torch import nn


def unit(before, after, kernel=3, stride=1, padding=1):
    return [nn.Conv2d(before, after, kernel, stride, padding, bias=False), nn.BatchNorm2d(after)]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(*unit(width, width), nn.ReLU(), *unit(width, width))

    def forward(self, x):
        return torch.relu(x + self.branch(x))


def deeper(num_classes):
    """For images of 32×32."""
    return nn.Sequential(
        *(*unit(3, 16, 4, 2, 0), nn.ReLU(), Residual(16)),
        *(*unit(16, 32, 3, 2, 0), nn.ReLU(), Residual(32)),
        *(*unit(32, 64, 3, 2, 1), nn.ReLU(), Residual(64)),
        nn.Flatten(),
        *(nn.Linear(64 * 4 * 4, 128), nn.BatchNorm1d(128), nn.ReLU()),
        nn.Linear(128, num_classes),
    ).to(memory_format=torch.channels_last)
