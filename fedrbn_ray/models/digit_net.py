"""The paper's digit network: 47.8 million MACs for a 28×28 image."""

from collections import OrderedDict

import torch
from torch import nn

from fedrbn_ray.utils.errors import InputError


def digit_net(num_classes: int, image_size: int) -> nn.Module:
    if not 4 <= image_size <= 96:
        # The first linear layer grows with the image, and has 151 million weights at 96.
        raise InputError(f"image_size is {image_size}, but digit-net takes 4 to 96")
    side = image_size // 4
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 5, padding=2),
        bn1=nn.BatchNorm2d(64),
        relu1=nn.ReLU(inplace=True),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(64, 64, 5, padding=2),
        bn2=nn.BatchNorm2d(64),
        relu2=nn.ReLU(inplace=True),
        pool2=nn.MaxPool2d(2),
        conv3=nn.Conv2d(64, 128, 5, padding=2),
        bn3=nn.BatchNorm2d(128),
        relu3=nn.ReLU(inplace=True),
        flatten=nn.Flatten(),
        fc1=nn.Linear(128 * side * side, 2048),
        bn4=nn.BatchNorm1d(2048),
        relu4=nn.ReLU(inplace=True),
        fc2=nn.Linear(2048, 512),
        bn5=nn.BatchNorm1d(512),
        relu5=nn.ReLU(inplace=True),
        fc3=nn.Linear(512, num_classes),
    )
    # Pooling and BN are vectorised over the channels.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)
