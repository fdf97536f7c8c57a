"""The `small` model: 0.54 million MACs for a 28×28 image, so that a sweep fits a laptop."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedrbn_ray.utils.errors import InputError


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def small(num_classes: int, image_size: int) -> nn.Module:
    if image_size < 8:
        raise InputError(f"image_size is {image_size}, but the small model needs 8 or more")
    side = image_size // 8  # A side of 28 becomes 13, 6 and 3.
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 16, 4, stride=2),
        bn1=nn.BatchNorm2d(16),
        relu1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(16, 32, 3, stride=2),
        bn2=nn.BatchNorm2d(32),
        relu2=nn.ReLU(inplace=True),
        conv3=nn.Conv2d(32, 64, 3, stride=2, padding=1),
        bn3=nn.BatchNorm2d(64),
        relu3=nn.ReLU(inplace=True),
        flatten=_FlattenChannelsLast(),
        fc1=nn.Linear(64 * side * side, 128),
        bn4=nn.BatchNorm1d(128),
        relu4=nn.ReLU(inplace=True),
        fc2=nn.Linear(128, num_classes),
    )
    # Strided convolutions this narrow have a much faster backward pass in this layout.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)
