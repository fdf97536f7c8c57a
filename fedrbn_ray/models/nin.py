"""Network in Network (Lin et al. 2014), as SFAT's code has it for CIFAR-10."""

from torch import nn

from fedrbn_ray.utils.errors import InputError


def nin(num_classes: int, image_size: int) -> nn.Module:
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
