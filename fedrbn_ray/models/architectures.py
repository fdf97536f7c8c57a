"""The networks that ship with the package. `config/catalogue.py` names them."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedrbn_ray.utils.errors import InputError


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def small(num_classes: int, image_size: int) -> nn.Module:
    """This network takes 0.54 million MACs for a 28×28 image, so that a sweep fits a laptop."""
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


def digit_net(num_classes: int, image_size: int) -> nn.Module:
    """The paper's digit network takes 47.8 million MACs for a 28×28 image."""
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


_POOLED_SIDE = 6


class _AdaptiveAveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d(6)`, whose own backward pass is not deterministic on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        for dim in (2, 3):
            size = x.shape[dim]
            ends = [
                (i * size // _POOLED_SIDE, math.ceil((i + 1) * size / _POOLED_SIDE))
                for i in range(_POOLED_SIDE)
            ]
            x = torch.stack([x.narrow(dim, a, b - a).mean(dim) for a, b in ends], dim)
        return x


def alexnet(num_classes: int, image_size: int) -> nn.Module:
    """The paper's AlexNet has BN and no dropout, and takes 923 million MACs at 256×256."""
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
        fc1=nn.Linear(256 * _POOLED_SIDE * _POOLED_SIDE, 4096),
        bn6=nn.BatchNorm1d(4096),
        relu6=nn.ReLU(inplace=True),
        fc2=nn.Linear(4096, 4096),
        bn7=nn.BatchNorm1d(4096),
        relu7=nn.ReLU(inplace=True),
        fc3=nn.Linear(4096, num_classes),
    )
    # Pooling and BN are vectorised over the channels.
    return nn.Sequential(layers).to(memory_format=torch.channels_last)


def nin(num_classes: int, image_size: int) -> nn.Module:
    """This is Network in Network (Lin et al. 2014), as SFAT's code has it for CIFAR-10."""
    if image_size < 4:
        raise InputError(f"image_size is {image_size}, but nin needs 4 or more")

    def block(kernel: int, *widths: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for before, after, size in zip(widths, widths[1:], (kernel, 1, 1), strict=False):
            layers += [conv := nn.Conv2d(before, after, size, padding=size // 2), nn.ReLU()]
            nn.init.normal_(conv.weight, std=0.05)
            assert conv.bias is not None
            nn.init.zeros_(conv.bias)
        return layers

    return nn.Sequential(
        *block(5, 3, 192, 160, 96),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Dropout(),
        *block(5, 96, 192, 192, 192),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.Dropout(),
        *block(3, 192, 192, 192, num_classes),
        nn.AdaptiveAvgPool2d(1),  # Over 8×8, at a side of 32.
        nn.Flatten(),
    )


def calfat_cnn(num_classes: int, image_size: int) -> nn.Module:
    """This is the small network without BN that CalFAT's code has for CIFAR-10."""
    if image_size < 18:
        raise InputError(f"image_size is {image_size}, but calfat-cnn needs 18 or more")
    side = ((image_size - 2) // 2 - 2) // 2 - 2  # A side of 32 becomes 4.
    return nn.Sequential(
        *(nn.Conv2d(3, 128, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(128, 128, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(128, 128, 3), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(128 * side * side, num_classes),
    )


_RESNET18 = (64, 128, 256, 512)


def _conv(before: int, after: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)


class _Block(nn.Module):
    """He et al. 2016, "Deep Residual Learning"."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _conv(after, after), nn.BatchNorm2d(after)
        self.shortcut = nn.Sequential()
        if before != after:
            self.shortcut.extend([_conv(before, after, 1, stride), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.shortcut(x)
        return y.relu()


class _PreActivationBlock(nn.Module):
    """He et al. 2016, "Identity Mappings"."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), _conv(before, after, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), _conv(after, after)
        self.shortcut = nn.Sequential(_conv(before, after, 1, stride)) if before != after else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        y: Tensor = self.conv2(self.bn2(self.conv1(active)).relu())
        return y.add(self.shortcut(active) if self.shortcut else x)


class _ResNet(nn.Module):
    """For small images, it has a 3×3 stem and no first pool."""

    def __init__(
        self,
        block: Callable[[int, int, int], nn.Module],
        stem: int,
        widths: Sequence[int],
        depth: int,
        num_classes: int,
    ) -> None:
        super().__init__()
        self._pre_activation, self._stages = block is _PreActivationBlock, len(widths)
        self.conv1 = _conv(3, stem)
        self.bn1 = nn.Identity() if self._pre_activation else nn.BatchNorm2d(stem)
        for stage, (before, after) in enumerate(zip((stem, *widths), widths, strict=False), 1):
            first = block(before, after, 1 if stage == 1 else 2)
            rest = (block(after, after, 1) for _ in range(depth - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))
        self.bn = nn.BatchNorm2d(widths[-1]) if self._pre_activation else nn.Identity()
        self.linear = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x) if self._pre_activation else self.bn1(self.conv1(x)).relu()
        for stage in range(1, self._stages + 1):
            x = self.get_submodule(f"layer{stage}")(x)
        x = self.bn(x).relu() if self._pre_activation else x
        logits: Tensor = self.linear(x.mean((2, 3)))
        return logits


def cifar_resnet18(num_classes: int, image_size: int) -> nn.Module:
    return _ResNet(_Block, 64, _RESNET18, 2, num_classes)


def preact_resnet18(num_classes: int, image_size: int) -> nn.Module:
    return _ResNet(_PreActivationBlock, 64, _RESNET18, 2, num_classes)


def wrn_28_10(num_classes: int, image_size: int) -> nn.Module:
    """Zagoruyko and Komodakis 2016, without dropout."""
    network = _ResNet(_PreActivationBlock, 16, (160, 320, 640), 4, num_classes)
    for conv in (layer for layer in network.modules() if isinstance(layer, nn.Conv2d)):
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    nn.init.zeros_(network.linear.bias)
    return network
