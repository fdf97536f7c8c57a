"""The paper's AlexNet, with BN and without dropout: 923 million MACs for a 256×256 image."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from fedrbn_ray.utils.errors import InputError

_SIDE = 6


class _AdaptiveAveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d(6)`, whose own backward pass is not deterministic on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        for dim in (2, 3):
            size = x.shape[dim]
            ends = [(i * size // _SIDE, math.ceil((i + 1) * size / _SIDE)) for i in range(_SIDE)]
            x = torch.stack([x.narrow(dim, a, b - a).mean(dim) for a, b in ends], dim)
        return x


def alexnet(num_classes: int, image_size: int) -> nn.Module:
    if image_size < 63:
        raise InputError(f"image_size is {image_size}, but alexnet needs 63 or more")
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 11, stride=4, padding=2),
        bn1=nn.BatchNorm2d(64),
        relu1=nn.ReLU(inplace=True),
        pool1=nn.MaxPool2d(3, stride=2),
        conv2=nn.Conv2d(64, 192, 5, padding=2),
        bn2=nn.BatchNorm2d(192),
        relu2=nn.ReLU(inplace=True),
        pool2=nn.MaxPool2d(3, stride=2),
        conv3=nn.Conv2d(192, 384, 3, padding=1),
        bn3=nn.BatchNorm2d(384),
        relu3=nn.ReLU(inplace=True),
        conv4=nn.Conv2d(384, 256, 3, padding=1),
        bn4=nn.BatchNorm2d(256),
        relu4=nn.ReLU(inplace=True),
        conv5=nn.Conv2d(256, 256, 3, padding=1),
        bn5=nn.BatchNorm2d(256),
        relu5=nn.ReLU(inplace=True),
        pool5=nn.MaxPool2d(3, stride=2),
        average=_AdaptiveAveragePool(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(256 * _SIDE * _SIDE, 4096),
        bn6=nn.BatchNorm1d(4096),
        relu6=nn.ReLU(inplace=True),
        fc2=nn.Linear(4096, 4096),
        bn7=nn.BatchNorm1d(4096),
        relu7=nn.ReLU(inplace=True),
        fc3=nn.Linear(4096, num_classes),
    )
    # Pooling and BN are vectorised over the channels.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)
