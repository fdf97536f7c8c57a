"""The small network without BN that CalFAT's code has for CIFAR-10."""

from torch import nn

from fedrbn_ray.utils.errors import InputError


def calfat_cnn(num_classes: int, image_size: int) -> nn.Module:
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
